"""From a worker's frames to a response of server-sent events."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Mapping

from fastapi.responses import StreamingResponse

from nanochat.engine import CommittedText
from nanochat.serve.refusals import Refusal
from nanochat.serve.scheduler import Generation
from nanochat.serve.sequences import Frame

Json = Mapping[str, object]
DROPPED_HEADER = "X-Dropped-Messages"  # how many messages the model did not read


async def committed_pieces(frames: Generation, text: CommittedText) -> AsyncIterator[tuple[str, Frame]]:
    """Each piece of final text, with the frame that brought it."""
    async for frame in frames:
        piece = text.take(frame.update)
        if piece:
            yield piece, frame
        if text.finish:
            return


def event_stream(events: AsyncIterator[Json | str]) -> StreamingResponse:
    """A str is sent as it is, and anything else as JSON. The status has gone out, so an error is the last event."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                data = event if isinstance(event, str) else json.dumps(event)
                yield f"data: {data}\n\n"
                await asyncio.sleep(0)  # or a backlog would hold the loop, and be written to a client that has left
        except Exception as error:
            refusal = Refusal.of(error)
            if refusal.status == 500:
                logging.getLogger("uvicorn.error").exception("A stream failed")
            yield f"data: {json.dumps(refusal.body())}\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})
