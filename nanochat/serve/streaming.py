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
ServerEvent = Json | str  # a str is sent as it is
DROPPED_HEADER = "X-Dropped-Messages"  # how many messages the model did not read


async def committed_pieces(frames: Generation, text: CommittedText) -> AsyncIterator[tuple[str, Frame]]:
    """Each piece of final text, with the frame that brought it."""
    async for frame in frames:
        piece = text.take(frame.update)
        if piece:
            yield piece, frame
        if text.finish:
            return


def event_stream(events: AsyncIterator[ServerEvent | list[ServerEvent]]) -> StreamingResponse:
    """The events of a list go out in one write. The status has been sent by then, so an error is the last event."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield "".join(map(_line, event)) if isinstance(event, list) else _line(event)
                await asyncio.sleep(0)  # or a backlog would hold the loop, and be written to a client that has left
        except Exception as error:
            refusal = Refusal.of(error)
            if refusal.status == 500:
                logging.getLogger("uvicorn.error").exception("A stream failed")
            yield _line(refusal.body())

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})


def _line(event: ServerEvent) -> str:
    data = event if isinstance(event, str) else json.dumps(event)
    return f"data: {data}\n\n"
