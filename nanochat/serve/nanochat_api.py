"""/chat/completions, /health and /stats, in nanochat's format."""

from collections.abc import AsyncIterator
from typing import Literal

from fastapi import APIRouter, Request
from fastapi.responses import Response

from nanochat.engine import CommittedText
from nanochat.serve.scheduler import Frame
from nanochat.serve.schemas import GenerationBody, Turn
from nanochat.serve.service import ServiceOfApp
from nanochat.serve.streaming import DROPPED_HEADER, Json, committed_pieces, event_stream

router = APIRouter()


class ChatBody(GenerationBody):
    messages: list[Turn]
    stream: Literal[True] | None = None  # the reply is always a stream


@router.get("/health")
async def health(service: ServiceOfApp) -> Json:
    scheduler = service.scheduler
    return {
        "status": "ok",
        "ready": True,
        "num_gpus": len(scheduler.workers),
        "available_workers": scheduler.idle.qsize(),
    }


@router.get("/stats")
async def stats(service: ServiceOfApp) -> Json:
    scheduler = service.scheduler
    n_workers = len(scheduler.workers)
    n_idle = scheduler.idle.qsize()
    return {
        "total_workers": n_workers,
        "available_workers": n_idle,
        "busy_workers": n_workers - n_idle,
        "requests": len(scheduler.tasks),
        "workers": [{"gpu_id": worker.index, "device": str(worker.device)} for worker in scheduler.workers],
    }


@router.post("/chat/completions")
async def chat(body: ChatBody, connection: Request, service: ServiceOfApp) -> Response:
    engine = service.find_engine(body.model)
    request, n_dropped = service.chat_request(engine, body, body.messages)
    frames = service.submit(engine, request, connection)
    response = event_stream(_events(frames, CommittedText(engine, request)))
    response.headers[DROPPED_HEADER] = str(n_dropped)
    return response


async def _events(frames: AsyncIterator[Frame], text: CommittedText) -> AsyncIterator[Json]:
    async for piece, frame in committed_pieces(frames, text):
        yield {"token": piece, "gpu": frame.worker}
    yield {"done": True}
