"""Checkpoints in nanochat's layout: <tag>/model_<step>.pt, meta_<step>.json and optim_<step>_rank<r>.pt."""

import json
import pickle
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nanochat.checkpoint.meta import FORMAT_VERSION, CheckpointMeta, DataState, RankState, format_version
from nanochat.common.errors import UserError, suggest
from nanochat.common.files import atomic, base_dir, file_digest, write_json
from nanochat.common.runtime import Runtime
from nanochat.data.tokenizer import Tokenizer, tokenizer_path
from nanochat.model.config import SMEAR_CHANNELS, GPTConfig
from nanochat.model.gpt import GPT
from nanochat.objectives import DEFAULT_OBJECTIVE, OBJECTIVES
from nanochat.objectives.language_model import LanguageModel
from nanochat.objectives.protocol import Objective
from nanochat.objectives.recipe import unknown_option


class Source(NamedTuple):
    """A stage of training, as a place to load models from."""

    folder_name: str
    advice: str  # for someone who has no model there


SOURCES = {
    "base": Source("base_checkpoints", "Train one with `python -m scripts.base_train`"),
    "sft": Source(
        "chatsft_checkpoints", "Fine-tune one with `python -m scripts.chat_sft`, use a base model with `-i base`"
    ),
    "rl": Source(
        "chatrl_checkpoints", "Train one with `python -m scripts.chat_rl`, use a fine-tuned model with `-i sft`"
    ),
}


def root_dir(source: str) -> Path:
    if source not in SOURCES:
        raise UserError(f"There is no source {source!r}. {suggest(source, SOURCES)}")
    return base_dir() / SOURCES[source].folder_name


def tag_dir(tag: str, source: str = "base") -> Path:
    if tag in ("", ".", "..") or Path(tag).name != tag:
        raise UserError(f"The tag {tag!r} is not a plain name. A tag names a folder in {root_dir(source)}.")
    return root_dir(source) / tag


