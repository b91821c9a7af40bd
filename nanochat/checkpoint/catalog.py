"""From a model's name to its files."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nanochat.checkpoint import best, standalone
from nanochat.checkpoint.checkpoint import SOURCES, Checkpoint, newest, root_dir, saved_steps, tag_dir
from nanochat.common.errors import UserError, say, suggest

LAST_STEP = -1  # as a step, it means the same as None
BEST = "@best"

LastOf = Callable[[Path], Checkpoint | None]  # a folder's last checkpoint, with or without the copies of its best


def find(
    tag: str | None = None,
    step: int | None = None,
    objective: str | None = None,
    source: str = "base",
    quiet: bool = False,
    weights: bool = True,
) -> Checkpoint:
    """A TAG, a folder or a hub repository, each with or without SOURCE/. By default the deepest model's last step.

    TAG@STEP is that step of the run, and TAG@best its step with the lowest validation bpb.
    It never chooses between objectives, or between models of one depth. Unless `quiet`, it names the model on stderr.
    Without `weights` it downloads only a repository's small files, which are enough for planning.
    """
    run, suffix = split_name(tag, source) if tag else (None, "")
    if run and _stands_alone(run, source):
        found = _find_standalone(run, suffix, step, objective, source, weights)
    elif suffix:
        found = _locate_by_suffix(run or None, suffix, objective, source)
    else:
        found = _locate(tag, step, objective, source)
    if step not in (None, LAST_STEP, found.step):
        raise UserError(f"{tag} is step {found.step}, and the flags ask for step {step}. Drop one of the two.")
    if not quiet:
        say(f"Model: {found.name} ({found.objective}), step {found.step}")
    return found


def split_name(name: str, source: str = "base") -> tuple[str, str]:
    """The run, and "@best", "@STEP" or "". A name that is a run's or a folder's as it stands has no suffix."""
    match = re.fullmatch(r"(.*)(@best|@[0-9]+)", name)
    tag, source = split_source(name, source)
    if not match or saved_steps(root_dir(source) / tag) or standalone.holds_model(tag):
        return name, ""
    return match[1], match[2]


def split_source(name: str, source: str = "base") -> tuple[str, str]:
    """The tag and the source of SOURCE/TAG. Any other name stays as it is, with the given source."""
    prefix, slash, rest = name.partition("/")
    return (rest, prefix) if slash and prefix in SOURCES else (name, source)


def _locate(name: str | None, step: int | None, objective: str | None, source: str) -> Checkpoint:
    if step is not None and step != LAST_STEP:
        return _at_step(_choose_run(name, objective, source, best.latest).folder, step)
    last = _choose_run(name, objective, source, newest)
    if not last.meta.get("finished", True):
        say(f"Note: {last.name} has not finished training. This is its step {last.step}.")
    return last


def _locate_by_suffix(name: str | None, suffix: str, objective: str | None, source: str) -> Checkpoint:
    if suffix != BEST:
        step = int(suffix.removeprefix("@"))
        return replace(_locate(name, step, objective, source), suffix=f"@{step}")
    return replace(_best(_choose_run(name, objective, source, best.latest)), suffix=BEST)


def _choose_run(name: str | None, objective: str | None, source: str, last_of: LastOf) -> Checkpoint:
    tag = None
    if name is not None:
        tag, source = split_source(name, source)
    return _deepest(_of_one_objective(_last_of_each_run(tag, source, last_of), objective))


def _stands_alone(name: str, source: str) -> bool:
    """A path or a repository has a slash, after any SOURCE/. A bare name is a folder only if no run has that tag."""
    place, _ = split_source(name)
    if "/" in place:
        return True
    return place == name and standalone.holds_model(name) and not saved_steps(root_dir(source) / name)


def _find_standalone(
    name: str, suffix: str, step: int | None, objective: str | None, source: str, weights: bool
) -> Checkpoint:
    if suffix == BEST:
        raise UserError(f"A folder or a repository has no best step on record. Name it as {name}, without {BEST}.")
    if suffix:
        step = int(suffix.removeprefix("@"))
    place, said_source = split_source(name, source="")
    found = standalone.find(place, None if step == LAST_STEP else step, said_source, source)
    if objective not in (None, found.objective):
        raise UserError(f"{name} holds a {found.objective} model, not a {objective} one. Drop --objective.")
    if weights:
        found = standalone.with_weights(found)
    return replace(found, suffix=suffix)


def _last_of_each_run(tag: str | None, source: str, last_of: LastOf) -> list[Checkpoint]:
    """Of the run with this tag, or of all runs. Raises if there is none."""
    root = root_dir(source)
    folders = [folder for folder in sorted(root.glob("*")) if saved_steps(folder) or best.copies(folder)]
    if tag is not None and folders:
        if tag_dir(tag, source) not in folders:
            tags = [folder.name for folder in folders]
            raise UserError(f"{root} has no checkpoint tagged {tag}. {suggest(tag, tags)}")
        folders = [tag_dir(tag, source)]
    found = [checkpoint for checkpoint in map(last_of, folders) if checkpoint]
    if not found and tag and folders and best.latest(folders[0]):
        raise UserError(f"So far, {tag} has saved only its best weights. Name them as {tag}{BEST}.")
    if not found:
        tagged = f" tagged {tag}" if tag else ""
        raise UserError(
            f"{root} has no whole checkpoint{tagged}. "
            f"{SOURCES[source].advice}, or set NANOCHAT_BASE_DIR to the folder that has yours."
        )
    return found


def _of_one_objective(found: list[Checkpoint], objective: str | None) -> list[Checkpoint]:
    listing = ", ".join(f"{checkpoint.tag} ({checkpoint.objective})" for checkpoint in found)
    fitting = [checkpoint for checkpoint in found if objective in (None, checkpoint.objective)]
    if not fitting:
        raise UserError(f"--objective={objective} fits none of: {listing}. Change it, or name another tag.")
    if len({checkpoint.objective for checkpoint in fitting}) > 1:
        raise UserError(f"There are models of several objectives: {listing}. Choose with --model-tag or --objective.")
    return fitting


def _deepest(candidates: list[Checkpoint]) -> Checkpoint:
    depth = max(map(_depth, candidates))
    deepest = [checkpoint for checkpoint in candidates if _depth(checkpoint) == depth]
    if len(deepest) > 1:
        tags = [checkpoint.tag for checkpoint in deepest]
        raise UserError(f"Several models fit: {', '.join(tags)}. Choose one, as with --model-tag={tags[0]}.")
    return deepest[0]


def _depth(checkpoint: Checkpoint) -> int:
    """As in nanochat, it is read from the tag. A tag that has none counts as the shallowest."""
    match = re.match(rf"(?:{checkpoint.objective}-(?:best-)?)?d(\d+)", checkpoint.tag)
    return int(match[1]) if match else -1


def _at_step(folder: Path, step: int) -> Checkpoint:
    wanted = best.at_step(folder, step)
    if wanted is None:
        steps = sorted({*saved_steps(folder), *(copy.step for copy in best.copies(folder))})
        raise UserError(f"{folder.name} has no whole checkpoint at step {step}. Its steps: {steps}.")
    return wanted


def _best(last: Checkpoint) -> Checkpoint:
    """Of the run that saved `last` last."""
    step = best.best_step(last)
    if step is None:
        raise UserError(
            f"{last.name} has no best step on record: it was not validated, or it kept only its last steps. "
            f"Name it without {BEST}, or train it again with a positive --eval-every."
        )
    wanted = best.at_step(last.folder, step)
    if wanted is None:
        raise UserError(f"The best step of {last.name} was {step}, whose files are gone. Name it without {BEST}.")
    if not last.meta.get("finished", True):
        say(f"Note: {last.name} has not finished training. This is its best step so far.")
    return wanted
