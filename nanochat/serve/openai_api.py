"""/v1/models, /v1/chat/completions and /v1/completions: from OpenAI's bodies to requests. `answers.py` replies."""

from dataclasses import replace
from functools import partial
from typing import Annotated, NamedTuple, cast

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from pydantic import Field, StrictInt, field_validator

from nanochat import lists
from nanochat.engine import Engine, at_least
from nanochat.inference.sampling import SamplingParams
from nanochat.inference.sequence import GenerationRequest
from nanochat.infill.gap import make_gap
from nanochat.serve import logprobs
from nanochat.serve.answers import NOTHING, Answer, Choice, Piece
from nanochat.serve.refusals import Refusal, blaming
from nanochat.serve.schemas import Body, GenerationBody, Turns
from nanochat.serve.service import Service, ServiceOfApp, clamped_tokens
from nanochat.serve.streaming import DROPPED_HEADER, Json, event_stream

COMPLETION_TOKENS = 16  # OpenAI's default
MAX_CHOICES = 32  # of one request, over all its prompts. It is half of the default batch, so that others need not wait.
MAX_STOP_TEXTS = 64  # OpenAI takes 4, but editors send a dozen or more
StopText = Annotated[str, Field(max_length=200)]
TopCount = Annotated[int, Field(ge=0, le=logprobs.MAX_TOP)]
# Without fail_fast, a long list of the wrong type would cost an error for each item, and seconds in all.
Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
Prompts = Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Tokens], Field(fail_fast=True)]

router = APIRouter(prefix="/v1")


class StreamOptions(Body):
    path = "stream_options."
    include_usage: bool | None = None


class OpenAIBody(GenerationBody):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    stop: StopText | Annotated[list[StopText], Field(max_length=MAX_STOP_TEXTS, fail_fast=True)] | None = None


class ChatBody(OpenAIBody):
    messages: Turns
    max_completion_tokens: int | None = None  # the newer name of max_tokens
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None


class CompletionBody(OpenAIBody):
    prompt: str | Tokens | Prompts | None = None
    suffix: str | None = None
    echo: bool | None = None
    logprobs: TopCount | None = None  # how many alternatives. With 0, only the tokens themselves are scored.
    best_of: int | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_not_0(cls, value: object) -> object:
        return None if value is False else value


class Prompt(NamedTuple):
    text: str
    tokens: list[int]  # as the client would count them
    document: list[int]  # the same, with BOS first if they lack it, since the models have seen no text without


@router.get("/models")
async def models(service: ServiceOfApp) -> Json:
    return {"object": "list", "data": [_describe(service, engine) for engine in service.engines.values()]}


@router.get("/models/{name:path}")
async def model(name: str, service: ServiceOfApp) -> Json:
    return _describe(service, service.find_engine(name))


@router.post("/chat/completions")
async def chat(body: ChatBody, connection: Request, service: ServiceOfApp) -> Response:
    engine = service.find_engine(body.model)
    if body.max_completion_tokens is not None:
        body.max_tokens = clamped_tokens(engine, body.max_completion_tokens, "max_completion_tokens")
    if body.top_logprobs and not body.logprobs:
        raise Refusal("top_logprobs needs logprobs. Set that to true.", "top_logprobs", "invalid_value")
    request, n_dropped = service.chat_request(engine, body, body.messages)
    if body.logprobs:
        logprobs.require_few_enough((body.n or 1) * request.max_tokens, body.top_logprobs or 0, "top_logprobs")
        request = replace(request, sampling=_with_logprobs(engine, request.sampling, body.top_logprobs or 0))
    choices = [Choice(engine, each, body.stop or ()) for each in _samples(request, body.n)]
    response = await _respond(service, Answer(engine, choices, len(request.prompt), is_chat=True), body, connection)
    response.headers[DROPPED_HEADER] = str(n_dropped)
    return response


@router.post("/completions")
async def complete(body: CompletionBody, connection: Request, service: ServiceOfApp) -> Response:
    """The choices come prompt by prompt. Every prompt is checked before any is scored."""
    engine = service.find_engine(body.model)
    _check_combination(body)
    prompts = [_read_prompt(engine, given) for given in _list_prompts(body)]
    requests = [_completion_request(service, engine, body, prompt) for prompt in prompts]
    n_echoed = sum(len(prompt.tokens) for prompt in prompts) if body.echo else 0
    n_tokens = (body.n or 1) * (n_echoed + sum(request.max_tokens for request in requests))
    logprobs.require_few_enough(n_tokens, body.logprobs or 0, "logprobs")
    choices = []
    for prompt, request in zip(prompts, requests, strict=True):
        if body.echo and await connection.is_disconnected():  # each prompt may take a pass to score
            return Response()
        echo = await _echo(service, engine, prompt, body.logprobs) if body.echo else NOTHING
        choices += [Choice(engine, each, body.stop or (), echo, len(prompt.text)) for each in _samples(request, body.n)]
    n_suffix_tokens = len(engine.tokenizer.encode(body.suffix or ""))
    n_prompt_tokens = sum(len(prompt.document) + n_suffix_tokens for prompt in prompts)
    return await _respond(service, Answer(engine, choices, n_prompt_tokens, is_chat=False), body, connection)


