"""Every setting of a run. Each field is a flag of base_train, chat_sft or chat_rl, with nanochat's name and default."""

import argparse
import math
from collections.abc import Mapping
from dataclasses import Field, asdict, dataclass, field, fields, replace
from typing import Any, Self

from nanochat.checkpoint.meta import CheckpointMeta, UserConfig
from nanochat.common.errors import UserError
from nanochat.common.flags import fraction, natural, positive, positive_or_all
from nanochat.common.runtime import DEVICE_TYPES
from nanochat.model.config import TODAY, Architecture
from nanochat.objectives import DEFAULT_OBJECTIVE, OBJECTIVES, default_tag
from nanochat.objectives.recipe import Recipe, RecipeJson
from nanochat.train.short_rows import DEFAULT_SHARE, FEWEST_PIECES, LENGTHS, ShortRows

DEFAULT_SEED = 42  # under which pretraining reads the text in nanochat's order
HORIZONS = ("num_iterations", "num_epochs", "target_flops", "target_param_data_ratio")  # the first not -1 counts


def non_negative(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of 0 or more, got {text!r}")
    return float(text)


def non_negative_or_off(text: str) -> float:
    return -1.0 if float(text) == -1 else non_negative(text)


def positive_or_off(text: str) -> float:
    if float(text) != -1 and not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, or -1, got {text!r}")
    return float(text)


def count_or_all(text: str) -> int:
    """It may be written as 2e8."""
    if not positive_or_off(text).is_integer():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(float(text))


def below_one(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number of 0 or more and below 1, got {text!r}")
    return float(text)


def flag(default: Any, help: str, alias: str | None = None, fixed: bool = False, **options: Any) -> Any:
    """A field that is a flag. `options` go to argparse."""
    return field(default=default, metadata={"argparse": {"help": help, **options}, "alias": alias, "fixed": fixed})


def fixed_flag(default: Any, help: str, **options: Any) -> Any:
    """A flag that decides which weights come out, so that --resume refuses to change it."""
    return flag(default, help, fixed=True, **options)


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def describe_change(setting: str, was: object, now: object) -> str:
    return f"{flag_name(setting)} was {was} and is now {now}"


def objective_options() -> dict[str, Field[Any]]:
    """The fields of all objectives' recipes. Objectives that use one name share its flag."""
    return {option.name: option for kind in OBJECTIVES.values() for option in fields(kind.recipes["plain"])}


def objectives_with(option: str) -> list[str]:
    return [name for name, kind in OBJECTIVES.items() if hasattr(kind.recipes["plain"], option)]


@dataclass(frozen=True)
class CommonSettings:
    """Of all three stages."""

    seed: int = fixed_flag(DEFAULT_SEED, "of the initial weights, the noise and the order of the data", type=natural)
    overwrite: bool = flag(
        False, "delete the tag's checkpoints, or those after the step resumed from", action="store_true"
    )
    resume: bool = flag(False, "continue from the tag's newest checkpoint, if it has one", action="store_true")
    save_every: int = flag(-1, "steps between permanent checkpoints", type=int)
    save_minutes: float = flag(
        30.0, "between rolling checkpoints, of which two are kept; -1 is never", type=non_negative_or_off
    )
    run: str = flag("dummy", "the run's name in wandb; dummy is no wandb", alias="--run-name")
    device_type: str = flag("", "by default the first present of cuda, mps and cpu", choices=DEVICE_TYPES)
    no_compile: bool = flag(False, "do not use torch.compile", action="store_true")
    always_compile: bool = flag(False, "compile on a CPU even if the run is too short to repay it", action="store_true")
    # For the chat page
    description: str | None = flag(None, "what the model knows, for the chat page's welcome")
    infill_example: list[str] | None = flag(
        None, "the text around a gap, for the page's infill tab", nargs=2, metavar=("BEFORE", "AFTER")
    )

    @classmethod
    def flag_fields(cls) -> list[Field[Any]]:
        return [setting for setting in fields(cls) if "argparse" in setting.metadata]

    def to_json(self) -> UserConfig:
        """A checkpoint's `user_config`: a key for each flag."""
        return {setting.name: getattr(self, setting.name) for setting in self.flag_fields()}

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        for setting in cls.flag_fields():
            names = [flag_name(setting.name)]
            if setting.metadata["alias"]:
                names.append(setting.metadata["alias"])
            parser.add_argument(*names, default=setting.default, **setting.metadata["argparse"])

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> Self:
        return cls(**{setting.name: getattr(args, setting.name) for setting in cls.flag_fields()})

    def differences(self, saved: Mapping[str, Any]) -> list[str]:
        """The fixed flags that are spelled otherwise than in a `user_config`."""
        changes = []
        for setting in self.flag_fields():
            was = saved.get(setting.name, setting.default)
            now = getattr(self, setting.name)
            if setting.metadata["fixed"] and was != now:
                changes.append(describe_change(setting.name, was, now))
        return changes

    def changes_since(self, begun: CheckpointMeta) -> list[str]:
        """What keeps these settings from resuming the run that saved this metadata."""
        return self.differences(begun.get("user_config", {}))


@dataclass(frozen=True)
class Settings(CommonSettings):
    """Of pretraining."""

    objective: str = fixed_flag(DEFAULT_OBJECTIVE, "what the network learns", choices=OBJECTIVES.keys())
    init_from: str | None = fixed_flag(None, "start from the weights and shape of this AR model", metavar="MODEL")
    recipe: str = fixed_flag("plain", "best: the winner of our search", choices=("plain", "best"))
    short_share: float | None = fixed_flag(
        None, f"for diffusion: fraction of the steps with short rows; by default {DEFAULT_SHARE}", type=fraction
    )
    # The objectives' own options that were given, by name. Their flags are made from the fields of their recipes.
    options: RecipeJson = field(default_factory=dict)
    # The network
    architecture: Architecture = TODAY  # no flag: it is that of the model which --init-from names
    depth: int = fixed_flag(20, "layers; also sets width, tokens, batch size and learning rates", type=positive)
    aspect_ratio: int = fixed_flag(64, "width per layer", type=positive)
    head_dim: int = fixed_flag(128, "width of an attention head", type=positive)
    max_seq_len: int = fixed_flag(2048, "context, in tokens", type=positive)
    window_pattern: str = fixed_flag("SSSL", "short and long attention windows, repeated over the layers")
    # Limited data
    unique_tokens: int = fixed_flag(-1, "repeat the text's first so many tokens; -1 is all of it", type=count_or_all)
    dropout: float = fixed_flag(0.0, "of the embeddings and of each layer's outputs, in training", type=below_one)
    # The horizon: the first of these that is not -1
    num_iterations: int = fixed_flag(-1, "optimizer steps", type=positive_or_all)
    num_epochs: float = fixed_flag(-1.0, "passes over --unique-tokens, or over all the text", type=positive_or_off)
    target_flops: float = fixed_flag(-1.0, "training FLOPs", type=non_negative_or_off)
    target_param_data_ratio: float = fixed_flag(12, "tokens per parameter", type=non_negative_or_off)
    # The optimizer
    device_batch_size: int = flag(32, "rows per device and pass; -1 is as many as should fit", type=positive_or_all)
    total_batch_size: int = fixed_flag(-1, "tokens per step; -1 is automatic", type=positive_or_all)
    embedding_lr: float = fixed_flag(0.3, "AdamW, for the embeddings", type=non_negative)
    unembedding_lr: float = fixed_flag(0.008, "AdamW, for the output layer", type=non_negative)
    matrix_lr: float = fixed_flag(0.02, "Muon, for the layers", type=non_negative)
    scalar_lr: float = fixed_flag(0.5, "AdamW, for the per-layer scalars", type=non_negative)
    weight_decay: float = fixed_flag(0.28, "Muon's, at depth 12", type=non_negative)
    warmup_steps: int = fixed_flag(40, "steps of rising learning rate", type=natural)
    warmdown_ratio: float = fixed_flag(0.65, "fraction of the steps with a falling learning rate", type=fraction)
    final_lr_frac: float = fixed_flag(0.05, "fraction of the learning rate left at the end", type=fraction)
    # Evaluating and saving. An interval of -1 is never; the last step is always saved.
    eval_every: int = flag(250, "steps between validations", type=int)
    eval_tokens: int = flag(80 * 2**19, "tokens per validation", type=positive)
    core_metric_every: int = flag(2000, "steps between CORE scores", type=int)
    core_metric_max_per_task: int = flag(500, "items a task for those; -1 is all", type=positive_or_all)
    eval_bundle: str | None = flag(None, "the tasks, as a zip or a folder; by default CORE's are downloaded")
    sample_every: int = flag(2000, "steps between samples", type=int)
    sample_prompts: list[str] | None = flag(None, "prompts for those; by default nanochat's seven", nargs="+")
    model_tag: str | None = flag(None, "the checkpoints' folder; by default d<depth> or <objective>-d<depth>")
    resume_from_step: int = flag(-1, "continue from this checkpoint of the tag", type=positive_or_all)
    # Precision
    fp8: bool = flag(False, "run the large matrix products in fp8 (H100 and later)", action="store_true")
    fp8_recipe: str = flag("tensorwise", "how fp8 tensors are scaled", choices=("tensorwise", "rowwise"))

    @property
    def tag(self) -> str:
        return self.model_tag or default_tag(self.objective, self.recipe, self.depth)

    def ar_first(self) -> float:
        """The fraction of --ar-share that is whole steps at the start.

        After --init-from the parent's training stands for those, unless the objective has AR rows nowhere else.
        """
        first = OBJECTIVES[self.objective].ar_first
        return 0.0 if self.init_from and first < 1 else first

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        super().add_flags(parser)
        for name, option in objective_options().items():
            arguments = dict(option.metadata)
            arguments["help"] = f"for {' and '.join(objectives_with(name))}: {arguments['help']}"
            if isinstance(option.default, bool):
                arguments["action"] = argparse.BooleanOptionalAction
            parser.add_argument(flag_name(name), **arguments)  # its default, None, is the recipe's value

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> Self:
        given = {name: getattr(args, name) for name in objective_options() if getattr(args, name) is not None}
        return replace(super().from_flags(args), options=given)

    def to_json(self) -> UserConfig:
        not_given = dict.fromkeys(objective_options())
        return super().to_json() | not_given | self.options

    def differences(self, saved: Mapping[str, Any]) -> list[str]:
        changes = super().differences(saved)
        for name in objective_options():
            if saved.get(name) != self.options.get(name):
                changes.append(describe_change(name, saved.get(name), self.options.get(name)))
        return changes

    def changes_since(self, begun: CheckpointMeta) -> list[str]:
        """The recipe and the short rows count by what they resolve to, so to spell out a default changes nothing."""
        flags = begun.get("user_config", {})
        if not self._has_defaults_of(begun):
            return self.differences(flags)
        was = asdict(self._stored_recipe(begun)) | {"short_share": begun.get("short_share", 0.0)}
        now = asdict(self.full_recipe(begun)) | {"short_share": float(self.short_rows(begun).share)}
        spelled_alike = {name: value for name, value in self.to_json().items() if name in now}
        changes = self.differences(flags | spelled_alike)
        return changes + [describe_change(name, was[name], now[name]) for name in now if was[name] != now[name]]

    # Resolving the defaults. `begun` is the metadata of a run that is resumed, which keeps those that it began with.

    def _has_defaults_of(self, begun: CheckpointMeta) -> bool:
        """Whether the flags that choose the defaults are that run's."""
        flags = Settings().to_json() | begun.get("user_config", {})
        return all(flags[name] == getattr(self, name) for name in ("objective", "recipe", "init_from"))

    def _keeps_default(self, name: str, begun: CheckpointMeta) -> bool:
        return self._has_defaults_of(begun) and begun.get("user_config", {}).get(name) is None

    def _stored_recipe(self, begun: CheckpointMeta) -> Recipe:
        return OBJECTIVES[self.objective].recipes["plain"].from_json(begun.get("recipe", {}))

    def short_rows(self, begun: CheckpointMeta | None = None) -> ShortRows:
        causal = OBJECTIVES[self.objective].causal
        if self.short_share and causal:
            raise UserError(f"--objective={self.objective} reads causally, and needs no --short-share. Drop that flag.")
        if self.short_share is not None:
            share = self.short_share
        elif begun and self._keeps_default("short_share", begun):
            share = begun.get("short_share", 0.0)
        else:
            share = 0.0 if causal else DEFAULT_SHARE
        short_rows = ShortRows.for_context(share, self.max_seq_len)
        if self.short_share and not short_rows.cuts and not begun:
            raise UserError(
                f"Rows of {self.max_seq_len} tokens are too short to cut. "
                f"Drop --short-share, or raise --max-seq-len to {FEWEST_PIECES * min(LENGTHS)}."
            )
        return short_rows

    def full_recipe(self, begun: CheckpointMeta | None = None) -> Recipe:
        """The named recipe, with the options that were given."""
        for name in self.options:
            if self.objective not in objectives_with(name):
                takers = " or ".join(objectives_with(name))
                raise UserError(f"{flag_name(name)} is for --objective {takers}. Choose that, or drop the flag.")
        kind = OBJECTIVES[self.objective]
        recipe = kind.named_recipe(self.recipe)
        changes = dict(self.options)
        if begun and self._has_defaults_of(begun):
            for name, value in asdict(self._stored_recipe(begun)).items():
                if self._keeps_default(name, begun):
                    changes.setdefault(name, value)
        if self.init_from and hasattr(recipe, "shift"):  # the parent predicts each token at the position before it
            changes.setdefault("shift", True)
        if self.init_from and recipe.ar_fraction:
            # The parent's training stands for the AR steps that would have come first.
            first = recipe.ar_fraction * kind.ar_first
            changes.setdefault("ar_share", round((recipe.ar_fraction - first) / (1 - first), 6))
        recipe = replace(recipe, **changes)
        recipe.check(self.max_seq_len)
        return recipe
