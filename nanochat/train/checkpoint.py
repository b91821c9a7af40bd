"""Checkpoints in nanochat's layout: <tag>/model_<step>.pt, meta_<step>.json and optim_<step>_rank<r>.pt."""

import json
import pickle
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from nanochat.data.tokenizer import Tokenizer, tokenizer_path
from nanochat.errors import UserError, suggest
from nanochat.files import atomic, base_dir, write_json
from nanochat.model.config import SMEAR_CHANNELS, GPTConfig
from nanochat.model.gpt import GPT
from nanochat.objectives import DEFAULT_OBJECTIVE, OBJECTIVES
from nanochat.objectives.base import Objective
from nanochat.runtime import Runtime
from nanochat.train.optimizer import Optimizer

FORMAT_VERSION = 1  # nanochat's own files have none
SOURCES = {  # each one's folder, and how to get a model there
    "base": ("base_checkpoints", "Train one with `python -m scripts.base_train`"),
    "sft": ("chatsft_checkpoints", "Fine-tune one with `python -m scripts.chat_sft`, use a base model with `-i base`"),
    "rl": ("chatrl_checkpoints", "Use a fine-tuned model with `-i sft`"),
}


def root_dir(source: str) -> Path:
    if source not in SOURCES:
        raise UserError(f"There is no source {source!r}. {suggest(source, SOURCES)}")
    return base_dir() / SOURCES[source][0]


def tag_dir(tag: str, source: str = "base") -> Path:
    if tag in ("", ".", "..") or Path(tag).name != tag:
        raise UserError(f"The tag {tag!r} is not a plain name. A tag names a folder in {root_dir(source)}.")
    return root_dir(source) / tag


def _load(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged, or holds more than tensors. Restore it, or pick another step.") from error


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int

    @property
    def tag(self) -> str:
        return self.folder.name

    @property
    def model_path(self) -> Path:
        return self.folder / f"model_{self.step:06d}.pt"

    @property
    def meta_path(self) -> Path:
        return self.folder / f"meta_{self.step:06d}.json"

    def optimizer_path(self, rank: int) -> Path:
        return self.folder / f"optim_{self.step:06d}_rank{rank}.pt"

    def optimizer_paths(self) -> list[Path]:
        return [self.optimizer_path(r) for r, _ in enumerate(self.folder.glob(f"optim_{self.step:06d}_rank*.pt"))]

    @cached_property
    def meta(self) -> dict[str, Any]:
        return json.loads(self.meta_path.read_text(encoding="utf-8"))

    @property
    def objective(self) -> str:
        return self.meta.get("objective", DEFAULT_OBJECTIVE)

    @property
    def config(self) -> GPTConfig:
        try:
            return GPTConfig(**self.meta["model_config"])
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.meta_path} has a bad model_config ({error}). Restore the file.") from error

    def is_whole(self) -> bool:
        try:
            return bool(self.meta) and zipfile.is_zipfile(self.model_path)  # a zip's index is at its very end
        except (FileNotFoundError, ValueError):
            return False

    def save(self, model: GPT, optimizer: Optimizer, meta: dict[str, Any], runtime: Runtime) -> None:
        """The model's file marks a step as present, so it goes first and comes last."""
        if runtime.rank == 0:
            for path in (self.model_path, *self.optimizer_paths()):
                path.unlink(missing_ok=True)
        runtime.barrier()
        with atomic(self.optimizer_path(runtime.rank)) as path, path.open("wb") as file:
            torch.save(optimizer.state_dict(), file)
        runtime.barrier()
        if runtime.rank == 0:
            header = {"format_version": FORMAT_VERSION, "step": self.step, "model_config": model.config.to_json()}
            write_json(self.meta_path, header | meta)
            with atomic(self.model_path) as path, path.open("wb") as file:
                torch.save(model.state_dict(), file)
        runtime.barrier()

    def amend(self, **values: Any) -> None:
        write_json(self.meta_path, self.meta | values)

    def check(self, tokenizer: Tokenizer) -> None:
        if self.meta.get("format_version", 0) > FORMAT_VERSION or self.objective not in OBJECTIVES:
            raise UserError(f"{self.meta_path} was written by a newer nanochat-diffusion. Upgrade to open it.")
        same = self.meta.get("tokenizer_sha256", tokenizer.digest) == tokenizer.digest
        if not same or self.config.vocab_size != tokenizer.vocab_size:
            raise UserError(
                f"{self.tag} was trained with another tokenizer than {tokenizer_path()}, so its scores would be "
                "meaningless. Restore that tokenizer, or train the model again."
            )

    def load(self, tokenizer: Tokenizer, runtime: Runtime) -> Objective:
        self.check(tokenizer)
        model = GPT(self.config, runtime.device, runtime.dtype)
        # Older checkpoints lack these. The values switch each feature off.
        weights = {
            "resid_lambdas": torch.ones(self.config.n_layer),
            "x0_lambdas": torch.zeros(self.config.n_layer),
            "smear_gate.weight": torch.zeros(1, SMEAR_CHANNELS),
            "smear_lambda": torch.zeros(1),
            "backout_lambda": torch.zeros(1),
        }
        weights |= {name.removeprefix("_orig_mod."): tensor for name, tensor in _load(self.model_path).items()}
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(f"{self.model_path} does not fit {self.meta_path.name}. Restore both. {error}") from error
        return OBJECTIVES[self.objective](model)

    def load_optimizer(self, optimizer: Optimizer) -> float:
        """Returns the last Muon decay, which fine-tuning keeps."""
        try:
            shares = [_load(path) for path in self.optimizer_paths()]
            optimizer.load_state_dicts(shares)
            return shares[0]["param_groups"][-1]["weight_decay"]
        except (ValueError, IndexError, KeyError, FileNotFoundError) as error:
            raise UserError(
                f"The optimizer files of step {self.step} in {self.folder} are missing or incomplete. "
                "Put the files of all ranks there, or resume from another step."
            ) from error


