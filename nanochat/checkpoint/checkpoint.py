"""Checkpoints in nanochat's layout: <tag>/model_<step>.pt, meta_<step>.json and optim_<step>_rank<r>.pt."""

import json
import pickle
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nanochat.checkpoint import revisions
from nanochat.checkpoint.meta import FORMAT_VERSION, CheckpointMeta, DataState, RankState, format_version
from nanochat.common.errors import UserError, say, suggest
from nanochat.common.files import atomic, base_dir, file_digest, write_json
from nanochat.common.runtime import Runtime
from nanochat.data.tokenizer import Tokenizer, tokenizer_path
from nanochat.model.config import TODAY, Architecture, GPTConfig
from nanochat.model.gpt import GPT
from nanochat.objectives import DEFAULT_OBJECTIVE, OBJECTIVES
from nanochat.objectives.language_model import LanguageModel
from nanochat.objectives.protocol import Objective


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
    given_name: str = field(default="", kw_only=True)  # the path or the repository, if it is no run's checkpoint
    bytes_to_download: int = field(default=0, kw_only=True, compare=False)  # of weights that are still on the hub

    # Names and paths

    @property
    def tag(self) -> str:
        return Path(self.given_name).resolve().name if self.stands_alone else self.folder.name

    @property
    def source(self) -> str:
        return next(name for name, source in SOURCES.items() if source.folder_name == self.folder.parent.name)

    @property
    def name(self) -> str:
        """As `catalog.find` takes it."""
        if self.stands_alone:
            return self.tag
        run = self.tag if self.source == "base" else f"{self.source}/{self.tag}"
        return run + self.suffix

    @property
    def stands_alone(self) -> bool:
        """Whether it is a folder or a repository with its own tokenizer, and not of a run in the base directory."""
        return bool(self.given_name)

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
        if self.is_of_earlier_nanochat:  # whose optimizer had other groups, or another form
            return []
        return [self.optimizer_path(rank) for rank in range(len(self._optimizer_files()))]

    def _optimizer_files(self) -> list[Path]:
        return list(self.folder.glob(f"optim_{self.step:06d}_rank*.pt"))

    # What the metadata says

    @cached_property
    def meta(self) -> CheckpointMeta:
        meta = json.loads(self.meta_path.read_bytes())
        if not isinstance(meta, dict):
            raise ValueError("it is no JSON object")
        return revisions.with_batch_size(meta)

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
        stated = revisions.stated_config(self.meta, self.meta_path)
        return replace(stated, architecture=self._architecture) if revisions.is_nanochats(self.meta) else stated

    @cached_property
    def _architecture(self) -> Architecture:
        """Of nanochat's own weights, whose metadata does not give it."""
        if self.bytes_to_download:
            return revisions.estimate(self.meta)
        # Mapping a file reads only its index, whereas `weights` checks every byte of it.
        tensors = _load(self.model_path) if self.model_path.suffix == ".pt" else self.weights()
        return revisions.identify(self.meta, tensors, self.meta_path)

    @property
    def is_of_earlier_nanochat(self) -> bool:
        return revisions.is_nanochats(self.meta) and self.config.architecture != TODAY

    def make_objective(self) -> Objective:
        """With the recipe that the model was trained by."""
        self._check_format()
        kind = OBJECTIVES[self.objective]
        recipe = kind.recipes["plain"].from_json(self.meta.get("recipe", {}))
        return kind(self.config, recipe)

    @property
    def has_training_on_record(self) -> bool:
        """Whether its tokens and FLOPs are known, with those that it inherited. A published model may not say."""
        inherited = self.meta.get("inherited") or {}
        return "total_batch_size" in self.meta and not inherited.get("unknown")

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
            world_size = self.meta.get("world_size", max(1, len(self._optimizer_files())))
            paths += [self.optimizer_path(rank) for rank in range(world_size)]
        for path in paths:
            if not _is_intact(path):
                return f"{path.name} is damaged or missing"
        return None

    def check(self, tokenizer: Tokenizer) -> None:
        """Raise unless this code can run the model, with this tokenizer."""
        self._check_format()
        digest = self.meta.get("tokenizer_sha256") or self.tokenizer().digest
        if digest != tokenizer.digest or self.config.vocab_size != tokenizer.vocab_size:
            raise UserError(
                f"{self.tag} was trained with another tokenizer than {tokenizer_path()}, so its scores would be "
                "meaningless. Restore that tokenizer, or train the model again."
            )

    def _check_format(self) -> None:
        if self.meta.get("format_version", 0) > FORMAT_VERSION or self.objective not in OBJECTIVES:
            raise UserError(f"{self.meta_path} was written by a newer nanochat-diffusion. Upgrade to open it.")

    # Reading

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.meta.get("tokenizer_sha256"))

    def weights(self) -> dict[str, Tensor]:
        """As they are stored."""
        damage = self.damage(to_resume=False)
        if damage:
            raise UserError(f"In {self.folder}, {damage}. Restore it, or pick another step.")
        return _load(self.model_path)

    def network_weights(self) -> dict[str, Tensor]:
        """With the names and shapes of `GPT(self.config)`. They are mapped from the file, and not copied to memory."""
        self.check(self.tokenizer())
        stored = self.weights()
        weights = revisions.fitted(self.meta, stored, self.config)
        misfit = revisions.misfit(weights, self.config)
        if misfit:
            raise UserError(f"{self.model_path} does not fit {self.meta_path.name}: {misfit}. Restore both.")
        for doubt in revisions.doubts(self.meta, self.config):
            say(f"Note: {self.name} {doubt} in the model_config of {self.meta_path}.")
        return weights

    def load(self, runtime: Runtime) -> LanguageModel:
        weights = self.network_weights()
        network = GPT(self.config, runtime.device, runtime.dtype)
        network.load_state_dict(weights)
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
            "format_version": format_version(recipe, model.network.config.architecture),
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
    except (RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged, or holds more than tensors. Restore it, or pick another step.") from error
