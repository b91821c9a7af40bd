"""/chat/completions, /health and /stats, in nanochat's format."""

from collections.abc import AsyncIterator
from typing import Literal

from fastapi import APIRouter, Request
from fastapi.responses import Response

from nanochat.engine import CommittedText
from nanochat.serve.scheduler import Generation
from nanochat.serve.schemas import GenerationBody, Turns
from nanochat.serve.service import ServiceOfApp
from nanochat.serve.streaming import DROPPED_HEADER, Json, committed_pieces, event_stream

router = APIRouter()


class ChatBody(GenerationBody):
    messages: Turns
    stream: Literal[True] | None = None  # the reply is always a stream


@router.get("/health")
async def health(service: ServiceOfApp) -> Json:
    stats = service.scheduler.stats()
    return {
        "status": "ok",
        "ready": True,
        "num_gpus": stats["total_workers"],
        "available_workers": stats["available_workers"],
    }


@router.get("/stats")
async def stats(service: ServiceOfApp) -> Json:
    return service.scheduler.stats()


@router.post("/chat/completions")
async def chat(body: ChatBody, connection: Request, service: ServiceOfApp) -> Response:
    engine = service.find_engine(body.model)
    request, n_dropped = service.chat_request(engine, body, body.messages)
    frames = service.submit(engine, [request], connection)
    response = event_stream(_events(frames, CommittedText(engine, request)))
    response.headers[DROPPED_HEADER] = str(n_dropped)
    return response


async def _events(frames: Generation, text: CommittedText) -> AsyncIterator[Json]:
    async for piece, frame in committed_pieces(frames, text):
        yield {"token": piece, "gpu": frame.worker}
    yield {"done": True}