def saved_steps(folder: Path) -> list[int]:
    matches = (re.fullmatch(r"model_(\d+)\.pt", path.name) for path in folder.glob("model_*.pt"))
    return sorted(int(match[1]) for match in matches if match)


def newest(folder: Path) -> Checkpoint | None:
    for step in reversed(saved_steps(folder)):
        checkpoint = Checkpoint(folder, step)
        if checkpoint.is_whole():
            return checkpoint
        print(f"Passing over step {step} in {folder}: its files are damaged or missing.", file=sys.stderr)
    return None


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / "run.lock").acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"Another run is writing to {folder}. Wait for it, or choose another --model-tag.") from error
    with held:
        yield


def refuse_to_overwrite(folder: Path, other_ways: str, after: int = 0) -> None:
    if later := [step for step in saved_steps(folder) if step > after and Checkpoint(folder, step).is_whole()]:
        raise UserError(f"{folder} already holds a run, up to step {later[-1]}. {other_ways}, or pass --overwrite.")


def delete_after(folder: Path, step: int) -> None:
    for later in (Checkpoint(folder, each) for each in saved_steps(folder) if each > step):
        for path in (later.model_path, later.meta_path, *later.optimizer_paths()):
            path.unlink(missing_ok=True)


def find(
    tag: str | None = None, step: int | None = None, objective: str | None = None, source: str = "base"
) -> Checkpoint:
    """By default the deepest model's last step. It never chooses between objectives by itself."""
    root = root_dir(source)
    folders = [folder for folder in sorted(root.glob("*")) if saved_steps(folder)]
    if tag is not None and folders and tag_dir(tag, source) not in folders:
        raise UserError(f"{root} has no checkpoint tagged {tag}. {suggest(tag, (f.name for f in folders))}")
    found = [checkpoint for folder in folders if tag in (None, folder.name) and (checkpoint := newest(folder))]
    if not found:
        raise UserError(
            f"{root} has no whole checkpoint{f' tagged {tag}' if tag else ''}. "
            f"{SOURCES[source][1]}, or set NANOCHAT_BASE_DIR to the folder that has yours."
        )
    listing = ", ".join(f"{checkpoint.tag} ({checkpoint.objective})" for checkpoint in found)
    found = [checkpoint for checkpoint in found if objective in (None, checkpoint.objective)]
    if not found:
        raise UserError(f"--objective={objective} fits none of: {listing}. Change it, or name another tag.")
    if len({checkpoint.objective for checkpoint in found}) > 1:
        raise UserError(f"There are models of several objectives: {listing}. Choose with --model-tag or --objective.")

    def preference(checkpoint: Checkpoint) -> tuple[int, float]:
        depth = re.match(r"d(\d+)", checkpoint.tag.removeprefix(f"{checkpoint.objective}-"))
        return int(depth[1]) if depth else -1, checkpoint.folder.stat().st_mtime

    best = max(found, key=preference)
    if step is None or step == -1:
        return best
    if not Checkpoint(best.folder, step).is_whole():
        raise UserError(f"{best.tag} has no whole checkpoint at step {step}. Its steps: {saved_steps(best.folder)}.")
    return Checkpoint(best.folder, step)
