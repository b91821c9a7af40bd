"""Measure quality against forward passes, for one or more decoding configs.

Chat models answer --questions: conversations that end with the right reply, and may have a `kind`. Base models
continue validation documents. With --judge, a model scores the text; without it, replies must be exactly right.

python -m scripts.decode_eval d3 diffusion-d3 -i sft --questions test.jsonl -t 0
python -m scripts.decode_eval diffusion-d4 --judge d4 --ways order=entropy order=ancestral,steps=4,refine=0.1
"""

import argparse
from pathlib import Path

from nanochat.checkpoint import catalog
from nanochat.checkpoint.checkpoint import SOURCES
from nanochat.common import invocation
from nanochat.common.errors import UserError, command
from nanochat.common.files import write_json
from nanochat.common.flags import Parser, natural, positive
from nanochat.common.runtime import DEVICE_TYPES, start_runtime
from nanochat.evals import decode_evaluation
from nanochat.evals.decode_evaluation import DecodeSettings, DecodingOptions
from nanochat.report import history
from nanochat.report.decoding_table import exact_table, judged_table
from tasks import graded

OPTION_TYPES = {"mode": str, "order": str, "steps": int, "block": int, "refine": float, "threshold": float}


def decoding_options(text: str) -> DecodingOptions:
    """One value of --ways."""
    if text == "default":
        return {}
    try:
        pairs = [pair.split("=") for pair in text.split(",")]
        return {name: OPTION_TYPES[name](value) for name, value in pairs}
    except (KeyError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"expected default, or NAME=VALUE,... of {', '.join(OPTION_TYPES)}") from error


def build_parser() -> Parser:
    """This command has no table in a config."""
    parser = Parser("decode_eval", __doc__, config_flag=False)
    add = parser.add_argument
    add("tags", nargs="+", metavar="TAG", help="models, at their last step")
    add("-i", "--source", choices=tuple(SOURCES), default="base", help="the training stage to load from")
    add(
        "--ways",
        nargs="+",
        type=decoding_options,
        default=[],
        metavar="WAY",
        help="decoding configs, such as order=entropy,steps=4; a model runs those that it heeds, or else its default",
    )
    add("--questions", metavar="FILE", help="for chat models")
    add("--judge", metavar="TAG", help="a model of the same source, to score the texts")
    add("--samples", type=positive, default=128, help="the most texts to judge")
    add("-m", "--max-tokens", type=positive, default=64, help="the most tokens to write")
    add("-t", "--temperature", type=float, default=0.8, help="0 always takes the likeliest token")
    add("-k", "--top-k", type=natural, default=50, help="draw from this many likeliest tokens; 0 is all")
    add("-b", "--batch-size", type=positive, help="texts at once; by default 32, or on CUDA as many as run as a graph")
    add("--seed", type=int, default=42, help="of the first text; the others count up")
    add("--device-type", choices=DEVICE_TYPES, default="", help="by default cuda, mps or cpu")
    add("--json", metavar="FILE", help="also write the figures here")
    return parser


def read_settings(args: argparse.Namespace) -> DecodeSettings:
    """A chat model needs questions. A base model takes none, and needs a judge."""
    is_chat = args.source != "base"
    is_valid = args.questions if is_chat else args.judge and not args.questions
    if not is_valid:
        raise UserError("Give --questions with -i sft, or --judge with -i base.")
    return DecodeSettings(
        tags=args.tags,
        judge=args.judge,
        configs=args.ways,
        items_name=Path(args.questions).stem if is_chat else "text",
        n_judged=args.samples,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        seed=args.seed,
        batch_size=args.batch_size,
    )


@command
def main(argv: list[str] | None) -> None:
    """Prints a row for a baseline, and one for each model under each of its configs."""
    args = build_parser().parse(argv)
    settings = read_settings(args)
    skipped: list[str] = []
    questions = graded.read_questions(args.questions, skipped) if args.questions else []
    tags = [*args.tags, args.judge] if args.judge else args.tags
    with start_runtime(args.device_type) as runtime:
        for note in skipped:
            runtime.print(note)
        checkpoints = {tag: catalog.find(tag, source=args.source) for tag in tags}
        results, notes = decode_evaluation.evaluate(checkpoints, questions, settings, runtime)
    history.record_evaluation(invocation.of_this_process(build_parser(), vars(args)), list(checkpoints.values()))

    if args.judge:
        table = judged_table(results, args.judge)
    else:
        table = exact_table(results, [question.kind for question in questions])
    print(table.text())
    for note in notes:
        print(note)
    if args.json:
        write_json(Path(args.json), results)


if __name__ == "__main__":
    main()
