"""The event loop's side of serving: it gives requests to the workers, and reads their frames as they come."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TypedDict, TypeVar

from nanochat.common.errors import UserError
from nanochat.engine import Engine
from nanochat.inference.sequence import GenerationRequest
from nanochat.serve.sequences import Frame, ServedSequence
from nanochat.serve.worker import Worker

Result = TypeVar("Result")


class QueueFull(Exception):
    pass


class WorkerStats(TypedDict):
    gpu_id: int
    device: str


class Stats(TypedDict):
    """The first four are nanochat's. A worker is available while its batch has room."""

    total_workers: int
    available_workers: int
    busy_workers: int
    workers: list[WorkerStats]
    requests: int  # HTTP requests that are open
    queue: int  # sequences that wait
    batch: int  # sequences that are being decoded
    max_batch: int
    batch_memory_bytes: int
    tokens: int
    tokens_per_second: float


class Generation:
    """The sequences of one HTTP request. Iterating over it gives their frames, until all have ended."""

    def __init__(self, worker: Worker, model_name: str, requests: Sequence[GenerationRequest], every_pass: bool):
        self.worker = worker
        self.loop = asyncio.get_running_loop()
        # It has no size limit, so that a slow reader never holds up a worker. The requests' max_tokens bound it.
        self.arrived: asyncio.Queue[list[Frame] | Exception | None] = asyncio.Queue()  # None comes last
        self.sequences = [
            ServedSequence(model_name, request, index, self, len(requests), every_pass, self._deliver)
            for index, request in enumerate(requests)
        ]
        self.open = set(range(len(requests)))  # the indices of those that the worker has yet to finish
        self.ended: asyncio.Future[None] = self.loop.create_future()

    async def __aiter__(self) -> AsyncIterator[Frame]:
        while True:
            frames = await self.arrived.get()
            if frames is None:
                return
            if isinstance(frames, Exception):
                raise frames
            for frame in frames:
                if not self.sequences[frame.update.row].is_stopped:
                    yield frame

    def stop(self, index: int) -> None:
        """End the work on one sequence. No more of its frames are given."""
        self.sequences[index].is_stopped = True
        self._close(index)

    def stop_all(self) -> None:
        for index in list(self.open):
            self.stop(index)

    def _close(self, index: int) -> None:
        self.open.discard(index)
        if not self.open and not self.ended.done():
            self.ended.set_result(None)
            self.arrived.put_nowait(None)

    def _deliver(self, frames: list[Frame] | Exception) -> None:
        """Runs in the worker's thread."""
        with suppress(RuntimeError):  # the loop has been closed
            self.loop.call_soon_threadsafe(self._receive, frames)

    def _receive(self, frames: list[Frame] | Exception) -> None:
        self.arrived.put_nowait(frames)
        if isinstance(frames, Exception):
            self.stop_all()
        elif frames[-1].update.finish:
            self._close(frames[-1].update.row)


class Scheduler:
    """Gives each request to the worker that has the fewest sequences."""

    def __init__(self, workers: list[Worker], queue_size: int):
        self.workers = workers
        self.queue_size = queue_size
        self.generations: set[Generation] = set()  # that are waiting or running
        self.n_calls = 0  # likewise

    def submit(
        self,
        model_name: str,
        requests: Sequence[GenerationRequest],
        wait_for_hangup: Callable[[], Awaitable[None]],
        every_pass: bool = False,
    ) -> Generation:
        """The frames stop, and so does the work, when `wait_for_hangup` returns."""
        self._require_room(len(requests))
        worker = min(self.workers, key=self._count_open)
        generation = Generation(worker, model_name, requests, every_pass)
        self.generations.add(generation)
        hangup = asyncio.ensure_future(wait_for_hangup())

        def clean_up(_: object) -> None:
            self.generations.discard(generation)
            hangup.cancel()

        generation.ended.add_done_callback(clean_up)
        hangup.add_done_callback(lambda _: generation.stop_all())
        worker.give(*generation.sequences)
        return generation

    async def call(self, model_name: str, function: Callable[[Engine], Result]) -> Result:
        """Run the function on a device, between two passes. Others wait for it, so it should be one pass itself."""
        self._require_room(1)
        worker = min(self.workers, key=self._count_open)
        future: Future[Result] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(worker.engines[model_name]))
                except Exception as error:
                    future.set_exception(error)

        self.n_calls += 1
        try:
            worker.give(run)
            return await asyncio.wrap_future(future)
        finally:
            self.n_calls -= 1

    def _count_open(self, worker: Worker) -> int:
        return sum(len(generation.open) for generation in self.generations if generation.worker is worker)

    def _require_room(self, n_sequences: int) -> None:
        capacity = self.queue_size + sum(worker.max_batch for worker in self.workers)
        if n_sequences > capacity:
            raise UserError(f"That asks for {n_sequences} texts, and the server holds {capacity}. Ask for fewer.")
        if self.n_calls + sum(map(self._count_open, self.workers)) + n_sequences > capacity:
            raise QueueFull(f"The server is busy, and its queue of {self.queue_size} is full. Try again shortly.")

    def stats(self) -> Stats:
        n_open = [self._count_open(worker) for worker in self.workers]
        n_available = sum(count < worker.max_batch for count, worker in zip(n_open, self.workers, strict=True))
        n_running = sum(not each.is_stopped for worker in self.workers for each in worker.running)
        return Stats(
            total_workers=len(self.workers),
            available_workers=n_available,
            busy_workers=len(self.workers) - n_available,
            workers=[WorkerStats(gpu_id=worker.index, device=str(worker.device)) for worker in self.workers],
            requests=len(self.generations),
            queue=max(0, sum(n_open) - n_running),
            batch=n_running,
            max_batch=sum(worker.max_batch for worker in self.workers),
            batch_memory_bytes=int(sum(worker.max_bytes for worker in self.workers)),
            tokens=sum(worker.n_tokens for worker in self.workers),
            tokens_per_second=sum(worker.tokens_a_second() for worker in self.workers),
        )
