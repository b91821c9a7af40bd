"""A run's best checkpoint: its step with the lowest validation bpb.

Unless that step is a permanent checkpoint anyway, the run keeps a copy of its weights and metadata. The copy's files
have names of their own, so that nothing takes it for a step to resume from.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from nanochat.checkpoint.checkpoint import Checkpoint, newest

PREFIX = "best_"


@dataclass(frozen=True)
class BestCopy(Checkpoint):
    """best_model_<step>.pt and best_meta_<step>.json. It has no optimizer files."""

    @property
    def model_path(self) -> Path:
        return self.folder / (PREFIX + super().model_path.name)

    @property
    def meta_path(self) -> Path:
        return self.folder / (PREFIX + super().meta_path.name)

    def _optimizer_files(self) -> list[Path]:
        return []


def copies(folder: Path) -> list[BestCopy]:
    """Whole or not, from the earliest."""
    matches = [re.fullmatch(rf"{PREFIX}(?:model|meta)_(\d+)\.\w+", path.name) for path in folder.glob(f"{PREFIX}*")]
    steps = {int(match[1]) for match in matches if match}
    return [BestCopy(folder, step) for step in sorted(steps)]


def at_step(folder: Path, step: int) -> Checkpoint | None:
    """The step's checkpoint, or else its copy, if one of them is whole."""
    return next((saved for saved in (Checkpoint(folder, step), BestCopy(folder, step)) if saved.is_whole()), None)


def latest(folder: Path) -> Checkpoint | None:
    """Whatever the run saved last. While it trains, that may be a copy."""
    candidates = [newest(folder), *copies(folder)]
    whole = [saved for saved in candidates if saved and saved.is_whole()]
    return max(whole, key=lambda saved: saved.step, default=None)


def best_step(saved: Checkpoint) -> int | None:
    """Of its run, up to this checkpoint. None if nothing was validated, or if the run did not record it."""
    totals = saved.meta.get("loop_state", {})
    if totals.get("best_step"):
        return totals["best_step"]
    # Older files have only the lowest figure. A finished run's last step was validated, so it may be that one.
    val_bpb = saved.meta.get("val_bpb")
    ended_at_its_best = saved.meta.get("finished", True) and val_bpb and val_bpb == totals.get("min_val_bpb")
    return saved.step if ended_at_its_best else None
