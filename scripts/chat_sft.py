"""Fine-tune a base model on conversations, under the objective that it was pretrained with.

torchrun --standalone --nproc-per-node=8 -m scripts.chat_sft -- --model-tag=diffusion-d24
python -m scripts.chat_sft --objective=diffusion --data mine.jsonl
"""

import sys

from nanochat import runtime
from nanochat.errors import UserError, command
from nanochat.flags import Parser
from nanochat.train import checkpoint
from nanochat.train.finetuning import FineTuning
from nanochat.train.settings import SftSettings
from tasks import custom, standard


def build_parser() -> Parser:
    parser = Parser("chat_sft", __doc__)
    SftSettings.add_flags(parser)
    return parser


def prepare(argv: list[str], this: runtime.Runtime) -> FineTuning:
    args = build_parser().parse(argv)
    base = checkpoint.find(args.model_tag, args.model_step, args.objective)
    # Now that the objective is known, its part of the config applies.
    settings = SftSettings.from_flags(build_parser().parse([*argv, f"--objective={base.objective}"]))
    if not settings.overwrite:
        checkpoint.refuse_to_overwrite(checkpoint.tag_dir(base.tag, "sft"), "Move that folder away")
    if settings.data:
        train, val = custom.sft_mixtures(settings.data, settings.val_data)
    elif settings.val_data:
        raise UserError("--val-data goes with --data. Give both, or neither.")
    else:
        train, val = standard.sft_mixtures(settings.mmlu_epochs, settings.gsm8k_epochs)
    return FineTuning(settings, base, train, val, this)


@command
def main(argv: list[str] | None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    with runtime.start(build_parser().parse(argv).device_type) as this:
        prepare(argv, this).train()


if __name__ == "__main__":
    main()
