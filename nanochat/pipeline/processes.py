"""Running a stage's command in a process of its own."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from nanochat.common import supervision
from nanochat.common.errors import Stopped, UserError
from nanochat.common.runtime import Stop
from nanochat.pipeline.stage import Stage

SAVING_SECONDS = 300  # that torchrun gives its ranks after a signal. Its default of 30 may be too few to save in.


def run_stage(stage: Stage) -> None:
    if stage.action:
        stage.action()
        return
    status = launch(stage.command)
    if status != 0:
        raise UserError(
            f"Stopped at: {stage.name} (exit status {status}). The cause is above. "
            "Mend it and run the same command again: finished stages are skipped. "
            "A flag that it names is given to the speedrun as --set COMMAND.FLAG=VALUE."
        )


def launch(command: list[str]) -> int:
    """Returns the exit status. A signal is passed on, and the command has time to save before this one stops."""
    with start(command) as process, Stop().on_signals() as stop:
        while not stop.asked:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(0.2)
        process.terminate()
        process.wait()
        raise Stopped


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """SIGTERM and a lost terminal raise, as Ctrl-C does, so that `finally` blocks can clean up."""

    def stop(*_: object) -> None:
        raise Stopped

    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def start(
    command: list[str], stdout: int | None = None, stderr: int | None = None, variables: dict[str, str] | None = None
) -> "subprocess.Popen[str]":
    """With this interpreter and this copy of the code, whatever `scripts` folder the current directory has."""
    paths = [str(Path(__file__).parents[2])]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"} | (variables or {})
    env[supervision.VARIABLE] = str(os.getpid())
    program, *arguments = command
    if program == "torchrun":
        ranks = int(arguments[arguments.index("--nproc-per-node") + 1])
        env.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
        env.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SAVING_SECONDS))
        arguments = ["-m", "scripts.launch", *arguments]
    # The command inherits an ignored Ctrl-C, which would give a traceback while it starts. It gets SIGTERM instead.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        return subprocess.Popen([sys.executable, *arguments], env=env, stdout=stdout, stderr=stderr, text=True)
    finally:
        signal.signal(signal.SIGINT, handler)
