"""Running a sweep's commands side by side, each with a log file of its own. One that fails does not stop the rest."""

import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from nanochat.common.errors import Stopped
from nanochat.common.runtime import Stop
from nanochat.pipeline import processes
from nanochat.pipeline.machine import Machine

POLL_SECONDS = 0.1
Lane = dict[str, str]  # the environment variables that keep a process to its part of the machine


class LoggedCommand(NamedTuple):
    name: str
    command: list[str]
    log: Path


class Ended(NamedTuple):
    logged: LoggedCommand
    status: int
    seconds: float


class _Running(NamedTuple):
    logged: LoggedCommand
    process: "subprocess.Popen[str]"
    started: float


def split_machine(machine: Machine, count: int) -> list[Lane]:
    """Each lane has one GPU, if there are any, and an equal share of the CPU's threads."""
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count))}
    if machine.kind != "cuda":
        return [threads] * count
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")  # a child's list replaces ours, and is not counted within it
    gpus = allowed.split(",") if allowed else [str(index) for index in range(machine.gpus)]
    return [threads | {"CUDA_VISIBLE_DEVICES": gpu.strip()} for gpu in gpus[:count]]


def run_side_by_side(commands: list[LoggedCommand], lanes: list[Lane]) -> Iterator[Ended]:
    """Start the commands in order, each as soon as a lane is free. On a signal, they save before it raises."""
    waiting = list(commands)
    running: dict[int, _Running] = {}  # by lane
    with Stop().on_signals() as stop:
        try:
            while waiting or running:
                for index, lane in enumerate(lanes):
                    if waiting and index not in running:
                        running[index] = _start(waiting.pop(0), lane)
                time.sleep(POLL_SECONDS)
                if stop.asked:
                    raise Stopped
                for index, (logged, process, started) in list(running.items()):
                    if process.poll() is not None:
                        del running[index]
                        yield Ended(logged, process.returncode, time.perf_counter() - started)
        finally:
            for each in running.values():
                each.process.terminate()
            for each in running.values():
                each.process.wait()


def _start(logged: LoggedCommand, lane: Lane) -> _Running:
    logged.log.parent.mkdir(parents=True, exist_ok=True)
    print(f"Started {logged.name}", flush=True)
    with logged.log.open("a") as log:
        process = processes.start(logged.command, stdout=log.fileno(), stderr=subprocess.STDOUT, variables=lane)
    return _Running(logged, process, time.perf_counter())
