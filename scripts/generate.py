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
from nanochat.inference.sequence import GenerationRequest
from nanochat.infill import templates
from nanochat.infill.gap import make_gap
from nanochat.infill.length_search import N_LENGTHS
from nanochat.report import terminal
from nanochat.report.unmasking import Part, figure_path, write_figure


@dataclass
class Written:
    """The requests that made the text, in order, and the time that they took."""

    parts: list[Part] = field(default_factory=list)
    seconds: float = 0.0

    def add(self, request: GenerationRequest, history: list[terminal.TimedUpdate], after: str = "") -> None:
        self.parts.append(Part(request, [timed.update for timed in history], after))
        self.seconds += history[-1].seconds

    def to_json(self, engine: Engine) -> dict[str, object]:
        tokens = [token for part in self.parts for token in new_tokens(part.request, part.updates[-1].tokens)]
        return {
            "text": engine.text(tokens),
            "tokens": len(tokens),
            "token_ids": tokens,
            "forward_passes": sum(part.updates[-1].passes for part in self.parts),
            "seconds": self.seconds,
            "finish_reason": self.parts[-1].updates[-1].finish,
        }


def build_parser() -> Parser:
    parser = Parser("generate", __doc__, config_flag=False)
    options.add_model_flags(parser, "base", temperature=0.8)
    options.add_decoding_flags(parser, max_tokens=64)
    add = parser.add_argument
    add("-p", "--prompt", default="", help="the text before")
    add("--suffix", action="append", help="the text after a gap; repeat it for more gaps")
    length_help = (
        "exactly this many tokens, in all or in each gap; by default the model chooses, up to -m. "
        f"A diffusion model tries the first {N_LENGTHS} lengths of a gap, from --min-tokens on"
    )
    add("--length", type=positives, metavar="N[,N]", help=length_help)
    add("--json", metavar="FILE", help="also write the new text and its cost here")
    add("--figure", type=figure_path, metavar="FILE", help="also draw the decoding, as .svg or .gif")
    return parser


def leading_text(engine: Engine, args: argparse.Namespace) -> str:
    """A document starts with the prompt, and a reply does not."""
    return "" if engine.is_chat else args.prompt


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
    written = Written()
    written.add(request, terminal.show(engine, request, leading_text(engine, args)))
    return written


def write_gap_by_gap(engine: Engine, args: argparse.Namespace, sampling: SamplingParams) -> Written:
    """Each gap sees the text so far and its own suffix. The last is shown as it is written."""
    question = args.prompt if engine.is_chat else ""
    before = leading_text(engine, args)
    lengths = gap_lengths(args) if args.length else [None] * len(args.suffix)
    written = Written()
    for number, (suffix, length) in enumerate(zip(args.suffix, lengths, strict=True), 1):
        is_last = number == len(args.suffix)
        opening = engine.prompt_request(question, length or args.max_tokens, sampling)
        gap = make_gap(engine, opening, before, suffix, length or args.min_tokens, closed=engine.is_chat and is_last)
        history = terminal.show(engine, gap, lead=before) if is_last else list(terminal.timed_updates(engine, gap))
        written.add(gap, history, after=suffix)
        before += engine.text(history[-1].update.tokens) + suffix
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
        write_json(Path(args.json), written.to_json(engine))
    if args.figure:
        write_figure(args.figure, engine, leading_text(engine, args), written.parts)


if __name__ == "__main__":
    main()
