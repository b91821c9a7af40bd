"""A stage of a speedrun, and how its command is run."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from nanochat.errors import Stopped, UserError
from nanochat.runtime import Stop
from nanochat.train.checkpoint import Checkpoint
from scripts.__main__ import module_name


@dataclass
class Stage:
    title: str
    done: bool
    argv: list[str] | None = None  # a command, as the user could type it
    action: Callable[[], object] | None = None  # or a call
    flops: float = 0
    seconds: float | None = None  # by `bench`

    def run(self) -> None:
        if self.action:
            self.action()
        elif self.argv and (status := _launch(self.argv)):
            raise UserError(
                f"Stopped at: {self.title} (exit status {status}). The cause is above. "
                "Mend it and run the same command again: finished stages are skipped."
            )


def refuse_other_run(saved: Checkpoint, differences: list[str]) -> None:
    if differences:
        raise UserError(
            f"{saved.folder} holds another run: {'; '.join(differences)}. "
            "Move that folder away, or set NANOCHAT_BASE_DIR to a new one."
        )


def _launch(argv: list[str]) -> int:
    # With this interpreter and this copy of the code, whatever `scripts` folder the current directory has.
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"}
    launcher = []
    if argv[0] == "torchrun":
        launcher = ["-m", "scripts.launch"]
        ranks = int(argv[argv.index("--nproc-per-node") + 1])
        env.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    env.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "300")  # torchrun's 30 seconds may be too few to save in
    with subprocess.Popen([sys.executable, *launcher, *argv[1:]], env=env) as process, Stop().on_signals() as stop:
        while not stop.asked:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(0.2)
        process.terminate()  # a trainer saves first
        process.wait()
        raise Stopped


def python(name: str, *flags: str) -> list[str]:
    return ["python", "-m", module_name(name), *flags]


def torchrun(ranks: int, name: str, *flags: str) -> list[str]:
    return ["torchrun", "--standalone", "--nproc-per-node", str(ranks), "-m", module_name(name), "--", *flags]
