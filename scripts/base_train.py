"""Pretrain a model, autoregressive or diffusion.

python -m scripts.base_train --depth=12 --objective=diffusion
torchrun --standalone --nproc-per-node=8 -m scripts.base_train -- --config=node
"""

from nanochat import runtime
from nanochat.errors import command
from nanochat.flags import Parser
from nanochat.train.pretraining import Pretraining
from nanochat.train.settings import Settings


def build_parser() -> Parser:
    parser = Parser("base_train", __doc__)
    Settings.add_flags(parser)
    return parser


@command
def main(argv: list[str] | None) -> None:
    settings = Settings.from_flags(build_parser().parse(argv))
    with runtime.start(settings.device_type) as this:
        Pretraining(settings, this).train()


if __name__ == "__main__":
    main()
