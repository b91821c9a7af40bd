"""Check an objective: train a tiny model on one passage, and have it write the passage back from nothing.

python -m scripts.overfit --figure unmasking.svg
python -m scripts.overfit poem.txt --objective=block --figure unmasking.gif
"""

from pathlib import Path

from nanochat.common.errors import UserError, command
from nanochat.common.files import write_json
from nanochat.common.flags import Parser, positive
from nanochat.objectives import OBJECTIVES
from nanochat.report.terminal import wrap
from nanochat.report.unmasking import COLUMNS, Part, figure_path, write_figure
from nanochat.train import overfit

FEWEST_TOKENS = 16  # two blocks
MOST_TOKENS = 4096  # that a decoder takes at once


def build_parser() -> Parser:
    parser = Parser("overfit", __doc__, config_flag=False)
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="UTF-8 text; by default a built-in passage")
    add("--objective", choices=tuple(OBJECTIVES), default="diffusion", help="what the network learns")
    add("--tokens", type=positive, default=128, help="how many of the text's first tokens to learn")
    add("--steps", type=positive, default=32, help="denoising steps to write them in, if the objective takes a number")
    add("--num-iterations", type=positive, default=250, help="optimizer steps")
    add("--figure", type=figure_path, metavar="FILE", help="draw the decoding, as .svg or .gif")
    add("--json", metavar="FILE", help="also write the result here")
    return parser


def read_text(file: str | None) -> str:
    try:
        return Path(file).read_text(encoding="utf-8-sig") if file else overfit.PASSAGE
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Convert it, or name another file.") from error


@command
def main(argv: list[str] | None) -> None:
    """Train a tiny model on one passage, decode it from nothing, and count the tokens that came back."""
    args = build_parser().parse(argv)
    if not FEWEST_TOKENS <= args.tokens <= MOST_TOKENS:
        raise UserError(f"--tokens is {args.tokens}. It must be from {FEWEST_TOKENS} to {MOST_TOKENS}.")
    tokenizer, tokens = overfit.tokenize(read_text(args.file), args.tokens)
    plan = overfit.tiny_plan(args.objective, args.tokens, args.num_iterations, tokenizer.vocab_size)
    if not plan.objective.supports("decoding"):
        raise plan.objective.unsupported("decoding")

    print(f"{plan.objective.title}: learning {args.tokens} tokens in {plan.steps} steps")
    engine = overfit.memorize(plan, tokenizer, tokens, print)
    request = overfit.request_from_nothing(engine, args.tokens, args.steps)
    updates = list(engine.model.decode([request]))
    last = updates[-1]
    n_right = sum(written == wanted for written, wanted in zip(last.tokens, tokens, strict=False))

    print("", *wrap(engine.text(last.tokens), COLUMNS), "", sep="\n")
    print(f"{n_right} of {args.tokens} tokens are right, after {last.passes} forward passes.")
    if n_right < args.tokens:
        print("If more --num-iterations or --steps do not mend that, suspect the objective.")
    if args.figure:
        write_figure(args.figure, engine, "", [Part(request, updates)])
        print(f"The figure is {args.figure}")
    if args.json:
        write_json(Path(args.json), {"tokens": args.tokens, "right": n_right, "forward_passes": last.passes})


if __name__ == "__main__":
    main()
