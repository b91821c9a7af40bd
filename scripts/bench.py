"""Measure the speed of training, loading, CORE, decoding and serving at a preset's shape, and project its hours.

python -m scripts.bench --config laptop --json speed.json
torchrun --standalone --nproc-per-node=8 -m scripts.bench -- --config node --parts train

It needs no data. The loader, CORE and the server are measured if the base directory has what they need. Flags that
bench does not know, such as --depth or --fp8, are base_train's.
"""

import sys
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path

import torch

from nanochat.common import provenance
from nanochat.common.errors import UserError, command, suggest
from nanochat.common.files import write_json
from nanochat.common.flags import Parser, comma_list, positive
from nanochat.common.runtime import start_runtime
from nanochat.data.tokenizer import Tokenizer, tokenizer_path
from nanochat.objectives import OBJECTIVES
from nanochat.pipeline import benchmark
from nanochat.pipeline.benchmark import PARTS, BenchSettings
from nanochat.train.plan import make_plan
from scripts import base_train, infer_bench, tok_train


def build_parser() -> Parser:
    """Of bench's own flags."""
    parser = Parser("bench", __doc__, config_flag=False)
    add = parser.add_argument
    add("--config", metavar="FILE_OR_PRESET", help="by default gpu on a CUDA card, else laptop")
    add(
        "--objectives",
        "--objective",
        type=comma_list,
        default=",".join(OBJECTIVES),
        metavar="A,B",
        help="the objectives to measure",
    )
    add("--parts", type=comma_list, default=",".join(PARTS), metavar="A,B", help="what to measure")
    add("--max-per-task", type=positive, default=2, help="CORE items a task")
    infer_bench.add_size_flags(parser, prompt_tokens="32,1024", decode_tokens=64, batch_sizes="1,8")
    add("--json", metavar="FILE", help="also write the figures here")
    return parser


def check_names(names: list[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise UserError(f"There is no {name!r} to measure. {suggest(name, known)}")


@command
def main(argv: list[str] | None) -> None:
    """Plan each objective's run as base_train would, and measure them one after another."""
    argv = sys.argv[1:] if argv is None else argv
    args, train_flags = build_parser().parse_known_args([word for word in argv if word != "--"])
    check_names(args.objectives, OBJECTIVES)
    check_names(args.parts, PARTS)
    settings = BenchSettings(**{field.name: getattr(args, field.name) for field in fields(BenchSettings)})
    config = args.config or ("gpu" if torch.cuda.is_available() else "laptop")
    train_flags = [f"--config={config}", *train_flags]
    tokenizer = Tokenizer.load() if tokenizer_path().exists() else None
    vocab_size = tok_train.planned_vocab_size(base_train.build_parser().parse(train_flags))
    plans = [make_plan(base_train.parse([*train_flags, f"--objective={name}"]), vocab_size) for name in args.objectives]

    with start_runtime(plans[0].settings.device_type) as runtime:
        plans = [plan.fitted_to(runtime.for_training()) for plan in plans]
        origin = provenance.describe(runtime)
        results: dict[str, object] = {"provenance": origin}
        runtime.print(f"--config={config} on {origin['hardware']}. Medians and ranges of {args.repeats} repeats.")
        if "loader" in args.parts:
            tokens_a_second = benchmark.measure_loader(plans[0], tokenizer, settings, runtime)
            if tokens_a_second:
                results["loader_tokens_a_second"] = tokens_a_second
        for plan in plans:
            results[plan.settings.objective] = benchmark.measure_objective(plan, tokenizer, settings, runtime)
    if args.json and runtime.rank == 0:
        write_json(Path(args.json), results)


if __name__ == "__main__":
    main()
