"""A run's folder: who may write to it, and which checkpoints are kept.

A permanent checkpoint comes from --save-every or the last step. A rolling one comes from the timer or a signal, and
is deleted once later ones have made it needless. So is a copy of the best weights (see checkpoint/best.py).
"""

import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nanochat.checkpoint import best, catalog, runs
from nanochat.checkpoint.checkpoint import Checkpoint, root_dir, saved_steps
from nanochat.common.errors import UserError
from nanochat.common.runtime import Runtime
from nanochat.train.settings import CommonSettings

ROLLING_KEPT = 2  # while the run is unfinished
SHARING_SECONDS = 70  # NFS can take a minute to show one node what another wrote
RESTART_VARIABLES = ("TORCHELASTIC_MAX_RESTARTS", "SLURM_RESTART_COUNT")


def refuse_repeated_overwrite(settings: CommonSettings) -> None:
    restarts = any(os.environ.get(name, "0") != "0" for name in RESTART_VARIABLES)
    if settings.overwrite and restarts:
        raise UserError(
            "With restarts, --overwrite would delete this very run each time. Move the old one away, and use --resume."
        )


def refuse_name_of_a_step(tag: str, source: str) -> None:
    """A new run that was tagged d12@best would hide that step of d12."""
    run, suffix = catalog.split_name(tag, source)
    if suffix and saved_steps(root_dir(source) / run):
        raise UserError(f"{tag} names a step of {run}, so no run can be saved under it. Choose a tag without the @.")


def check_shared(folder: Path, runtime: Runtime) -> None:
    """Raise unless all ranks see one folder.

    Otherwise each node would keep a part of every checkpoint, and none could resume it.
    """
    marker = folder / runtime.gather(f".shared.{uuid.uuid4().hex}.tmp")[0]
    if runtime.rank == 0:
        marker.touch()
    runtime.barrier()
    deadline = time.monotonic() + SHARING_SECONDS
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
    seen = runtime.gather(marker.exists())
    if runtime.rank == 0:
        marker.unlink()
    if not all(seen):
        raise UserError(
            f"Rank {seen.index(False)} does not see rank 0's {folder}. Put NANOCHAT_BASE_DIR on a shared filesystem."
        )


@contextmanager
def claim(folder: Path, steps_seen: list[int]) -> Iterator[None]:
    """Lock the folder for one run. `steps_seen` are the saved steps that this run's checks went by."""
    folder.mkdir(parents=True, exist_ok=True)
    busy = UserError(f"Another run is writing to {folder}. Wait for it, or save this one under another tag.")
    with runs.locked(folder, busy):
        if saved_steps(folder) != steps_seen:
            raise busy
        for path in folder.iterdir():
            if _is_left_by_a_killed_save(path):
                path.unlink()
        yield


def _is_left_by_a_killed_save(path: Path) -> bool:
    """A temporary file, or the optimizer file of a step that never got its other files."""
    if re.fullmatch(r"\..+\.[0-9a-f]{32}\.tmp", path.name):
        return True
    match = re.fullmatch(r"optim_(\d+)_rank\d+\.pt", path.name)
    if not match:
        return False
    saved = Checkpoint(path.parent, int(match[1]))
    return not saved.model_path.exists() and not saved.meta_path.exists()


def holds_permanent_weights(saved: Checkpoint) -> bool:
    """A resumed run meets such a step again if its optimizer files are gone. Saving over it would put it at risk."""
    return saved.is_whole() and not saved.is_rolling and not saved.damage(to_resume=False)


def delete_after(folder: Path, step: int) -> None:
    for later in saved_steps(folder):
        if later > step:
            Checkpoint(folder, later).delete()


def delete_best_after(folder: Path, step: int) -> None:
    """A run that starts at `step` makes the later steps anew, and they need not come out as they did."""
    for copy in best.copies(folder):
        if copy.step > step:
            copy.delete()


def prune_best(folder: Path, best_step: int | None) -> None:
    """Keep the copy of the best step, and of the step that would be the best again if the run were resumed."""
    wanted = {best_step}
    resumable = [Checkpoint(folder, step) for step in saved_steps(folder)[-1:]]
    wanted |= {best.best_step(saved) for saved in resumable if saved.is_whole()}
    for copy in best.copies(folder):
        if copy.step not in wanted:
            copy.delete()


def prune(folder: Path, step: int) -> None:
    """Delete the rolling checkpoints that saving `step` has made needless: all of them, if it finished the run."""
    earlier = [Checkpoint(folder, each) for each in saved_steps(folder) if each <= step]
    rolling = [saved for saved in earlier if saved.is_whole() and saved.is_rolling]
    is_finished = Checkpoint(folder, step).meta["finished"]
    needless = rolling if is_finished else rolling[:-ROLLING_KEPT]
    for saved in needless:
        saved.delete()
