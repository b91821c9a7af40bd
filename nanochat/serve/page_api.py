"""What the page calls. Unlike the other streams, this one shows every pass, with its masks and rejected drafts."""

import re
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Annotated, NamedTuple, TypedDict

from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydantic import Field

from nanochat.common.errors import UserError
from nanochat.engine import Engine, at_least, new_tokens
from nanochat.evals.samples import CHAT_PROMPTS, PROMPTS
from nanochat.inference.sampling import ORDERS, SamplingParams
from nanochat.inference.sequence import MASK, GenerationRequest, Update
from nanochat.infill import templates
from nanochat.infill.gap import can_fill, make_gap
from nanochat.options import MODE_HELP, REFINE
from nanochat.serve import markdown
from nanochat.serve.scheduler import Generation
from nanochat.serve.schemas import (
    MAX_STEPS_A_MASK,
    MAX_TOKENS,
    Body,
    GenerationBody,
    Length,
    Text,
    Turn,
    checked_messages,
)
from nanochat.serve.service import ServiceOfApp, clamped_tokens
from nanochat.serve.streaming import Json, event_stream

router = APIRouter(prefix="/api")
INNER_WORD = re.compile(r" [^\W\d]+(?= )")  # with the space before it, as in a token


class PageBody(GenerationBody):
    messages: list[Turn] | None = None  # a conversation to reply to,
    prompt: Text = ""  # or else a text to continue
    length: Length | None = None  # exactly this many tokens
    suffix: Text | None = None  # the text after the gap that follows `prompt`
    template: Annotated[list[int], Field(max_length=MAX_TOKENS)] | None = None  # a text to rewrite where it is MASK
    closed: bool = False  # whether that text ended by itself


class MarkdownBody(Body):
    text: Text


class ShownToken(NamedTuple):
    token: int
    piece: bytes | None
    in_call: bool


class Change(NamedTuple):
    """What a position holds after a pass. It is sent as a JSON array, in this order."""

    position: int
    token: int
    utf8: list[int]  # bytes and not text, since a token can be part of a character
    confidence: float | None  # None unless this pass wrote the token
    in_call: bool  # whether it is part of a calculator call


class PageFrame(TypedDict):
    """One pass. Browsers keep these in their stored chats, so the page must go on reading every key under its name."""

    changes: list[Change]
    size: int  # the response's length, masks included
    written: int  # tokens by the model, without masks and drafts
    passes: int
    seconds: float
    drafted: int  # how many of the last tokens have yet to be checked
    struck: str  # the text of the drafted tokens that this pass rejected
    finish: str | None


@router.get("/models")
async def models(service: ServiceOfApp) -> Json:
    return {
        "models": [_describe(engine, service.defaults.max_tokens) for engine in service.engines.values()],
        "defaults": asdict(service.defaults),
        "modes": MODE_HELP,
        "orders": ORDERS,
        "refine": REFINE,
        "max_steps_a_mask": MAX_STEPS_A_MASK,
    }


@router.post("/generate")
async def generate(body: PageBody, connection: Request, service: ServiceOfApp) -> Response:
    engine = service.find_engine(body.model)
    sampling = service.sampling(engine, body)
    request, n_dropped = _make_request(engine, body, service.max_tokens(body), sampling)
    frames = service.submit(engine, [request], connection, every_pass=True)
    return event_stream(_events(engine, request, n_dropped, frames))


@router.post("/markdown")
def render_markdown(body: MarkdownBody) -> Json:
    """It is not async, so FastAPI runs it in a thread, and a long text does not hold up the streams."""
    return {"html": markdown.render(body.text)}


