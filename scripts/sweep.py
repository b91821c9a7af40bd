"""Train and compare a grid of runs: each objective, with each value of the varied flags, on each seed.

Run it again after a failure: finished runs are skipped, and the others resume. Presets: sweep-laptop and sweep-node.

python -m scripts.sweep --config=gpu --objectives=ar,diffusion:recipe=best --vary depth=8,10,12 --seeds=1,2,3
python -m scripts.sweep --config=sweep-node --dry-run --gpu=h100 --nproc=8   # the cost, on any machine
"""

import argparse
import re
import textwrap
from dataclasses import fields
from pathlib import Path

from nanochat.common import invocation, provenance
from nanochat.common.configs import config_path
from nanochat.common.errors import UserError, command
from nanochat.common.files import write_json
from nanochat.common.flags import Parser, comma_list, natural, positive
from nanochat.common.gpus import GPUS
from nanochat.common.runtime import Runtime
from nanochat.pipeline import sweep, sweep_grid, sweep_plan, training_stages
from nanochat.pipeline.request import SpeedrunRequest
from nanochat.pipeline.sweep_plan import SweepPlan
from nanochat.report import repeat
from nanochat.report.study import Study
from nanochat.report.sweep_report import SweepReport
from nanochat.report.table import printable
from scripts import base_train, speedrun

LINE_WIDTH = 120


def seed_list(text: str) -> list[int]:
    return list(dict.fromkeys(natural(word) for word in comma_list(text)))


def plain_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", text):
        raise argparse.ArgumentTypeError(f"expected letters, digits, dots and hyphens, got {text!r}")
    return text


def build_parser() -> Parser:
    parser = Parser("sweep", __doc__)
    add = parser.add_argument
    add("--name", type=plain_name, help="of the report's folder, and the start of each tag; by default the config's")
    add(
        "--objectives",
        type=comma_list,
        default="ar,diffusion",
        metavar="A,B",
        help="each may have flags of its own, as in ar,ar:dropout=0.1,diffusion:num-epochs=8/32",
    )
    add("--vary", action="extend", nargs="+", default=[], metavar="FLAG=V1,V2", help="any flag of base_train")
    add("--seeds", type=seed_list, metavar="1,2", help="by default base_train's one seed")
    add("--nproc", type=positive, help="GPUs, by default all; without any, runs side by side, by default 1")
    add("--dry-run", action="store_true", help="print the cost and each run's command, and stop")
    add("--gpu", metavar="NAME", help=f"with --dry-run, plan for --nproc of this card: {', '.join(GPUS)}")
    add("--json", metavar="FILE", help="also write each run's figures, and the multipliers, here")
    return parser


def default_name(config: str | None) -> str:
    return re.sub(r"[^\w-]+", "-", config_path(config).stem).strip("-") if config else ""


def make_plan(name: str, args: argparse.Namespace) -> SweepPlan:
    """The stages are the speedrun's, so it gets a request for one that has only this config and this hardware."""
    settings = vars(speedrun.build_parser().from_config(None, []))
    settings |= {"config": args.config, "set": args.set, "nproc": args.nproc, "gpu": args.gpu}
    entries = [sweep_grid.parse_entry(word) for word in args.objectives]
    settings["objectives"] = [entry.objective for entry in entries]
    request = SpeedrunRequest(**{field.name: settings[field.name] for field in fields(SpeedrunRequest)})
    seeds = args.seeds or [base_train.build_parser().from_config(args.config, args.set).seed]
    grid = sweep_grid.make_grid(name, entries, sweep_grid.parse_varied(args.vary), seeds)
    return sweep_plan.make_sweep_plan(grid, request, speedrun.COMMANDS)


def print_report(report: SweepReport) -> None:
    print(f"\n{report.table.text()}")
    for heading, paragraphs in report.findings.items():
        print(f"\n{heading}")
        for paragraph in paragraphs:
            lines = textwrap.wrap(printable(paragraph), LINE_WIDTH, break_on_hyphens=False, break_long_words=False)
            print("- " + "\n  ".join(lines))


@command
def main(argv: list[str] | None) -> None:
    """Plan, train, score and report. If a run failed, the error comes after the report of the others."""
    args = build_parser().parse(argv)
    if args.gpu and not args.dry_run:
        raise UserError("--gpu plans for another machine, and runs nothing. Add --dry-run, or drop --gpu.")
    training_stages.check_writable(args.json)
    name = args.name or default_name(args.config) or "sweep"
    plan = make_plan(name, args)
    sweep.print_plan(name, plan)
    if args.dry_run:
        print(f"\n{sweep_plan.describe_commands(plan)}")
        if args.json:
            write_json(Path(args.json), sweep.planned_record(plan))
        return

    study = Study.of(sweep.run(name, plan))
    record = sweep.final_record(plan, study)
    write_json(sweep.folder_of(name) / "results.json", record)
    if args.json:
        write_json(Path(args.json), record)
    if study.runs:
        report = SweepReport.of(name, study, record["failed"])
        print_report(report)
        instructions = repeat.for_sweep([run.tag for run in study.runs], invocation.with_config(build_parser(), args))
        path = sweep.write_report(report, provenance.describe(Runtime()), instructions)
        print(f"\nThe report is {path}")
    if record["failed"]:
        raise UserError(
            f"{len(record['failed'])} of {len(plan.runs)} run(s) failed, and the causes are above. "
            "Mend them and run the same command again: finished runs are skipped."
        )


if __name__ == "__main__":
    main()
