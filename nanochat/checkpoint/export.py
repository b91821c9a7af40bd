"""A model as a folder that stands alone: safetensors weights, a config and a tokenizer, none of which runs code."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from filelock import FileLock
from torch import Tensor

from nanochat.checkpoint import standard_tokenizer
from nanochat.checkpoint.checkpoint import SOURCES, Checkpoint
from nanochat.checkpoint.meta import CheckpointMeta, format_version
from nanochat.common.errors import UserError
from nanochat.common.files import write_json, write_text
from nanochat.data.tokenizer import Tokenizer
from nanochat.objectives.protocol import Objective

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
TOKENIZER = "nanochat_tokenizer.json"
CARD = "README.md"
# An export is written in a hidden folder beside its place, which holds these two names.
SCRATCH_PREFIX = ".export-"
UNFINISHED = "model"
LOCK = "lock"
# What an export keeps of a checkpoint's metadata. The rest, such as its run's paths and command line, is private.
PUBLIC_KEYS: Final = (
    "recipe",
    "short_share",
    "inherited",
    "sft_settings",
    "loop_state",
    "epochs",
    "total_batch_size",
    "device_batch_size",
)
PUBLIC_SETTINGS = (
    "aspect_ratio",
    "max_seq_len",
    "embedding_lr",
    "unembedding_lr",
    "matrix_lr",
    "sample_prompts",
    "description",
    "infill_example",
)


@dataclass(frozen=True)
class Export(Checkpoint):
    """Such a folder, read like any other checkpoint. It has no optimizer files."""

    @property
    def source(self) -> str:
        return self.meta["source"]

    @property
    def model_path(self) -> Path:
        return self.folder / WEIGHTS

    @property
    def meta_path(self) -> Path:
        return self.folder / CONFIG

    def tokenizer(self) -> Tokenizer:
        path = self.folder / TOKENIZER
        try:
            return Tokenizer.from_json(json.loads(path.read_bytes()))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is missing or damaged ({error}). Copy the folder again.") from error

    def weights(self) -> dict[str, Tensor]:
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            return load_file(self.model_path)
        except (OSError, SafetensorError) as error:
            raise UserError(f"{self.model_path} is missing or damaged ({error}). Copy the folder again.") from error


def open_export(folder: Path, name: str) -> Export:
    """`name` is the path or the repository, as the user typed it."""
    advice = f"{name} was not written by `nanochat export`. Name such a folder, or a tag."
    try:
        meta = json.loads((folder / CONFIG).read_bytes())
        if meta["source"] not in SOURCES:
            raise UserError(advice)
        return Export(folder, meta["step"], given_name=name)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(advice) from error


def write(saved: Checkpoint, out: Path, card: str) -> None:
    """All of the folder, or none. `card` is the text of its README."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    _remove_abandoned(out.parent)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is there already, and is never overwritten. Choose another --out.")
    tokenizer = saved.tokenizer()
    weights = {name: tensor.contiguous() for name, tensor in saved.network_weights().items()}

    try:
        with _scratch_folder(out.parent) as folder:
            write_json(folder / CONFIG, _public_meta(saved, saved.make_objective(), tokenizer))
            write_json(folder / TOKENIZER, tokenizer.to_json())
            standard_tokenizer.write(tokenizer, folder, saved.source != "base", saved.config.sequence_len)
            write_text(folder / CARD, card)
            save_file(weights, folder / WEIGHTS)
            (folder / WEIGHTS).chmod((folder / CONFIG).stat().st_mode)  # safetensors makes it private
            folder.rename(out)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(
            f"Could not write {out} ({cause}). Choose an --out that you can write to, on a disk with room for it."
        ) from error


@contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a path in a hidden folder. Its lock shows that it is in use, and ends with this process."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=SCRATCH_PREFIX) as scratch, FileLock(Path(scratch, LOCK)):
        yield Path(scratch, UNFINISHED)


def _remove_abandoned(parent: Path) -> None:
    """Delete the scratch folders of exports that were killed."""
    for scratch in parent.glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError):  # such as the lock's Timeout, or another user's folder
            if scratch.is_symlink() or not set(os.listdir(scratch)) <= {LOCK, UNFINISHED}:
                continue
            with FileLock(scratch / LOCK, blocking=False):
                shutil.rmtree(scratch)


def _public_meta(saved: Checkpoint, objective: Objective, tokenizer: Tokenizer) -> CheckpointMeta:
    """The contents of config.json."""
    meta: CheckpointMeta = {
        "format_version": format_version(saved.meta.get("recipe", {}), saved.config.architecture),
        "source": saved.source,
        "step": saved.step,
        "model_config": saved.config.to_json(),
        "objective": saved.objective,
        "tokenizer_sha256": tokenizer.digest,
        "mask_id": getattr(objective, "mask_id", None),
    }
    for key in PUBLIC_KEYS:
        if key in saved.meta:
            meta[key] = saved.meta[key]
    settings = saved.meta.get("user_config", {})
    meta["user_config"] = {key: settings[key] for key in PUBLIC_SETTINGS if settings.get(key) is not None}
    return meta
