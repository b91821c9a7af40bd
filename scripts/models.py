"""List the runs in the base directory, plot their curves, or delete one.

python -m scripts.models
python -m scripts.models d12 diffusion-d12 --plot curves.svg
python -m scripts.models --delete sft/d12
"""

from pathlib import Path

from nanochat.checkpoint import hub, runs
from nanochat.checkpoint.runs import Run
from nanochat.common import units
from nanochat.common.errors import UserError, command
from nanochat.common.files import base_dir, write_json, write_text
from nanochat.common.flags import Parser
from nanochat.report import run_list


def build_parser() -> Parser:
    parser = Parser("models", __doc__, config_flag=False)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="TAG, sft/TAG or rl/TAG; by default all runs")
    add("--json", metavar="FILE", help="also write the list here")
    add("--plot", metavar="FILE.svg", help="draw the runs' curves, as far as they have come")
    add("--curve", metavar="KEY", help="of metrics.jsonl; by default val/bpb if all the runs have it")
    add("--against", choices=tuple(run_list.X_LABELS), default="step", help="the plot's x axis")
    add("--delete", metavar="NAME", help="delete this run's files, after asking")
    return parser


def is_confirmed(question: str) -> bool:
    try:
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        return False


def delete(run: Run) -> None:
    runs.check_deletable(run)
    children = [child.name for child in runs.children(run)]
    if children:
        print(f"Made from it: {', '.join(children)}. These will still load, but they cannot be trained again.")
    if run.folder.is_symlink():
        question = f"Remove the link {run.folder}? The files that it leads to stay."
    else:
        question = f"Delete {run.name}, with {units.size(run.disk_bytes())} in {run.folder}?"
    if not is_confirmed(question):
        raise UserError("Nothing was deleted. To delete it, answer y.")
    others = runs.delete(run)
    print(f"Deleted {run.name}.")
    if others:
        print(f"The folder stays, for files that the run did not write: {', '.join(path.name for path in others)}")


@command
def main(argv: list[str] | None) -> None:
    """Delete one run, or else list the runs and write any JSON or plot that was asked for."""
    args = build_parser().parse(argv)
    if args.delete is not None:
        if args.names or args.json or args.plot:
            raise UserError("--delete takes one run and does nothing else. Drop the other arguments.")
        delete(runs.find_run(args.delete))
        return
    if args.plot and Path(args.plot).suffix.lower() != ".svg":
        raise UserError(f"--plot writes an SVG. Name it {Path(args.plot).with_suffix('.svg')}.")
    if not args.plot and (args.curve or args.against != "step"):
        raise UserError("--curve and --against are for a plot. Add --plot=curves.svg.")

    chosen = [runs.find_run(name) for name in args.names] or runs.all_runs()
    facts = [run_list.describe(run) for run in chosen]
    print(run_list.make_table(facts).text() if facts else f"There are no runs in {base_dir()}.")
    if not args.names:
        for repository in hub.downloaded():
            print(f"From the hub: {repository.name}, with {units.size(repository.disk_bytes())} in {repository.folder}")
    if args.json:
        write_json(Path(args.json), {"models": facts})
    if args.plot:
        write_text(Path(args.plot), run_list.plot(chosen, args.curve, args.against))
        print(f"The plot is {args.plot}")


if __name__ == "__main__":
    main()