def _describe(engine: Engine, default_max_tokens: int) -> Json:
    """What the page needs for a model's menu entry, its settings and its welcome."""
    sampling = engine.sampling()
    fallback_examples = CHAT_PROMPTS if engine.is_chat else PROMPTS[:4]
    return {
        "name": engine.name,
        "recipe": engine.model.objective.title,
        "chat": engine.is_chat,
        "context": engine.context,
        "max_tokens": clamped_tokens(engine, default_max_tokens),  # of a reply, unless the request says
        "controls": engine.model.objective.controls,
        "modes": engine.model.objective.modes,
        "fills": can_fill(engine),
        "defaults": {"mode": sampling.mode, "order": sampling.order, "block": sampling.block, "steps": sampling.steps},
        "examples": engine.examples or fallback_examples,
        "description": engine.description,
        "infill_example": engine.infill_example or _gap_in_a_prompt(engine),
    }


def _gap_in_a_prompt(engine: Engine) -> list[str]:
    """The texts around the shortest word inside the model's own prompts. It is the easiest to guess, such as "a"."""
    gaps = _gaps_for_one_word(engine.examples) or _gaps_for_one_word(PROMPTS[:1])
    shortest_word = min(gaps, key=len)
    return gaps[shortest_word]


def _gaps_for_one_word(prompts: list[str]) -> dict[str, list[str]]:
    """For each word that stands between two others, the texts before and after its first use."""
    gaps: dict[str, list[str]] = {}
    for prompt in prompts:
        for match in INNER_WORD.finditer(prompt):
            gaps.setdefault(match.group(), [prompt[: match.start()], prompt[match.end() :]])
    return gaps


def _make_request(
    engine: Engine, body: PageBody, max_tokens: int, sampling: SamplingParams
) -> tuple[GenerationRequest, int]:
    """Also returns how many of the oldest messages were dropped."""
    if body.min_tokens is not None and (body.length or body.template):
        raise UserError("The length is exact, so it leaves no room for min_tokens. Leave that out.")
    if body.suffix is not None and body.template is None:
        opening = engine.text_request("", body.length or max_tokens, sampling)
        return make_gap(engine, opening, body.prompt, body.suffix, body.length or body.min_tokens), 0

    n_dropped = 0
    if body.messages is None:
        request = engine.text_request(body.prompt, max_tokens, sampling)
    else:
        pinned_length = len(body.template) if body.template else body.length
        messages = checked_messages(body.messages)
        request, n_dropped = engine.chat_request(messages, max_tokens, sampling, exact=pinned_length or 0)
    if body.template is not None:
        return templates.with_template(engine, request, body.template, body.closed, body.suffix or ""), n_dropped
    if body.length is not None:
        return templates.with_length(engine, request, body.length), n_dropped
    return at_least(request, body.min_tokens), n_dropped


async def _events(
    engine: Engine, request: GenerationRequest, n_dropped: int, frames: Generation
) -> AsyncIterator[Json]:
    """First {seed, dropped}, and then a PageFrame for each of the worker's frames."""
    yield {"seed": request.sampling.seed, "dropped": n_dropped}
    before: list[ShownToken] = []
    async for frame in frames:
        update = frame.update
        after = _shown_tokens(engine, update.tokens)
        unmasked = [token for token in new_tokens(request, update.tokens) if token != MASK]
        yield PageFrame(
            changes=_changes(before, after, update),
            size=len(after),
            written=len(unmasked) - update.drafted,
            passes=update.passes,
            seconds=frame.seconds,
            drafted=update.drafted,
            struck=engine.text(update.rejected),
            finish=update.finish,
        )
        before = after


def _shown_tokens(engine: Engine, tokens: list[int]) -> list[ShownToken]:
    columns = zip(tokens, engine.pieces(tokens), engine.in_call(tokens), strict=True)
    return [ShownToken(token, piece, in_call) for token, piece, in_call in columns]


def _changes(before: list[ShownToken], after: list[ShownToken], update: Update) -> list[Change]:
    """The positions that the pass wrote, and any others that are to be shown differently since."""
    confidences = {event.position: round(event.confidence, 3) for event in update.events}
    changes = []
    for position, shown in enumerate(after):
        looks_the_same = position < len(before) and before[position] == shown
        if position in confidences or not looks_the_same:
            utf8 = list(shown.piece or b"")
            changes.append(Change(position, shown.token, utf8, confidences.get(position), shown.in_call))
    return changes
