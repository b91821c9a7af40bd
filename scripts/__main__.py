"""The `nanochat` command: `nanochat base_train ...` is `python -m scripts.base_train ...`."""

import importlib
import sys

from nanochat.common.errors import UserError, command, suggest

COMMANDS = {
    "speedrun": "run a preset from text to chat",
    "sweep": "train and compare objectives over several budgets and seeds",
    "dataset": "download ClimbMix",
    "data_import": "turn your own text into shards",
    "tok_train": "train the tokenizer",
    "tok_eval": "measure the tokenizer's compression",
    "base_train": "pretrain a model",
    "overfit": "check that an objective can learn one passage by heart",
    "models": "list the runs, plot their curves, or delete one",
    "base_eval": "evaluate one model",
    "compare": "print the table of several models",
    "chat_sft": "fine-tune a base model on conversations",
    "chat_rl": "train a chat model by reinforcement learning",
    "chat_eval": "evaluate a chat model",
    "generate": "continue a text, or fill its gaps",
    "chat_cli": "chat in the terminal",
    "chat_web": "chat in the browser, and serve the HTTP API",
    "decode_eval": "measure quality against forward passes",
    "export": "write a model as a folder that others can load",
    "lm_eval": "run lm-evaluation-harness, with our models as a model type",
    "bench": "measure the speed of training, evaluation and decoding",
    "check_kernels": "compare the fast training path with the plain one",
    "infer_bench": "measure one model's decoding speed",
}


def print_help() -> None:
    print("usage: nanochat COMMAND [--help]\n")
    for name, purpose in COMMANDS.items():
        print(f"  {name:<13} {purpose}")


@command
def main(argv: list[str] | None) -> None:
    if argv is None:
        argv = sys.argv[1:]
    if not argv or argv[0] in ("-h", "--help"):
        print_help()
        return
    name = argv[0]
    if name not in COMMANDS:
        raise UserError(f"There is no command {name}. {suggest(name, COMMANDS)}")
    module = "nanochat.dataset" if name == "dataset" else f"scripts.{name}"  # that one is where nanochat has it
    importlib.import_module(module).main(argv[1:])


if __name__ == "__main__":
    main()
