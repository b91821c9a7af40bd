"""Continue a text, or fill its gaps. With -i sft, the prompt is a question and the text is the reply.

python -m scripts.generate --objective=diffusion -p "Once upon a time"
python -m scripts.generate --objective=diffusion -p "Mia" --suffix " Oslo."
"""

import argparse
from dataclasses import dataclass, field
from pathlib import Path

from nanochat import options
from nanochat.common.errors import UserError, command
from nanochat.common.files import write_json
from nanochat.common.flags import Parser, positives
from nanochat.common.runtime import start_runtime
from nanochat.engine import Engine, at_least, new_tokens
from nanochat.inference.sampling import SamplingParams
from nanochat.infill import templates
from nanochat.infill.gap import make_gap
from nanochat.report import terminal


@dataclass
class Written:
    """The model's own tokens, and what they cost."""

    tokens: list[int] = field(default_factory=list)
    passes: int = 0
    seconds: float = 0.0
    finish: str | None = None


def build_parser() -> Parser:
    parser = Parser("generate", __doc__, config_flag=False)
    options.add_model_flags(parser, "base", temperature=0.8)
    options.add_decoding_flags(parser, max_tokens=64)
    add = parser.add_argument
    add("-p", "--prompt", default="", help="the text before")
    add("--suffix", action="append", help="the text after a gap; repeat it for more gaps")
    length_help = "exactly this many tokens, in all or in each gap; by default the model chooses, up to -m"
    add("--length", type=positives, metavar="N[,N]", help=length_help)
    add("--json", metavar="FILE", help="also write the new text and its cost here")
    return parser


def gap_lengths(args: argparse.Namespace) -> list[int]:
    """One for each --suffix. Without any, the whole text counts as one gap."""
    n_gaps = len(args.suffix) if args.suffix else 1
    if len(args.length) == 1:
        return args.length * n_gaps
    if len(args.length) != n_gaps:
        raise UserError(
            f"--length has {len(args.length)} numbers for {n_gaps} gap(s). Give one, or one for each --suffix."
        )
    return args.length


def write_at_once(engine: Engine, args: argparse.Namespace, sampling: SamplingParams) -> Written:
    """An open-ended text, or one whose gaps all have a length."""
    request = engine.prompt_request(args.prompt, args.max_tokens, sampling)
    if args.suffix:
        template = templates.make_template(engine, gap_lengths(args), args.suffix)
        # A reply ends with the last suffix. A document may go on after it.
        request = templates.with_template(engine, request, template, closed=engine.is_chat)
    elif args.length:
        request = templates.with_length(engine, request, gap_lengths(args)[0])
    else:
        request = at_least(request, args.min_tokens)
    update, seconds = terminal.show(engine, request, lead="" if engine.is_chat else args.prompt)
    return Written(new_tokens(request, update.tokens), update.passes, seconds, update.finish)


def write_gap_by_gap(engine: Engine, args: argparse.Namespace, sampling: SamplingParams) -> Written:
    """Each gap sees the text so far and its own suffix. The last is shown as it is written."""
    question = args.prompt if engine.is_chat else ""
    before = "" if engine.is_chat else args.prompt
    lengths = gap_lengths(args) if args.length else [None] * len(args.suffix)
    written = Written()
    for number, (suffix, length) in enumerate(zip(args.suffix, lengths, strict=True), 1):
        is_last = number == len(args.suffix)
        opening = engine.prompt_request(question, length or args.max_tokens, sampling)
        gap = make_gap(engine, opening, before, suffix, length or args.min_tokens, closed=engine.is_chat and is_last)
        if is_last:
            update, seconds = terminal.show(engine, gap, lead=before)
        else:
            *_, (update, seconds) = terminal.timed_updates(engine, gap)
        before += engine.text(update.tokens) + suffix
        written.tokens += update.tokens
        written.passes += update.passes
        written.seconds += seconds
        written.finish = update.finish
    return written


@command
def main(argv: list[str] | None) -> None:
    """Print the text as it is written. --json has only the tokens that the model wrote."""
    args = build_parser().parse(argv)
    if args.length and args.min_tokens is not None:
        raise UserError("--length is exact, so it leaves no room for --min-tokens. Drop one of them.")
    with start_runtime(args.device_type) as runtime:
        engine = options.load(args, runtime)
        sampling = engine.sampling(**options.sampling_options(args))
        has_template = args.length and "infill" in engine.model.objective.controls
        if args.suffix and not has_template:
            written = write_gap_by_gap(engine, args, sampling)
        else:
            written = write_at_once(engine, args, sampling)
    if args.json:
        result = {
            "text": engine.text(written.tokens),
            "tokens": len(written.tokens),
            "token_ids": written.tokens,
            "forward_passes": written.passes,
            "seconds": written.seconds,
            "finish_reason": written.finish,
        }
        write_json(Path(args.json), result)


if __name__ == "__main__":
    main()
