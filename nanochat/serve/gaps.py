"""Filling a gap on a device that others are using.

A gap's plan takes many passes, in batches of its own making, from ordinary nested calls. So it runs in a thread of its
own, but only while the worker's thread waits for it. It hands the device back after each pass.
"""

import threading
import time
from concurrent.futures import Executor
from dataclasses import replace

from nanochat.engine import Engine
from nanochat.infill import filling
from nanochat.infill.gap import Gap
from nanochat.serve.sequences import ServedSequence


class _Stopped(Exception):
    """Unwinds the plan of a gap that nobody waits for."""


class GapFilling:
    def __init__(self, engine: Engine, sequence: ServedSequence, threads: Executor):
        self.engine = engine
        self.sequence = sequence
        self.is_live = True
        self._may_run = threading.Semaphore(0)
        self._has_paused = threading.Semaphore(0)
        self._turn_started = 0.0
        threads.submit(self._fill)

    def drop_stopped(self) -> None:
        if self.sequence.is_stopped and self.is_live:
            self.step()

    def step(self) -> None:
        """Let it run until its next pause."""
        self._turn_started = time.perf_counter()
        self._may_run.release()
        self._has_paused.acquire()

    def _fill(self) -> None:
        """Runs in the gap's thread."""
        gap = self.sequence.request
        assert isinstance(gap, Gap)
        try:
            self._wait_for_turn()
            for update in filling.decode(self.engine, replace(gap, pause=self._pause)):
                self._count_time()
                self.sequence.report(update)
                if not update.finish:
                    self._pause()
        except _Stopped:
            pass
        except Exception as error:
            self.sequence.fail(error)
        finally:
            self.is_live = False
            self._has_paused.release()

    def _pause(self) -> None:
        self._count_time()
        self._has_paused.release()
        self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        self._may_run.acquire()
        if self.sequence.is_stopped:
            raise _Stopped

    def _count_time(self) -> None:
        now = time.perf_counter()
        self.sequence.seconds += now - self._turn_started
        self._turn_started = now
