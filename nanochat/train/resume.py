"""Where a run starts: the checkpoint that --resume continues, and the changes of settings that it refuses."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nanochat.checkpoint import best
from nanochat.checkpoint.checkpoint import Checkpoint, newest, saved_steps
from nanochat.checkpoint.meta import DataState, RankState
from nanochat.common.errors import UserError
from nanochat.common.runtime import Runtime
from nanochat.train.optimizer import Optimizer
from nanochat.train.settings import CommonSettings


def starting_point(
    folder: Path, settings: CommonSettings, runtime: Runtime, tag_flag: str = "--model-tag"
) -> Checkpoint | None:
    """The checkpoint that --resume continues, if any. Refuses whatever would lose or contradict a saved run."""
    if settings.resume and settings.overwrite:
        raise UserError("--resume continues the saved run, and --overwrite deletes it. Pass one of them.")
    if settings.overwrite:
        return None
    if not settings.resume:
        refuse_to_overwrite(folder, f"Continue it with --resume, choose another {tag_flag}")
        return None

    # The check reads every byte of every rank's file, so rank 0 makes it for all.
    found = newest(folder, to_resume=True) if runtime.rank == 0 else None
    step = runtime.gather(found.step if found else None)[0]
    if step is None:
        if saved_steps(folder):
            raise UserError(
                f"No checkpoint in {folder} can be resumed. Restore the files of all ranks, "
                "or start afresh with --overwrite in place of --resume."
            )
        # A run that has saved only its best weights starts again, which replaces them. No other run may do that.
        copy = best.latest(folder)
        if copy:
            refuse_changes(copy, settings.changes_since(copy.meta))
        return None
    saved = Checkpoint(folder, step)
    refuse_changes(saved, settings.changes_since(saved.meta))
    return saved


def refuse_changes(saved: Checkpoint, changes: list[str]) -> None:
    if changes:
        raise UserError(
            f"Cannot resume {saved.tag}: {'; '.join(changes)}. "
            f"Go back to what {saved.meta_path} has, or start afresh in another folder or with --overwrite."
        )


def refuse_to_overwrite(folder: Path, other_ways: str, after: int = 0) -> None:
    """Raise if the folder has weights from after that step. `other_ways` is the advice beside --overwrite."""
    saved = [*(Checkpoint(folder, step) for step in saved_steps(folder)), *best.copies(folder)]
    later = sorted(each.step for each in saved if each.step > after and each.is_whole())
    if later:
        raise UserError(f"{folder} already holds a run, up to step {later[-1]}. {other_ways}, or pass --overwrite.")


def has_nothing_left(saved: Checkpoint, settings: CommonSettings) -> bool:
    """Under --resume a finished run is only evaluated again, so its optimizer files may be gone."""
    return settings.resume and saved.meta.get("finished", False)


def data_states(saved: Checkpoint, settings: CommonSettings) -> list[DataState]:
    """For the loader of a resumed run: each old rank's state. nanochat's own files have none."""
    if has_nothing_left(saved, settings):
        return []
    with reading_optimizer_files(saved):
        return saved.data_states()


def load_optimizer(optimizer: Optimizer, saved: Checkpoint) -> list[RankState]:
    """Returns what it has read."""
    with reading_optimizer_files(saved):
        rank_states = saved.rank_states()
        optimizer.load_state_dicts(rank_states)
    return rank_states


@contextmanager
def reading_optimizer_files(saved: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError, KeyError, FileNotFoundError) as error:
        raise UserError(
            f"The optimizer files of step {saved.step} in {saved.folder} are missing or incomplete. "
            "Put the files of all ranks there, or resume from another step."
        ) from error
