"""Evaluate a chat model: ARC, MMLU, GSM8K, HumanEval and their mean, ChatCORE; or your own questions.

torchrun --standalone --nproc-per-node=8 -m scripts.chat_eval -- -i sft -g diffusion-d24
python -m scripts.chat_eval -i sft --objective diffusion -a "GSM8K|MMLU" -x 100 --order left-to-right
"""

import argparse
from pathlib import Path
from typing import Any

from nanochat import options
from nanochat.checkpoint import catalog
from nanochat.common import invocation
from nanochat.common.errors import command
from nanochat.common.files import write_json
from nanochat.common.flags import Parser, positive
from nanochat.common.runtime import start_runtime
from nanochat.evals import chat, chat_evaluation, sandbox
from nanochat.evals.chat_evaluation import DEFAULT_SAMPLING, ChatSettings
from nanochat.report import chat_table, history
from tasks import graded


def build_parser() -> Parser:
    """The defaults are those of ChatSettings, which compare uses too."""
    parser = Parser("chat_eval", __doc__)
    default = ChatSettings()
    options.add_model_flags(parser, "sft", temperature=DEFAULT_SAMPLING["temperature"])
    parser.set_defaults(temperature=None)  # it depends on --num-samples
    options.add_order_flags(parser)
    add = parser.add_argument
    add("-a", "--task-name", metavar="A|B", help=f"by default {'|'.join(chat.CHATCORE)}")
    add("--data", nargs="+", metavar="FILE", help="instead, conversations that end with the right reply")
    add("-m", "--max-new-tokens", type=positive, default=default.max_tokens, help="the most tokens a reply")
    add(
        "-n",
        "--num-samples",
        type=positive,
        default=default.n_samples,
        help="replies a problem; any that is right counts. With several, the default temperature is 1 and not 0",
    )
    add("-b", "--batch-size", type=positive, default=default.batch_size, help="replies at once")
    add("-x", "--max-problems", type=positive, help="of each task; by default all")
    add("--no-calculator", action="store_true", help="give a calculator call no output")
    add("--allow-unsafe-code", action="store_true", help=sandbox.UNSAFE_HELP)
    add("--json", metavar="FILE", help="also write the figures here")
    return parser


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    """At temperature 0 a problem's replies would be copies of one, and pass@k would be pass@1."""
    chosen = options.sampling_options(args)
    if args.temperature is None:
        chosen["temperature"] = 1.0 if args.num_samples > 1 else DEFAULT_SAMPLING["temperature"]
    return chosen


@command
def main(argv: list[str] | None) -> None:
    """Under torchrun the ranks divide the problems, and rank 0 reports."""
    args = build_parser().parse(argv)
    settings = ChatSettings(
        sampling_options=sampling_options(args),
        max_tokens=args.max_new_tokens,
        n_samples=args.num_samples,
        batch_size=args.batch_size,
        calculator=not args.no_calculator,
    )
    checkpoint = catalog.find(args.model_tag, args.step, args.objective, args.source)
    with start_runtime(args.device_type) as runtime:
        names = chat_evaluation.choose_tasks(checkpoint, args.task_name, args.data, runtime, args.allow_unsafe_code)
        tasks = [graded.standard(name, args.max_problems) for name in names]
        for file in args.data or ():
            task = graded.own([file], args.max_problems)
            tasks.append(task)
            for note in task.notes:
                runtime.print(note)
        result = chat_evaluation.evaluate(checkpoint, tasks, settings, runtime)
    if runtime.rank > 0:
        return
    values = vars(args) | {"model_tag": args.model_tag or checkpoint.name}  # elsewhere, another may be the deepest
    history.record_evaluation(invocation.of_this_process(build_parser(), values), [checkpoint])
    table = chat_table.make_table([(checkpoint.name, result)])
    print(f"\n{table.text()}")
    if args.json:
        write_json(Path(args.json), result)


if __name__ == "__main__":
    main()
