"""Models that bring their own tokenizer: a folder or a hub repository, in either of two layouts.

One is our export's. The other is the flat one of nanochat's published models, in which model_<step>.pt,
meta_<step>.json and tokenizer.pkl lie side by side.
"""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from nanochat.checkpoint import export, hub
from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.checkpoint.meta import CheckpointMeta
from nanochat.common.errors import UserError, say
from nanochat.data.tokenizer import Tokenizer

TOKENIZER = "tokenizer.pkl"
LFS_POINTER = b"version https://git-lfs."  # starts the note that git leaves in place of a large file


@dataclass(frozen=True)
class FlatFolder(Checkpoint):
    """It is read like any other checkpoint. Optimizer files in it are left alone."""

    stage: str = "base"  # which the folder's place does not tell

    @property
    def source(self) -> str:
        return self.stage

    def _optimizer_files(self) -> list[Path]:
        return []

    def tokenizer(self) -> Tokenizer:
        path = self.folder / TOKENIZER
        tokenizer = Tokenizer.read(path, "Delete it, and copy or download it again")
        same_digest = self.meta.get("tokenizer_sha256", tokenizer.digest) == tokenizer.digest
        if not same_digest or self.config.vocab_size != tokenizer.vocab_size:
            raise UserError(f"{self.tag} was trained with another tokenizer than {path}. Put its own there.")
        return tokenizer


def holds_model(place: str) -> bool:
    folder = Path(os.path.expanduser(place))
    return (folder / export.CONFIG).exists() or any(folder.glob("model_*.pt"))


def find(place: str, step: int | None, said_source: str, default_source: str) -> Checkpoint:
    """`place` is a folder, or else a repository, of which this fetches all that is needed but the weights.

    `said_source` is the SOURCE/ that the user put before it, or "". `default_source` is the command's.
    """
    folder = Path(os.path.expanduser(place))
    repository = None if folder.is_dir() else _look_up(place)
    file_names = repository.sizes.keys() if repository else os.listdir(folder)
    folder = repository.folder if repository else folder

    is_export = export.CONFIG in file_names and export.TOKENIZER in file_names
    if is_export:
        small_files = [export.CONFIG, export.TOKENIZER]
        weights_file = export.WEIGHTS
    else:
        flat = FlatFolder(folder, _choose_step(place, file_names, step), given_name=place)
        small_files = [flat.meta_path.name, TOKENIZER]
        weights_file = flat.model_path.name
    if repository:
        repository.remember()
        for name in small_files:
            repository.fetch(name)
    for name in [*small_files, weights_file]:
        _refuse_lfs_pointer(folder / name)

    found: Checkpoint
    if is_export:
        found = _open_export(folder, place, step, said_source)
    else:
        found = _with_source(flat, said_source, default_source)
    if repository:
        return replace(found, bytes_to_download=repository.missing_bytes(weights_file))
    return found


def with_weights(found: Checkpoint) -> Checkpoint:
    if found.bytes_to_download:
        found.check(found.tokenizer())  # what can be refused without the weights is not worth their download
        hub.look_up(found.given_name).fetch(found.model_path.name)
    return replace(found, bytes_to_download=0)


def _refuse_lfs_pointer(path: Path) -> None:
    if not path.is_file():
        return
    with path.open("rb") as file:
        start = file.read(len(LFS_POINTER))
    if start == LFS_POINTER:
        raise UserError(
            f"{path} is only a Git LFS pointer, and not the file itself. "
            f"Install Git LFS, and run `git lfs install && git lfs pull` in {path.parent}."
        )


def _look_up(place: str) -> hub.Repository:
    """What looks like a mistyped path is not sent to the hub."""
    if os.path.isfile(os.path.expanduser(place)):
        raise UserError(f"{place} is a file. Name the folder that it is in.")
    if not hub.NAME.fullmatch(place):
        raise UserError(f"There is no folder {place}. Check the path. A hub repository is named as OWNER/NAME.")
    parent = Path(place).parent
    if parent.is_dir() and not hub.folder_of(place).exists():
        raise UserError(
            f"{parent.resolve()} has no folder {Path(place).name}. Check the path. "
            f"If you mean a hub repository, run this where there is no folder {parent}."
        )
    return hub.look_up(place)


def _choose_step(place: str, file_names: Collection[str], step: int | None) -> int:
    """Of a flat folder with these files. By default it is the last."""
    matches = [re.fullmatch(r"model_(\d{6,})\.pt", name) for name in file_names]
    steps = sorted(int(match[1]) for match in matches if match)
    if not steps:
        raise UserError(
            f"{place} has neither an export's {export.TOKENIZER} and {export.CONFIG}, nor nanochat's model_<step>.pt. "
            "Name a folder or a repository that has those at its top level, or a tag."
        )
    if step is None:
        step = steps[-1]
    if step not in steps:
        raise UserError(f"{place} has no checkpoint at step {step}. Its steps: {steps}.")
    for name in (Checkpoint(Path(), step).meta_path.name, TOKENIZER):
        if name not in file_names:
            raise UserError(f"{place} has no {name}. Put it in one folder with the weights, and name that.")
    return step


def _open_export(folder: Path, place: str, step: int | None, said_source: str) -> Checkpoint:
    exported = export.open_export(folder, place)
    if step not in (None, exported.step):
        raise UserError(f"{place} holds only step {exported.step}, and step {step} was asked for. Leave the step out.")
    if said_source not in ("", exported.source):
        raise UserError(f"{place} was exported from the {exported.source} stage. Name it without {said_source}/.")
    return exported


def _with_source(flat: FlatFolder, said_source: str, default_source: str) -> FlatFolder:
    """The user's word counts first, then the metadata's, and then the command's."""
    try:
        stored_source = _stored_source(flat.meta)
    except (OSError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{flat.meta_path} is damaged ({error}). Delete it, and copy or download it again.") from error
    if not said_source and not stored_source:
        place = flat.given_name if "/" in flat.given_name else f"./{flat.given_name}"
        kind = "base" if default_source == "base" else "chat"
        say(
            f"Note: {flat.tag} does not say whether it is a base or a chat model, and is taken as a {kind} model. "
            f"To say which it is, name it as base/{place} or sft/{place}."
        )
    return replace(flat, stage=said_source or stored_source or default_source)


def _stored_source(meta: CheckpointMeta) -> str | None:
    """By what only one stage stores, here or in nanochat. nanochat's RL stores nothing but model_config."""
    flags = meta.get("user_config", {})
    if "examples_per_step" in flags:
        return "rl"
    if "init_lr_frac" in flags or "val_loss" in meta:
        return "sft"
    if "depth" in flags or "device_batch_size" in meta:
        return "base"
    return None
