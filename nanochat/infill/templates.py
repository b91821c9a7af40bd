"""Gaps of known lengths. A template is the response's tokens, with MASK wherever the model is to write."""

from collections.abc import Sequence

from nanochat.common.errors import UserError
from nanochat.engine import ContextExceeded, Engine
from nanochat.inference.sequence import MASK, GenerationRequest


def make_template(engine: Engine, lengths: list[int], suffixes: list[str]) -> list[int]:
    """A gap, a suffix, and so on."""
    if sum(lengths) > engine.context:
        raise ContextExceeded(
            f"{sum(lengths)} tokens do not fit in {engine.name}'s context of {engine.context}. Ask for fewer."
        )
    template = []
    for length, suffix in zip(lengths, suffixes, strict=True):
        template += [MASK] * length
        template += engine.tokenizer.encode(suffix)
    return template


def with_template(
    engine: Engine, request: GenerationRequest, template: Sequence[int], closed: bool = False, after: str = ""
) -> GenerationRequest:
    """The response must be `template`, with its MASKs filled. The model sees `after` next, and if `closed` the end."""
    engine.require_control("infill")
    closing = engine.tokenizer.encode(after)
    if closed:
        closing.append(end_token(engine, request))
    require_room(engine, len(request.prompt) + len(template) + len(closing))
    all_known = all(token == MASK or 0 <= token < engine.tokenizer.vocab_size for token in template)
    if MASK not in template or not all_known:
        raise UserError("The template needs a gap, and may hold only this model's tokens.")
    return fill_request(engine, request, template, closing)


def fill_request(
    engine: Engine, request: GenerationRequest, template: Sequence[int], closing: Sequence[int]
) -> GenerationRequest:
    """The same, for a template that is known to be sound."""
    return GenerationRequest(
        request.prompt,
        max_tokens=len(template),
        sampling=request.sampling,
        template=list(template),
        banned=list(engine.tokenizer.special.values()),  # so that a gap neither ends early nor calls the calculator
        closing=closing,
    )


def with_length(engine: Engine, request: GenerationRequest, length: int) -> GenerationRequest:
    """A response of exactly `length` tokens: one gap, with the end token after it."""
    engine.require_control("length")
    return with_template(engine, request, make_template(engine, [length], [""]), closed=True)


def end_token(engine: Engine, request: GenerationRequest) -> int:
    """What follows a reply, or a document."""
    is_reply = request.tool is not None
    return engine.tokenizer.special["assistant_end"] if is_reply else engine.tokenizer.bos


def require_room(engine: Engine, n_tokens: int) -> None:
    if n_tokens > engine.context:
        raise ContextExceeded(
            f"The text and its gaps take {n_tokens} tokens, and {engine.name}'s context is {engine.context}. "
            "Shorten the text or the gaps."
        )
