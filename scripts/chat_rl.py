"""Train a chat model by RL, on GSM8K or on your own questions.

torchrun --standalone --nproc-per-node=8 -m scripts.chat_rl -- --model-tag=diffusion-d24
python -m scripts.chat_rl --objective=ar --data sums.jsonl --val-data more_sums.jsonl --no-calculator
"""

import argparse

from nanochat.checkpoint import catalog
from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.common.errors import UserError, command
from nanochat.common.flags import Parser
from nanochat.common.runtime import Runtime, start_runtime
from nanochat.evals.chat import ChatTask
from nanochat.train.chat_settings import RlSettings
from nanochat.train.finetuning import require
from nanochat.train.loop import Trainer
from nanochat.train.reinforcement import Reinforcement, reader_version
from tasks import graded


def build_parser() -> Parser:
    parser = Parser("chat_rl", __doc__)
    RlSettings.add_flags(parser)
    return parser


def parse(argv: list[str] | None) -> tuple[RlSettings, Checkpoint]:
    """The settings and the SFT model. A config's sub-table applies by that model's objective, typed or not."""
    parser = build_parser()
    parent = find_parent(parser.parse(argv))
    return RlSettings.from_flags(parser.parse(argv, objective=parent.objective)), parent


def find_parent(args: argparse.Namespace) -> Checkpoint:
    try:
        return catalog.find(args.model_tag, args.model_step, args.objective, "sft")
    except UserError as no_sft_model:
        # Its advice is to run chat_sft, which is of no use if that would refuse the base model.
        try:
            base = catalog.find(args.model_tag, objective=args.objective)
        except UserError:
            raise no_sft_model from None
        require(base, "fine-tuning")
        raise


def check(settings: RlSettings, parent: Checkpoint) -> None:
    """Before anything is downloaded or loaded."""
    require(parent, "fine-tuning", "decoding", "scoring")
    if parent.source != "sft":
        raise UserError(f"RL starts from a fine-tuned model, and {parent.name} is not one. Run chat_sft first.")
    if bool(settings.data) != bool(settings.val_data):
        raise UserError("--data and --val-data go together. Give both, or neither.")


def prepare(argv: list[str] | None, runtime: Runtime) -> Trainer:
    settings, parent = parse(argv)
    check(settings, parent)
    train: ChatTask
    test: ChatTask
    if settings.data and settings.val_data:
        read = graded.own_by_version_1 if reader_version(settings, parent) == 1 else graded.own
        train = read(settings.data)
        test = read(settings.val_data)
        for note in train.notes + test.notes:
            runtime.print(note)
    else:
        train = graded.standard("GSM8K", split="train")
        test = graded.standard("GSM8K", settings.eval_examples)
    return Trainer(Reinforcement(settings, parent, train, test, runtime))


@command
def main(argv: list[str] | None) -> None:
    device_type = build_parser().parse(argv).device_type
    with start_runtime(device_type) as runtime:
        prepare(argv, runtime).train()


if __name__ == "__main__":
    main()
