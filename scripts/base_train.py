"""Pretrain a model, autoregressive, diffusion or block.

python -m scripts.base_train --depth=12 --objective=diffusion
torchrun --standalone --nproc-per-node=8 -m scripts.base_train -- --config=node
"""

from nanochat import runtime
from nanochat.errors import command
from nanochat.flags import Parser
from nanochat.train import catalog
from nanochat.train.pretraining import Pretraining, shape_flags
from nanochat.train.settings import Settings


def build_parser() -> Parser:
    parser = Parser("base_train", __doc__)
    Settings.add_flags(parser)
    return parser


def parse(argv: list[str] | None) -> Settings:
    parser = build_parser()
    if parent := build_parser().parse(argv).init_from:
        parser.set_defaults(**shape_flags(catalog.find(parent)))
    return Settings.from_flags(parser.parse(argv))


@command
def main(argv: list[str] | None) -> None:
    settings = parse(argv)
    with runtime.start(settings.device_type) as this:
        Pretraining(settings, this).train()


if __name__ == "__main__":
    main()
