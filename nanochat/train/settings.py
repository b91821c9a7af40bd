"""Every setting of a pretraining run. Each field is a flag of base_train, with nanochat's name and default."""

import argparse
import math
from dataclasses import dataclass, field, fields
from typing import Any

from nanochat.flags import natural, positive, positive_or_all
from nanochat.objectives import DEFAULT_OBJECTIVE, OBJECTIVES, default_tag
from nanochat.runtime import DEVICE_TYPES


def rate(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of 0 or more, got {text!r}")
    return float(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, got {text!r}")
    return float(text)


def amount(text: str) -> float:
    return -1.0 if float(text) == -1 else rate(text)


def flag(default: Any, help: str, **options: Any) -> Any:
    return field(default=default, metadata={"help": help, **options})


def recipe_flag(default: Any, help: str, **options: Any) -> Any:
    """A flag that decides which weights come out, and not just how the run is watched or hosted."""
    return flag(default, help, recipe=True, **options)


@dataclass(frozen=True)
class Settings:
    objective: str = recipe_flag(DEFAULT_OBJECTIVE, "what the network learns", choices=tuple(OBJECTIVES))
    seed: int = recipe_flag(42, "of the initial weights and the noise", type=natural)
    # The network
    depth: int = recipe_flag(20, "layers; also sets width, tokens, batch size and learning rates", type=positive)
    aspect_ratio: int = recipe_flag(64, "width per layer", type=positive)
    head_dim: int = recipe_flag(128, "width of an attention head", type=positive)
    max_seq_len: int = recipe_flag(2048, "context, in tokens", type=positive)
    window_pattern: str = recipe_flag("SSSL", "short and long attention windows, repeated over the layers")
    # The horizon: the first of these that is not -1
    num_iterations: int = recipe_flag(-1, "optimizer steps", type=positive_or_all)
    target_flops: float = recipe_flag(-1.0, "training FLOPs", type=amount)
    target_param_data_ratio: float = recipe_flag(12, "tokens per parameter", type=amount)
    # The optimizer
    device_batch_size: int = flag(32, "rows per device and pass; lower it if memory runs out", type=positive)
    total_batch_size: int = recipe_flag(-1, "tokens per step; -1 is automatic", type=positive_or_all)
    embedding_lr: float = recipe_flag(0.3, "AdamW, for the embeddings", type=rate)
    unembedding_lr: float = recipe_flag(0.008, "AdamW, for the output layer", type=rate)
    matrix_lr: float = recipe_flag(0.02, "Muon, for the layers", type=rate)
    scalar_lr: float = recipe_flag(0.5, "AdamW, for the per-layer scalars", type=rate)
    weight_decay: float = recipe_flag(0.28, "Muon's, at depth 12", type=rate)
    warmup_steps: int = recipe_flag(40, "steps of rising learning rate", type=natural)
    warmdown_ratio: float = recipe_flag(0.65, "share of the steps with a falling learning rate", type=share)
    final_lr_frac: float = recipe_flag(0.05, "share of the learning rate left at the end", type=share)
    # Evaluating and saving. An interval of -1 is never; the last step is always saved.
    eval_every: int = flag(250, "steps between validations", type=int)
    eval_tokens: int = flag(80 * 2**19, "tokens per validation", type=positive)
    core_metric_every: int = flag(2000, "steps between CORE scores", type=int)
    core_metric_max_per_task: int = flag(500, "items a task for those; -1 is all", type=positive_or_all)
    eval_bundle: str | None = flag(None, "the tasks, as a zip or a folder; by default CORE's are downloaded")
    sample_every: int = flag(2000, "steps between samples", type=int)
    sample_prompts: list[str] | None = flag(None, "prompts for those; by default nanochat's seven", nargs="+")
    save_every: int = flag(-1, "steps between checkpoints", type=int)
    model_tag: str | None = flag(None, "the checkpoints' folder; by default d<depth> or <objective>-d<depth>")
    resume_from_step: int = flag(-1, "continue from this checkpoint of the tag", type=positive_or_all)
    overwrite: bool = flag(False, "delete the tag's checkpoints and start afresh", action="store_true")
    run: str = flag("dummy", "the run's name in wandb; dummy is no wandb", alias="--run-name")
    # The machine
    device_type: str = flag("", "by default the first present of cuda, mps and cpu", choices=DEVICE_TYPES)
    no_compile: bool = flag(False, "do not use torch.compile", action="store_true")
    fp8: bool = flag(False, "run the large matrix products in fp8 (H100 and later)", action="store_true")
    fp8_recipe: str = flag("tensorwise", "how fp8 tensors are scaled", choices=("tensorwise", "rowwise"))

    @property
    def tag(self) -> str:
        return self.model_tag or default_tag(self.objective, self.depth)

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        for setting in fields(cls):
            options = {key: value for key, value in setting.metadata.items() if key != "recipe"}
            aliases = [options.pop("alias")] if "alias" in options else []
            parser.add_argument("--" + setting.name.replace("_", "-"), *aliases, default=setting.default, **options)

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> "Settings":
        return cls(**{setting.name: getattr(args, setting.name) for setting in fields(cls)})

    def differences(self, saved: dict[str, Any]) -> list[str]:
        """Where the recipe differs from a checkpoint's `user_config`."""
        return [
            f"--{setting.name.replace('_', '-')} was {was} and is now {getattr(self, setting.name)}"
            for setting in fields(self)
            if setting.metadata.get("recipe")
            and (was := saved.get(setting.name, setting.default)) != getattr(self, setting.name)
        ]
