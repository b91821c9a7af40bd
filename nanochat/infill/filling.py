"""Decoding a request that may be a `Gap`."""

from collections.abc import Iterator

from nanochat.engine import Engine
from nanochat.inference.sequence import Event, GenerationRequest, Update
from nanochat.infill import fill_in_middle, length_search
from nanochat.infill.candidates import Plan
from nanochat.infill.edges import Completion
from nanochat.infill.gap import Gap, searches_length


def decode(engine: Engine, request: GenerationRequest) -> Iterator[Update]:
    """As `LanguageModel.decode`. A gap's updates hold the gap alone, and start once its plan is made."""
    if not isinstance(request, Gap):
        yield from engine.model.decode([request])
        return
    method = length_search if searches_length(engine) else fill_in_middle
    yield from _fill(engine, request, method.plan(engine, request))


def _fill(engine: Engine, gap: Gap, plan: Plan) -> Iterator[Update]:
    """The middle's updates, with the left completion before them. The last one also has the right completion."""
    left_events = _events(engine, plan.candidate.left, start=0)
    left = [event.token for event in left_events]
    for middle in plan.updates:
        tokens = left + middle.tokens
        events = left_events + [event._replace(position=len(left) + event.position) for event in middle.events]
        left_events = []
        update = middle._replace(
            row=0,
            tokens=tokens,
            events=events,
            committed=len(left) + middle.committed,
            passes=plan.passes + middle.passes,
        )
        if update.finish:
            right_events = _events(engine, plan.candidate.right, start=len(tokens))
            tokens = tokens + [event.token for event in right_events]
            finish = "length" if len(tokens) == gap.max_tokens else "stop"
            update = update._replace(tokens=tokens, events=events + right_events, committed=len(tokens), finish=finish)
        yield update


def _events(engine: Engine, completion: Completion, start: int) -> list[Event]:
    tokens = engine.tokenizer.encode(completion.text)
    return [Event(position, token, completion.probability) for position, token in enumerate(tokens, start)]
