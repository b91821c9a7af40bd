"""What every endpoint does with a body: find its model, fill in the defaults, and hand it to the scheduler."""

import random
import time
from functools import partial
from typing import Annotated

from fastapi import Depends, Request

from nanochat.common.errors import UserError, suggest
from nanochat.engine import Engine, at_least
from nanochat.inference.sampling import SamplingParams
from nanochat.inference.sequence import GenerationRequest
from nanochat.serve.config import RequestDefaults
from nanochat.serve.refusals import Refusal, blaming
from nanochat.serve.scheduler import Generation, Scheduler
from nanochat.serve.schemas import (
    MAX_STEPS_A_MASK,
    MAX_TOKENS,
    NO_LIMIT,
    SAMPLING_FIELDS,
    GenerationBody,
    Turn,
    checked_messages,
)


class Service:
    def __init__(self, scheduler: Scheduler, defaults: RequestDefaults):
        self.scheduler = scheduler
        self.defaults = defaults
        self.engines = scheduler.workers[0].engines  # every worker has the same ones
        self.started = int(time.time())
        # What would fail every request is reported before the first.
        for engine in self.engines.values():
            engine.require_decoding()
            self.sampling(engine, GenerationBody())

    def find_engine(self, name: str | None) -> Engine:
        """By default the first. A tag alone also finds base/TAG or rl/TAG, unless a chat model has it."""
        if not name:
            return next(iter(self.engines.values()))
        for served_name in (name, name.removeprefix("sft/")):  # a chat model is served without its stage
            if served_name in self.engines:
                return self.engines[served_name]
        for full_name, engine in self.engines.items():
            if full_name.rpartition("/")[2] == name:
                return engine
        message = f"There is no such model. {suggest(name[:100], self.engines)}"
        raise Refusal(message, "model", "model_not_found", status=404)

    def max_tokens(self, body: GenerationBody, default: int | None = None) -> int:
        """The body's, or else the endpoint's or the server's default, but no more than a response may have."""
        engine = self.find_engine(body.model)
        most = clamped_tokens(engine, NO_LIMIT)
        if body.min_tokens and body.min_tokens > most:
            message = f"min_tokens is {body.min_tokens}, and {engine.name} writes at most {most} tokens. Lower it."
            raise Refusal(message, "min_tokens", "invalid_value")
        if body.max_tokens is None:
            return clamped_tokens(engine, default or self.defaults.max_tokens)
        return clamped_tokens(engine, body.max_tokens)

    def sampling(self, engine: Engine, body: GenerationBody) -> SamplingParams:
        """The body's options, over the server's defaults, over the model's."""
        defaults = {"temperature": self.defaults.temperature, "top_k": self.defaults.top_k}
        defaults["seed"] = random.randrange(10**6)
        given = body.model_dump(include=SAMPLING_FIELDS, exclude_none=True)
        if body.top_k == NO_LIMIT:
            given["top_k"] = 0
        try:
            sampling = engine.sampling(**(defaults | given))
        except UserError:
            _blame_an_option(engine, given)
            raise
        most_steps = MAX_STEPS_A_MASK * sampling.block
        if body.steps and body.steps > most_steps:
            raise Refusal(f"steps is {body.steps}. The most is {most_steps}. Lower it.", "steps", "invalid_value")
        return sampling

    def chat_request(self, engine: Engine, body: GenerationBody, turns: list[Turn]) -> tuple[GenerationRequest, int]:
        """Also returns how many messages were dropped."""
        sampling = self.sampling(engine, body)
        with blaming("messages"):
            request, n_dropped = engine.chat_request(checked_messages(turns), self.max_tokens(body), sampling)
        with blaming("min_tokens"):
            return at_least(request, body.min_tokens), n_dropped

    def submit(
        self, engine: Engine, requests: list[GenerationRequest], connection: Request, every_pass: bool = False
    ) -> Generation:
        """The work stops if the connection is closed."""
        return self.scheduler.submit(engine.name, requests, partial(_wait_for_hangup, connection), every_pass)


def clamped_tokens(engine: Engine, max_tokens: int, param: str = "max_tokens") -> int:
    """Front ends ask for far more than a small model can write, so a ceiling that is too high is no mistake."""
    most = min(engine.context, MAX_TOKENS)
    if max_tokens == NO_LIMIT:
        return most
    if max_tokens < 1:
        raise Refusal(f"{param} is {max_tokens}. Ask for 1 or more.", param, "invalid_value")
    return min(max_tokens, most)


def _blame_an_option(engine: Engine, options: dict[str, object]) -> None:
    """Refuse the first option that the model cannot take together with those before it."""
    taken = {}
    for name, value in options.items():
        taken[name] = value
        with blaming(name):
            engine.sampling(**taken)


async def _wait_for_hangup(connection: Request) -> None:
    """A complete response counts as a disconnect too, which ends the work on one that a stop text cut short."""
    while True:
        message = await connection.receive()
        if message["type"] == "http.disconnect":
            return


async def _service_of_app(connection: Request) -> Service:
    return connection.app.state.service


# FastAPI fills in an endpoint's parameter of this type.
ServiceOfApp = Annotated[Service, Depends(_service_of_app)]
