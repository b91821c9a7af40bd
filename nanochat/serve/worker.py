"""A device, with its own copy of every model, and the thread that runs them.

The thread repeats three things for as long as it has work: admit the waiting sequences that fit, run one pass of
whatever has had the device least, and send what is new to the event loop.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from nanochat.engine import Engine
from nanochat.infill.gap import Gap
from nanochat.serve.batch import ContinuousBatch
from nanochat.serve.gaps import GapFilling
from nanochat.serve.sequences import ServedSequence

MAX_GAPS = 4  # that are being filled at once
SEND_INTERVAL = 0.03  # seconds. Sending a frame costs about as much as decoding a small model's token in a batch.
RATE_WINDOW = 5  # seconds over which tokens a second are counted

Task = ContinuousBatch | GapFilling  # what takes turns on the device


class Worker:
    def __init__(self, index: int, device: torch.device, engines: dict[str, Engine], max_batch: int, max_bytes: float):
        """`max_batch` counts the sequences of all models. Each model has an equal part of `max_bytes`."""
        self.index = index
        self.device = device
        self.engines = engines
        self.max_batch = max_batch
        self.max_bytes = max_bytes
        bytes_a_model = max_bytes / len(engines)
        self.batches = {name: ContinuousBatch(engine.model, bytes_a_model) for name, engine in engines.items()}
        self.waiting: list[ServedSequence] = []
        self.running: list[ServedSequence] = []
        self.calls: deque[Callable[[], None]] = deque()
        self.used_seconds: dict[Task, float] = {}  # of each live task
        self.last_sent = 0.0
        self.n_tokens = 0  # committed, since the start
        self.recent_tokens = deque([0] * RATE_WINDOW, maxlen=RATE_WINDOW)  # in each whole second before `this_second`
        self.this_second = int(time.monotonic())
        self.tokens_this_second = 0

        self.lock = threading.Lock()  # for the next two, and for the counts of tokens
        self.inbox: list[ServedSequence | Callable[[], None]] = []
        self.is_working = False
        self.thread = ThreadPoolExecutor(1, initializer=self._choose_device)
        self.gap_threads = ThreadPoolExecutor(MAX_GAPS, initializer=self._choose_device)

    def _choose_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            # It is never switched on again, because the switch is shared by all the workers' threads.
            torch.backends.cuda.enable_cudnn_sdp(False)

    def warm_up(self) -> None:
        """A model's first passes are slow, because libraries set themselves up. No request should be timed by them."""
        for name, engine in self.engines.items():
            request = engine.text_request("", engine.context, engine.sampling())
            self.thread.submit(self.batches[name].warm_up, request).result()

    # For the event loop

    def give(self, *work: ServedSequence | Callable[[], None]) -> None:
        """A function is called between two passes."""
        with self.lock:
            self.inbox += work
            if not self.is_working:
                self.is_working = True
                self.thread.submit(self._work)

    def tokens_a_second(self) -> float:
        self._count_tokens(0)
        return sum(self.recent_tokens) / RATE_WINDOW

    def _count_tokens(self, count: int) -> None:
        with self.lock:
            second = int(time.monotonic())
            for _ in range(min(second - self.this_second, RATE_WINDOW + 1)):
                self.recent_tokens.append(self.tokens_this_second)
                self.tokens_this_second = 0
            self.this_second = second
            self.tokens_this_second += count
            self.n_tokens += count

    # In the worker's thread

    def _work(self) -> None:
        while self._read_inbox():
            try:
                self._drop_stopped()
                self._admit()
                if self.calls:  # one at a time, so that many cannot hold up the batches
                    self.calls.popleft()()
                self._run_one_pass()
                self._send()
            except Exception as error:  # outside a pass. If it ended the thread, all requests would wait for ever.
                for sequence in self.waiting + self.running:
                    sequence.is_stopped = True
                    sequence.deliver(error)

    def _read_inbox(self) -> bool:
        """Returns False once there is nothing left to do."""
        with self.lock:
            arrived = self.inbox
            self.inbox = []
            self.is_working = bool(arrived or self.waiting or self.running or self.calls or self.used_seconds)
            if not self.is_working:
                return False
        for work in arrived:
            if isinstance(work, ServedSequence):
                self.waiting.append(work)
            else:
                self.calls.append(work)
        return True

    def _drop_stopped(self) -> None:
        self.waiting = [sequence for sequence in self.waiting if not sequence.is_stopped]
        self.running = [sequence for sequence in self.running if not sequence.is_stopped]
        for task in self.used_seconds:
            task.drop_stopped()
        self.used_seconds = {task: seconds for task, seconds in self.used_seconds.items() if task.is_live}

    def _admit(self) -> None:
        """Every HTTP request's first sequence comes before any second one, and so on. Ties go by arrival.

        Nothing overtakes a sequence that waits for room in the same batch.
        """
        if not self.waiting:
            return
        n_ahead = Counter(sequence.owner for sequence in self.running)
        rank = {}  # of each waiting sequence: how many of its own request's are running, or wait before it
        for sequence in self.waiting:
            rank[sequence] = n_ahead[sequence.owner]
            n_ahead[sequence.owner] += 1
        full: set[ContinuousBatch] = set()
        for sequence in sorted(self.waiting, key=rank.__getitem__):
            if len(self.running) < self.max_batch and self._try_to_start(sequence, rank[sequence], full):
                self.running.append(sequence)
                self.waiting.remove(sequence)

    def _try_to_start(self, sequence: ServedSequence, rank: int, full: set[ContinuousBatch]) -> bool:
        task: Task
        if isinstance(sequence.request, Gap):
            n_gaps = sum(isinstance(each, GapFilling) for each in self.used_seconds)
            if rank > 0 or n_gaps == MAX_GAPS:  # gaps share no pass, so a request would gain nothing by two at once
                return False
            task = GapFilling(self.engines[sequence.model_name], sequence, self.gap_threads)
        else:
            task = self.batches[sequence.model_name]
            if task in full or not task.has_room_for(sequence):
                full.add(task)
                return False
            task.add(sequence)
        if task.is_live:  # one that was idle starts level with the others: it has saved up no time
            self.used_seconds.setdefault(task, min(self.used_seconds.values(), default=0.0))
        return True

    def _run_one_pass(self) -> None:
        if not self.used_seconds:
            return
        task = min(self.used_seconds, key=self.used_seconds.__getitem__)
        started = time.perf_counter()
        task.step()
        self.used_seconds[task] += time.perf_counter() - started

    def _send(self) -> None:
        """A sequence's end goes at once. Its other frames wait for the interval, so that fast passes go together."""
        now = time.perf_counter()
        is_due = now - self.last_sent >= SEND_INTERVAL
        if is_due:
            self.last_sent = now
        ready = [sequence for sequence in self.running if is_due or sequence.is_done]
        self.running = [sequence for sequence in self.running if not sequence.is_done]
        for sequence in ready:
            frames = sequence.take_frames(self.index)
            if frames:
                self._count_tokens(frames[-1].update.committed - sequence.n_committed)
                sequence.n_committed = frames[-1].update.committed
                sequence.deliver(frames)
            if sequence.error:
                sequence.deliver(sequence.error)
