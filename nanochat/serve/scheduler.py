"""One worker a device, and the queue for them. Models run in the workers' threads, never on the event loop."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from nanochat.engine import Engine
from nanochat.inference.sequence import GenerationRequest, Update
from nanochat.infill import filling


class QueueFull(Exception):
    pass


class Frame(NamedTuple):
    """What a worker reports before a request's first pass, and after each."""

    update: Update
    seconds: float  # since work began: time in the queue does not count
    worker: int


FrameQueue = asyncio.Queue[Frame | None]  # None comes after the last frame


class Worker:
    """A device, with its own copy of every model. It decodes one request at a time."""

    def __init__(self, index: int, device: torch.device, engines: dict[str, Engine]):
        self.index = index
        self.device = device
        self.engines = engines
        self.thread = ThreadPoolExecutor(max_workers=1)

    def decode(
        self, model_name: str, request: GenerationRequest, cancelled: threading.Event, send: Callable[[Frame], None]
    ) -> None:
        """Runs in the worker's thread."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            # It is never switched on again, because the switch is shared by all the workers' threads.
            torch.backends.cuda.enable_cudnn_sdp(False)
        started = time.perf_counter()
        for update in filling.decode(self.engines[model_name], request):
            if cancelled.is_set():
                return
            send(Frame(update, time.perf_counter() - started, self.index))


class Scheduler:
    """Gives each request the next idle worker, in the order in which they came."""

    def __init__(self, workers: list[Worker], queue_size: int):
        self.workers = workers
        self.queue_size = queue_size
        self.tasks: set[asyncio.Task[None]] = set()  # one for each request that is waiting or running
        self.idle: asyncio.Queue[Worker] = asyncio.Queue()
        for worker in workers:
            self.idle.put_nowait(worker)

    def submit(
        self, model_name: str, request: GenerationRequest, wait_for_hangup: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[Frame]:
        """The request's frames. They stop, and so does the work, when `wait_for_hangup` returns.

        This is no generator itself, so that a full queue is refused before the response has begun.
        """
        if len(self.tasks) >= len(self.workers) + self.queue_size:
            raise QueueFull(f"The server is busy, and its queue of {self.queue_size} is full. Try again shortly.")
        # It has no size limit, so that a slow reader never holds up a worker. The request's max_tokens bounds it.
        frames: FrameQueue = asyncio.Queue()
        task = asyncio.create_task(self._run(model_name, request, frames))
        self.tasks.add(task)
        hangup = asyncio.ensure_future(wait_for_hangup())

        def clean_up(_: object) -> None:
            self.tasks.discard(task)
            hangup.cancel()
            frames.put_nowait(None)

        # A callback runs even for a task that is cancelled before it starts, which a `finally` inside it would not.
        task.add_done_callback(clean_up)
        hangup.add_done_callback(lambda _: task.cancel())
        return _read_frames(frames, task)

    async def _run(self, model_name: str, request: GenerationRequest, frames: FrameQueue) -> None:
        """Wait for a worker, and then for its thread to decode the request."""
        loop = asyncio.get_running_loop()
        cancelled = threading.Event()

        def send(frame: Frame) -> None:
            loop.call_soon_threadsafe(frames.put_nowait, frame)

        worker = await self.idle.get()
        try:
            await loop.run_in_executor(worker.thread, worker.decode, model_name, request, cancelled, send)
        finally:
            cancelled.set()  # the thread ends this request after the pass that it is in, and only then starts another
            self.idle.put_nowait(worker)


async def _read_frames(frames: FrameQueue, task: asyncio.Task[None]) -> AsyncIterator[Frame]:
    while True:
        frame = await frames.get()
        if frame is None:
            break
        yield frame
    if not task.cancelled():
        task.result()  # raises what the model raised
