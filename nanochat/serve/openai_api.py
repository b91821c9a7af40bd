"""/v1/models, /v1/chat/completions and /v1/completions, in OpenAI's format."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from pydantic import Field

from nanochat.engine import CommittedText, Engine, at_least
from nanochat.inference.sequence import GenerationRequest
from nanochat.infill.gap import Gap, make_gap
from nanochat.serve.scheduler import Generation
from nanochat.serve.schemas import Body, GenerationBody, Text, Turn
from nanochat.serve.service import Service, ServiceOfApp, clamped_tokens
from nanochat.serve.streaming import DROPPED_HEADER, Json, committed_pieces, event_stream

COMPLETION_TOKENS = 16  # OpenAI's default
StopText = Annotated[str, Field(max_length=200)]

router = APIRouter(prefix="/v1")


class StreamOptions(Body):
    path = "stream_options."
    include_usage: bool | None = None


class OpenAIBody(GenerationBody):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    stop: StopText | Annotated[list[StopText], Field(max_length=4)] | None = None


class ChatBody(OpenAIBody):
    messages: list[Turn]
    max_completion_tokens: int | None = None


class CompletionBody(OpenAIBody):
    prompt: Text | Annotated[list[Text], Field(min_length=1, max_length=1)] = ""
    suffix: Text | None = None


@router.get("/models")
async def models(service: ServiceOfApp) -> Json:
    entries = [
        {"id": name, "object": "model", "created": service.started, "owned_by": "nanochat"} for name in service.engines
    ]
    return {"object": "list", "data": entries}


@router.post("/chat/completions")
async def chat(body: ChatBody, connection: Request, service: ServiceOfApp) -> Response:
    engine = service.find_engine(body.model)
    if body.max_completion_tokens is not None:
        body.max_tokens = clamped_tokens(engine, body.max_completion_tokens, "max_completion_tokens")
    request, n_dropped = service.chat_request(engine, body, body.messages)
    response = await _respond(service, engine, request, body, connection)
    response.headers[DROPPED_HEADER] = str(n_dropped)
    return response


@router.post("/completions")
async def complete(body: CompletionBody, connection: Request, service: ServiceOfApp) -> Response:
    engine = service.find_engine(body.model)
    sampling = service.sampling(engine, body)
    prompt = body.prompt if isinstance(body.prompt, str) else body.prompt[0]
    max_tokens = clamped_tokens(engine, COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens)
    request: GenerationRequest
    if body.suffix:
        opening = engine.text_request("", max_tokens, sampling)
        request = make_gap(engine, opening, prompt, body.suffix, body.min_tokens)
    else:
        request = at_least(engine.text_request(prompt, max_tokens, sampling), body.min_tokens)
    return await _respond(service, engine, request, body, connection)


async def _respond(
    service: Service, engine: Engine, request: GenerationRequest, body: OpenAIBody, connection: Request
) -> Response:
    completion = Completion(engine, request, body)
    frames = service.submit(engine, [request], connection)
    if body.stream:
        return event_stream(completion.chunks(frames))
    return JSONResponse(await completion.whole(frames))


class Completion:
    """The answer to one request, as one object or as a stream of chunks."""

    def __init__(self, engine: Engine, request: GenerationRequest, body: OpenAIBody):
        self.engine = engine
        self.request = request
        self.body = body
        self.text = CommittedText(engine, request, body.stop or ())
        self.is_chat = isinstance(body, ChatBody)
        self.header = {  # every chunk repeats it
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": self._object_type(),
            "created": int(time.time()),
            "model": engine.name,
        }

    async def whole(self, frames: Generation) -> Json:
        pieces = [piece async for piece, _ in committed_pieces(frames, self.text)]
        reply = self._reply("".join(pieces), self.text.finish, with_role=True)
        return {**reply, "usage": self._usage()}

    async def chunks(self, frames: Generation) -> AsyncIterator[Json | str]:
        if self.is_chat:
            yield self._reply("", with_role=True)
        async for piece, _ in committed_pieces(frames, self.text):
            yield self._reply(piece)
        yield self._reply("", self.text.finish)
        if self.body.stream_options and self.body.stream_options.include_usage:
            yield {**self.header, "choices": [], "usage": self._usage()}
        yield "[DONE]"

    def _object_type(self) -> str:
        if not self.is_chat:
            return "text_completion"
        return "chat.completion.chunk" if self.body.stream else "chat.completion"

    def _reply(self, text: str, finish: str | None = None, with_role: bool = False) -> Json:
        content: Json
        if self.is_chat:
            message = {"role": "assistant", "content": text} if with_role else {"content": text}
            key = "delta" if self.body.stream else "message"
            content = {key: message}
        else:
            content = {"text": text}
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish}
        return {**self.header, "choices": [choice]}

    def _usage(self) -> Json:
        """A suffix counts as part of the prompt."""
        n_given = len(self.request.prompt)
        if isinstance(self.request, Gap):
            encode = self.engine.tokenizer.encode
            n_given += len(encode(self.request.before)) + len(encode(self.request.after))
        n_written = self.text.n_tokens
        return {"prompt_tokens": n_given, "completion_tokens": n_written, "total_tokens": n_given + n_written}
