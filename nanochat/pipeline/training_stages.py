"""What the stages of pretraining, SFT and RL have in common."""

import os
from pathlib import Path

from nanochat.checkpoint.checkpoint import Checkpoint, saved_steps
from nanochat.common.errors import UserError
from nanochat.pipeline import costs
from nanochat.pipeline.costs import Estimator
from nanochat.pipeline.machine import Machine
from nanochat.pipeline.stage import Work
from nanochat.train.settings import CommonSettings

REHEARSED_SECONDS = 20  # of steps, within these limits on their number
FEWEST_REHEARSED_STEPS = 12  # several of them compile, which must not decide the median
MOST_REHEARSED_STEPS = 40
ROLLING_CHECKPOINTS = 2  # are on disk while the next checkpoint is written
BEST_COPIES = 3  # of the weights, at the most, in a run that validates.


def check_common_settings(settings: CommonSettings, machine: Machine) -> None:
    if settings.overwrite:
        raise UserError("--overwrite would delete the run that the speedrun resumes. Remove it from the config.")
    check_device_type(settings.device_type, machine)


def check_device_type(device_type: str, machine: Machine) -> None:
    """A stage may keep to the CPU, but cannot use a device that the run does not have."""
    if device_type not in ("", "cpu", machine.kind):
        raise UserError(f"--device-type={device_type} cannot run here. Use --device-type={machine.kind}.")


def check_writable(file: str | None) -> None:
    """For a result that a stage writes only at its end. Missing folders are made then."""
    if not file:
        return
    folder = next(parent for parent in Path(file).absolute().parents if parent.exists())
    if Path(file).is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"--json={file} cannot be written. Name a file in a folder that you can write to.")


def refuse_other_run(saved: Checkpoint, differences: list[str]) -> None:
    if differences:
        raise UserError(
            f"{saved.folder} holds another run: {'; '.join(differences)}. "
            "Move that folder away, or set NANOCHAT_BASE_DIR to a new one."
        )


def rehearsed_steps(step_seconds: float) -> int:
    """An even number, so that the rehearsal can resume from the middle."""
    steps = 2 * round(REHEARSED_SECONDS / step_seconds / 2)
    return min(max(steps, FEWEST_REHEARSED_STEPS), MOST_REHEARSED_STEPS)


def rehearsal_flags(steps: int, compiles: bool) -> list[str]:
    """The few steps compile if the real run would, and go to no wandb project."""
    flags = [f"--num-iterations={steps}", "--save-every=-1", "--run-name=dummy"]
    return [*flags, "--always-compile"] if compiles else flags


def validation_rehearsal_flags(steps: int, eval_tokens: int, batch_tokens: int) -> list[str]:
    """Short validations, and several of them, because the first one compiles."""
    return [f"--eval-every={max(1, steps // 6)}", f"--eval-tokens={min(eval_tokens, 2 * batch_tokens)}"]


def rolling_bytes(saved: Checkpoint | None) -> int:
    """Of the rolling checkpoints beside this one. The run replaces them, so it needs no room for them again."""
    if saved is None:
        return 0
    size = 0
    for step in saved_steps(saved.folder):
        each = Checkpoint(saved.folder, step)
        if each.is_whole() and each.meta.get("passing"):
            size += sum(path.stat().st_size for path in [each.model_path, *each.optimizer_paths()] if path.exists())
    return size


def best_copies_bytes(estimator: Estimator, eval_every: int) -> float:
    return BEST_COPIES * estimator.weight_bytes if eval_every > 0 else 0.0


def permanent_saves(settings: CommonSettings, steps_done: int, steps: int) -> int:
    return max(1, costs.times_due(settings.save_every, steps_done, steps))


def saving(estimator: Estimator, settings: CommonSettings, permanent: int, seconds: float) -> Work:
    """The permanent checkpoints, and the rolling ones of a run that takes so many seconds."""
    rolling = seconds // (60 * settings.save_minutes) if settings.save_minutes > 0 else 0
    return estimator.saves(permanent + rolling)