@dataclass(frozen=True)
class Checkpoint:
    """One step of one run. Its files need not exist: making this object reads nothing."""

    folder: Path
    step: int
    suffix: str = field(default="", kw_only=True, compare=False)  # "@best" or "@STEP", if it was asked for by that

    # Names and paths

    @property
    def tag(self) -> str:
        return self.folder.name

    @property
    def source(self) -> str:
        return next(name for name, source in SOURCES.items() if source.folder_name == self.folder.parent.name)

    @property
    def name(self) -> str:
        """As `catalog.find` takes it."""
        run = self.tag if self.source == "base" else f"{self.source}/{self.tag}"
        return run + self.suffix

    @property
    def model_path(self) -> Path:
        return self.folder / f"model_{self.step:06d}.pt"

    @property
    def meta_path(self) -> Path:
        return self.folder / f"meta_{self.step:06d}.json"

    def optimizer_path(self, rank: int) -> Path:
        return self.folder / f"optim_{self.step:06d}_rank{rank}.pt"

    def optimizer_paths(self) -> list[Path]:
        """From rank 0 on, as many as there are files. So a gap among the ranks shows as a path that is missing."""
        return [self.optimizer_path(rank) for rank in range(len(self._optimizer_files()))]

    def _optimizer_files(self) -> list[Path]:
        return list(self.folder.glob(f"optim_{self.step:06d}_rank*.pt"))

    # What the metadata says

    @cached_property
    def meta(self) -> CheckpointMeta:
        return json.loads(self.meta_path.read_text(encoding="utf-8"))

    @property
    def objective(self) -> str:
        return self.meta.get("objective", DEFAULT_OBJECTIVE)

    @property
    def is_rolling(self) -> bool:
        """Whether the timer or a signal made it. Later checkpoints replace such a one, and the others are permanent."""
        return self.meta.get("passing", False)

    @property
    def trained_in(self) -> str | None:
        """The name of the compute dtype. nanochat's own files do not say."""
        return self.meta.get("provenance", {}).get("dtype")

    @property
    def config(self) -> GPTConfig:
        unknown = self.meta.get("model_config", {}).keys() - {each.name for each in fields(GPTConfig)}
        if unknown:
            raise unknown_option(min(unknown))
        try:
            return GPTConfig(**self.meta["model_config"])
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.meta_path} has a bad model_config ({error}). Restore the file.") from error

    def make_objective(self) -> Objective:
        """With the recipe that the model was trained by."""
        self._check_format()
        kind = OBJECTIVES[self.objective]
        recipe = kind.recipes["plain"].from_json(self.meta.get("recipe", {}))
        return kind(self.config, recipe)

    def flops(self) -> tuple[int, int]:
        """Those of this run, and those of them that went into next-token prediction."""
        totals = self.meta.get("loop_state", {})
        # nanochat's own files have no count, but all their tokens were trained as AR.
        ar_flops = self.step * self.meta.get("total_batch_size", 0) * self.config.flops_per_token()
        return totals.get("flops", ar_flops), totals.get("next_token_flops", ar_flops)

    # Checks

    @cached_property
    def digest(self) -> str:
        return file_digest(self.model_path)

    def is_whole(self) -> bool:
        """A quick check that the metadata parses and that the model's file was written to its end."""
        try:
            return bool(self.meta) and zipfile.is_zipfile(self.model_path)  # a zip's index is at its very end
        except (FileNotFoundError, ValueError):
            return False

    def damage(self, to_resume: bool) -> str | None:
        """What is wrong with the files that are needed to load it, or to resume it. This reads every byte."""
        paths = [self.model_path]
        if to_resume:
            world_size = self.meta.get("world_size", max(1, len(self.optimizer_paths())))
            paths += [self.optimizer_path(rank) for rank in range(world_size)]
        for path in paths:
            if not _is_intact(path):
                return f"{path.name} is damaged or missing"
        return None

    def check(self, tokenizer: Tokenizer) -> None:
        """Raise unless this code can run the model, with this tokenizer."""
        self._check_format()
        same_digest = self.meta.get("tokenizer_sha256", tokenizer.digest) == tokenizer.digest
        if not same_digest or self.config.vocab_size != tokenizer.vocab_size:
            raise UserError(
                f"{self.tag} was trained with another tokenizer than {tokenizer_path()}, so its scores would be "
                "meaningless. Restore that tokenizer, or train the model again."
            )

    def _check_format(self) -> None:
        if self.meta.get("format_version", 0) > FORMAT_VERSION or self.objective not in OBJECTIVES:
            raise UserError(f"{self.meta_path} was written by a newer nanochat-diffusion. Upgrade to open it.")

    # Reading

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load()

    def weights(self) -> dict[str, Tensor]:
        """As they are stored."""
        damage = self.damage(to_resume=False)
        if damage:
            raise UserError(f"In {self.folder}, {damage}. Restore it, or pick another step.")
        return _load(self.model_path)

    def load(self, runtime: Runtime) -> LanguageModel:
        self.check(self.tokenizer())
        network = GPT(self.config, runtime.device, runtime.dtype)
        weights = _neutral_weights(self.config) | without_compile_prefix(self.weights())
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(f"{self.model_path} does not fit {self.meta_path.name}. Restore both. {error}") from error
        return LanguageModel(network, self.make_objective())

    def rank_states(self) -> list[RankState]:
        """The contents of the optimizer files, in rank order."""
        return [_load(path) for path in self.optimizer_paths()]

    def data_states(self) -> list[DataState]:
        """The state of each rank's loader, or none if some file lacks it."""
        states = [state["data"] for state in self.rank_states() if "data" in state]
        return states if len(states) == self.meta.get("world_size") else []

    # Writing

    def save(self, model: LanguageModel, rank_state: RankState | None, meta: CheckpointMeta, runtime: Runtime) -> None:
        """All ranks call it together. Without a `rank_state` the step can be loaded, but not resumed.

        The model's file marks a step as present, so it is written last.
        """
        recipe = model.objective.recipe.to_json()
        header: CheckpointMeta = {
            "format_version": format_version(recipe),
            "step": self.step,
            "world_size": runtime.world_size,
            "model_config": model.network.config.to_json(),
            "recipe": recipe,
        }
        rank_state = tree_map_only(np.ndarray, torch.from_numpy, rank_state)  # `weights_only` loads no arrays
        with self._on_all_ranks_or_none(runtime):
            if runtime.rank == 0:
                self.delete()
        with self._on_all_ranks_or_none(runtime):
            if rank_state is not None:
                _save(rank_state, self.optimizer_path(runtime.rank))
        with self._on_all_ranks_or_none(runtime):
            if runtime.rank == 0:
                write_json(self.meta_path, header | meta)
                _save(model.network.state_dict(), self.model_path)

    @contextmanager
    def _on_all_ranks_or_none(self, runtime: Runtime) -> Iterator[None]:
        """Wait for all ranks after the block. If a write failed on any, delete the step's files and raise on all."""
        own_failure = None
        try:
            yield
        except (OSError, RuntimeError) as error:  # torch reports a failed write as either
            own_failure = str(error.__context__ or error)
        failures = [failure for failure in runtime.gather(own_failure) if failure]
        if failures:
            with suppress(OSError):
                self.delete()
            raise UserError(
                f"Could not save step {self.step} in {self.folder} ({failures[0]}). Earlier checkpoints are whole. "
                "Make room on that disk, then run this again with --resume."
            )

    def amend(self, **values: Unpack[CheckpointMeta]) -> None:
        """Change these keys in the metadata's file."""
        write_json(self.meta_path, self.meta | values)

    def delete(self) -> None:
        for path in [self.model_path, self.meta_path, *self._optimizer_files()]:
            path.unlink(missing_ok=True)


