"""The runs in the base directory: how far each is, which of them started from which, and deleting one."""

import fcntl
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from nanochat.checkpoint import best, catalog
from nanochat.checkpoint.checkpoint import SOURCES, Checkpoint, newest, root_dir
from nanochat.common.errors import UserError, suggest

LOCK = "run.lock"
LOCK_SECONDS = 1  # to wait for it, since `is_training` takes it for a moment
# All that a run writes to its folder, with what a killed save may leave.
OWN_FILE = re.compile(
    rf"({best.PREFIX})?(model_\d+\.pt|meta_\d+\.json)|optim_\d+_rank\d+\.pt"
    r"|metrics\.jsonl|wandb\.json|run\.json|run\.lock|\..+\.[0-9a-f]{32}\.tmp"
)


@dataclass(frozen=True)
class RunStart(Checkpoint):
    """run.json: metadata without weights, which says what a run is before its first checkpoint does."""

    @property
    def meta_path(self) -> Path:
        return self.folder / "run.json"


@contextmanager
def locked(folder: Path, busy: UserError) -> Iterator[None]:
    """A run holds this lock for as long as its process lives."""
    try:
        lock = FileLock(folder / LOCK).acquire(timeout=LOCK_SECONDS)
    except Timeout as error:
        raise busy from error
    with lock:
        yield


@dataclass(frozen=True)
class Run:
    """One folder of checkpoints."""

    folder: Path

    @property
    def name(self) -> str:
        return Checkpoint(self.folder, 0).name

    @property
    def source(self) -> str:
        return Checkpoint(self.folder, 0).source

    @cached_property
    def last(self) -> Checkpoint | None:
        """The checkpoint that its name loads."""
        return newest(self.folder)

    @cached_property
    def start(self) -> RunStart | None:
        """nanochat's runs, and those of earlier releases, have none."""
        start = RunStart(self.folder, 0)
        return start if start.meta_path.exists() else None

    @property
    def described_by(self) -> Checkpoint | None:
        return self.last or self.start

    @property
    def is_finished(self) -> bool:
        return self.last is not None and self.last.meta.get("finished", True)

    def is_training(self) -> bool:
        """It writes nothing, so it works in a base directory that is read-only."""
        try:
            with (self.folder / LOCK).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def own_files(self) -> list[Path]:
        return [path for path in self.folder.iterdir() if OWN_FILE.fullmatch(path.name)]

    def disk_bytes(self) -> int:
        total = 0
        for path in self.own_files():
            try:
                total += path.stat().st_size
            except FileNotFoundError:  # a live run has pruned it meanwhile
                continue
        return total

    def parent_folder(self) -> Path | None:
        """Of the run that this one started from, by the name that it was given."""
        if self.described_by is None:
            return None
        flags = self.described_by.meta.get("user_config", {})
        name = flags.get("init_from") if self.source == "base" else flags.get("model_tag") or self.folder.name
        if not name:
            return None
        parent_source = "sft" if self.source == "rl" else "base"
        run_name, _ = catalog.split_name(name, parent_source)
        tag, source = catalog.split_source(run_name, parent_source)
        return root_dir(source) / tag


def all_runs() -> list[Run]:
    """By stage, and then by tag."""
    folders = [folder for source in SOURCES for folder in sorted(root_dir(source).glob("*")) if folder.is_dir()]
    return [run for run in map(Run, folders) if run.own_files()]


def find_run(name: str) -> Run:
    """TAG or SOURCE/TAG. Unlike `catalog.find`, it takes a run that has no checkpoint."""
    runs = {run.name: run for run in all_runs()}
    if name.removeprefix("base/") in runs:
        return runs[name.removeprefix("base/")]
    run_name, suffix = catalog.split_name(name)
    if suffix:
        raise UserError(f"{name} is one step, and this takes a whole run. Name it as {run_name}.")
    advice = suggest(name, runs) if runs else "Set NANOCHAT_BASE_DIR to the folder that has it."
    raise UserError(f"There is no run {name}. {advice}")


def children(parent: Run) -> list[Run]:
    """The runs that were converted, fine-tuned or reinforced from it."""
    return [run for run in all_runs() if run != parent and run.parent_folder() == parent.folder]


def check_deletable(run: Run) -> None:
    """A finished child has weights of its own. An unfinished one reads its parent again whenever it resumes."""
    if run.is_training():
        raise _still_training(run)
    unfinished = [child.name for child in children(run) if not child.is_finished]
    if unfinished:
        raise UserError(
            f"{', '.join(unfinished)} started from {run.name} and has not finished, and could not resume without it. "
            "Finish or delete that first."
        )


def delete(run: Run) -> list[Path]:
    """Returns what is left in its folder because the run did not write it. Of a linked folder, only the link goes."""
    check_deletable(run)
    if run.folder.is_symlink():
        run.folder.unlink()
        return []
    with locked(run.folder, _still_training(run)):
        for path in sorted(run.own_files(), key=lambda path: path.name == LOCK):  # the lock goes last
            path.unlink()
    others = sorted(run.folder.iterdir())
    if not others:
        run.folder.rmdir()
    return others


def _still_training(run: Run) -> UserError:
    return UserError(f"{run.name} is still training. Stop it first, or wait for it.")
