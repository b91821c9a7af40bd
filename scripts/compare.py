"""Print one table of several models: bpb, each task, and the paired difference from the first model.

python -m scripts.compare d12 diffusion-d12 --hf-path=openai-community/gpt2
"""

import re
from pathlib import Path

from nanochat import runtime
from nanochat.errors import UserError, command
from nanochat.evals import comparison, evaluation, subject
from nanochat.evals.bundle import open_bundle
from nanochat.files import base_dir, write_json, write_text
from nanochat.flags import Parser
from nanochat.train import checkpoint


def build_parser() -> Parser:
    parser = Parser("compare", __doc__)
    parser.add_argument("tags", nargs="*", metavar="TAG", help="models, at their last step")
    parser.add_argument("--hf-path", nargs="+", default=[], metavar="MODEL", help="Hugging Face causal models to add")
    parser.add_argument("--only", choices=("tasks", "bpb"), help="leave out the other, and need none of its data")
    evaluation.add_flags(parser)
    return parser


@command
def main(argv: list[str] | None) -> None:
    args = build_parser().parse(argv)
    names = args.tags + args.hf_path
    if not names or len(set(names)) < len(names):
        raise UserError("Name each model once, as in `compare d12 diffusion-d12`.")
    checkpoints = [checkpoint.find(tag) for tag in args.tags]
    bundle = None if args.only == "bpb" else open_bundle(args.eval_bundle, args.tasks)
    with runtime.start(args.device_type) as this:
        models = [subject.from_checkpoint(saved, this) for saved in checkpoints]
        models += [subject.from_hugging_face(path, this) for path in args.hf_path]
        work = [evaluation.Evaluation(model, args, bundle, args.only != "tasks", this) for model in models]
        this.print("Estimated cost:")
        for each in work:
            this.print(f"  {each.estimate()}")
        reports = {name: each.run() for name, each in zip(names, work, strict=True)}
        if this.rank > 0:
            return
    if bundle:
        comparison.add_differences(bundle, reports, [each.correct() for each in work])
    table = comparison.make_table(bundle, reports)
    print(f"\n{table.text()}\n")
    parts = ["compare", *names, *filter(None, [args.only]), *evaluation.variant(args)]
    stem = base_dir() / "base_eval" / re.sub(r"[^\w.-]+", "-", "_".join(parts))[-200:]
    write_text(Path(f"{stem}.csv"), table.csv())
    write_text(Path(f"{stem}.md"), table.markdown())
    print(f"Written to {stem}.csv and .md")
    if args.json:
        write_json(Path(args.json), reports)


if __name__ == "__main__":
    main()