def saved_steps(folder: Path) -> list[int]:
    matches = [re.fullmatch(r"model_(\d+)\.pt", path.name) for path in folder.glob("model_*.pt")]
    return sorted(int(match[1]) for match in matches if match)


def newest(folder: Path, to_resume: bool = False) -> Checkpoint | None:
    """The folder's last usable checkpoint. It says which later ones it passes over, and why."""
    for step in reversed(saved_steps(folder)):
        checkpoint = Checkpoint(folder, step)
        damage: str | None = None
        if not checkpoint.is_whole():
            damage = "its files are damaged or missing"
        elif to_resume:  # a finished run has no more use for its optimizer
            damage = checkpoint.damage(to_resume=not checkpoint.meta.get("finished"))
        if not damage:
            return checkpoint
        print(f"Passing over step {step} in {folder}: {damage}.", file=sys.stderr)
    return None


def without_compile_prefix(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of nanochat's files were saved from the module that torch.compile wraps around the network."""
    return {name.removeprefix("_orig_mod."): tensor for name, tensor in weights.items()}


def _neutral_weights(config: GPTConfig) -> dict[str, Tensor]:
    """For the features that nanochat's older checkpoints lack. These values switch each of them off."""
    return {
        "resid_lambdas": torch.ones(config.n_layer),
        "x0_lambdas": torch.zeros(config.n_layer),
        "smear_gate.weight": torch.zeros(1, SMEAR_CHANNELS),
        "smear_lambda": torch.zeros(1),
        "backout_lambda": torch.zeros(1),
    }


def _is_intact(path: Path) -> bool:
    """torch's files are zips, with a checksum for each tensor that torch itself does not read."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, EOFError):
        return False


def _save(value: Any, path: Path) -> None:
    with atomic(path) as temporary, temporary.open("wb") as file:
        torch.save(value, file)


def _load(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged, or holds more than tensors. Restore it, or pick another step.") from error
