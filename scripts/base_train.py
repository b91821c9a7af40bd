"""Pretrain a model, autoregressive, diffusion or block.

python -m scripts.base_train --depth=12 --objective=diffusion
torchrun --standalone --nproc-per-node=8 -m scripts.base_train -- --config=node
"""

from dataclasses import replace

from nanochat.checkpoint import catalog
from nanochat.common.errors import command
from nanochat.common.flags import Parser
from nanochat.common.runtime import start_runtime
from nanochat.train.conversion import shape_flags
from nanochat.train.loop import Trainer
from nanochat.train.pretraining import Pretraining
from nanochat.train.settings import HORIZONS, Settings


def build_parser() -> Parser:
    parser = Parser("base_train", __doc__, rivals=HORIZONS)
    Settings.add_flags(parser)
    return parser


def parse(argv: list[str] | None) -> Settings:
    parser = build_parser()
    args = parser.parse(argv)
    if not args.init_from:
        return Settings.from_flags(args)
    parent = catalog.find(args.init_from, quiet=True, weights=False)
    parser.set_defaults(**shape_flags(parent))  # a config or a flag can still override them
    return replace(Settings.from_flags(parser.parse(argv)), architecture=parent.config.architecture)


@command
def main(argv: list[str] | None) -> None:
    settings = parse(argv)
    with start_runtime(settings.device_type) as runtime:
        Trainer(Pretraining(settings, runtime)).train()


if __name__ == "__main__":
    main()