def _describe(service: Service, engine: Engine) -> Json:
    return {"id": engine.name, "object": "model", "created": service.started, "owned_by": "nanochat"}


def _with_logprobs(engine: Engine, sampling: SamplingParams, n_top: int) -> SamplingParams:
    logprobs.require_exact(engine, sampling)
    return replace(sampling, logprobs=n_top)


def _samples(request: GenerationRequest, n: int | None) -> list[GenerationRequest]:
    return [lists.repeated(request, repeat) for repeat in range(n or 1)]


async def _respond(service: Service, answer: Answer, body: OpenAIBody, connection: Request) -> Response:
    generation = service.submit(answer.engine, [choice.request for choice in answer.choices], connection)
    if not body.stream:
        return JSONResponse(await answer.whole(generation))
    include_usage = bool(body.stream_options and body.stream_options.include_usage)
    return event_stream(answer.chunks(generation, include_usage))


# Completions


def _check_combination(body: CompletionBody) -> None:
    if body.best_of not in (None, 1, body.n):
        raise Refusal("best_of is not supported. Leave it out, and ask for n.", "best_of", "unsupported_parameter")
    if body.suffix and (body.echo or body.logprobs is not None):
        param = "echo" if body.echo else "logprobs"
        raise Refusal(f"A gap has no {param}. Leave out that or the suffix.", param, "unsupported_parameter")


def _list_prompts(body: CompletionBody) -> list[str | list[int]]:
    given = "" if body.prompt is None else body.prompt
    is_one = isinstance(given, str) or (given and isinstance(given[0], int))
    prompts = cast(list[str | list[int]], [given] if is_one else given)
    n_choices = len(prompts) * (body.n or 1)
    if not 1 <= n_choices <= MAX_CHOICES:
        message = f"The prompts, times n, are {n_choices} texts. Ask for 1 to {MAX_CHOICES} in a request."
        raise Refusal(message, "prompt", "invalid_value")
    return prompts


def _read_prompt(engine: Engine, given: str | list[int]) -> Prompt:
    tokenizer = engine.tokenizer
    tokens = tokenizer.encode(given) if isinstance(given, str) else given
    if tokens and not 0 <= min(tokens) <= max(tokens) < tokenizer.vocab_size:
        message = f"{engine.name}'s tokens are 0 to {tokenizer.vocab_size - 1}. Use its tokenizer, or send text."
        raise Refusal(message, "prompt", "invalid_value")
    document = tokens if tokens[:1] == [tokenizer.bos] else [tokenizer.bos, *tokens]
    return Prompt(tokenizer.decode(tokens), tokens, document)


def _completion_request(service: Service, engine: Engine, body: CompletionBody, prompt: Prompt) -> GenerationRequest:
    """As if the prompt had been sent alone. So if the body has no seed, each prompt gets its own."""
    sampling = service.sampling(engine, body)
    if body.logprobs is not None:
        sampling = _with_logprobs(engine, sampling, body.logprobs)
    only_reads = body.max_tokens == 0 and not body.suffix  # as with echo, to score the prompt
    max_tokens = 0 if only_reads else service.max_tokens(body, default=COMPLETION_TOKENS)
    if body.suffix:
        opening = engine.text_request("", max_tokens, sampling)
        before = engine.tokenizer.decode(prompt.document[1:])
        with blaming("suffix"):
            return make_gap(engine, opening, before, body.suffix, body.min_tokens)
    with blaming("prompt"):
        request = engine.tokens_request(prompt.document, max_tokens, sampling)
    with blaming("min_tokens"):
        return at_least(request, body.min_tokens)


async def _echo(service: Service, engine: Engine, prompt: Prompt, n_top: int | None) -> Piece:
    if n_top is None:
        return Piece(prompt.text)
    score = partial(logprobs.score_prompt, prompt=prompt.document, n_top=n_top)
    log_probs = await service.scheduler.call(engine.name, score)
    return Piece(prompt.text, logprobs.prompt_tokens(engine.tokenizer, prompt.tokens, log_probs))
