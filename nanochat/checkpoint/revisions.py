"""Which of nanochat's revisions wrote a checkpoint.

Its files record neither the rotary base nor the scale of attention nor the size of a window. But nearly every change
to those came with a change to the tensors, so the tensors tell the revision. `doubts` has the exceptions.
"""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from nanochat.checkpoint.meta import CheckpointMeta
from nanochat.common.errors import UserError
from nanochat.model.config import TODAY, Architecture, GPTConfig
from nanochat.model.gpt import GPT
from nanochat.objectives.recipe import unknown_option

# Each is the one after it, with what was different before. The comments name the first commit that had it.
MARCH_2026 = replace(TODAY, smear_and_backout=False, qk_scale=1.15, short_window_divisor=3)  # 6ed7d1d
JANUARY_2026 = replace(  # e85db6b
    MARCH_2026,
    rotary_base=10_000,
    qk_scale=1.0,
    short_window_divisor=2,
    short_window_multiple=1,
    ve_gate_channels=32,
    ve_gate_range=2,
)
BEFORE_VALUE_EMBEDDINGS = replace(JANUARY_2026, ve_gate_channels=0)  # aa530cd
# It has no windows, and takes inputs of up to ten contexts.
OF_2025 = replace(BEFORE_VALUE_EMBEDDINGS, x0_shortcut=False, long_window_contexts=10)  # 3a5e0bc
KNOWN = (TODAY, MARCH_2026, JANUARY_2026, BEFORE_VALUE_EMBEDDINGS, OF_2025)

# From 3 to 9 March 2026, JANUARY_2026 had this cap. On 4 March, base_train got this default for --eval-tokens.
LATE_LOGIT_CAP = 20
LATE_EVAL_TOKENS = 80 * 2**19

SIZES = ("sequence_len", "vocab_size", "n_layer", "n_head", "n_kv_head", "n_embd")
SMEAR_AND_BACKOUT = ("smear_gate.weight", "smear_lambda", "backout_lambda")
VOCABULARY_TABLES = ("transformer.wte.weight", "lm_head.weight")


# The metadata


def is_nanochats(meta: CheckpointMeta) -> bool:
    """Whether nanochat trained these weights last. Whatever this code trains has a recipe, and states its network."""
    return "recipe" not in meta


def with_batch_size(meta: dict[str, Any]) -> CheckpointMeta:
    """Until February 2026 a base model's batch was only among its flags, where -1 says nothing."""
    flags = meta.get("user_config", {})
    if "depth" in flags and flags.get("total_batch_size", -1) > 0:
        meta.setdefault("total_batch_size", flags["total_batch_size"])
    return cast(CheckpointMeta, meta)


def stated_config(meta: CheckpointMeta, meta_path: Path) -> GPTConfig:
    """What model_config says, with today's architecture wherever it says nothing."""
    try:
        stored = meta["model_config"]
        unknown = stored.keys() - {each.name for each in fields(GPTConfig)}
        unknown |= stored.get("architecture", {}).keys() - {each.name for each in fields(Architecture)}
        if unknown and "format_version" not in meta:
            raise _unknown_revision(meta_path, f"its model_config has {min(unknown)}")
        if unknown:
            raise unknown_option(min(unknown))
        for name in SIZES:
            if not isinstance(stored[name], int) or stored[name] < 1:
                raise TypeError(f"{name} is {stored[name]!r}")
        for name, value in stored.get("architecture", {}).items():
            if not isinstance(value, int | float):
                raise TypeError(f"{name} is {value!r}")
        return GPTConfig.from_json(stored)
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{meta_path} has a bad model_config ({error}). Restore the file.") from error


def _stated_fields(meta: CheckpointMeta) -> dict[str, Any]:
    """Of the architecture. nanochat states none, but a user who knows better than `identify` may."""
    return meta["model_config"].get("architecture", {})


# The revision


def identify(meta: CheckpointMeta, stored: Any, meta_path: Path) -> Architecture:
    """The architecture of nanochat's own weights. `stored` is what their file holds."""
    stated = stated_config(meta, meta_path)
    if not isinstance(stored, dict) or not all(isinstance(tensor, Tensor) for tensor in stored.values()):
        raise _unknown_revision(meta_path, "its file holds more than named tensors")
    weights = _own_tensors(meta, stored)
    layers = {name.split(".")[2] for name in weights if name.startswith("transformer.h.")}
    if not layers:
        raise _unknown_revision(meta_path, "it has no transformer.h")
    if len(layers) != stated.n_layer:
        raise UserError(f"{meta_path} does not fit its weights, which have {len(layers)} layers. Restore both.")

    gate = weights.get(f"transformer.h.{stated.n_layer - 1}.attn.ve_gate.weight")
    gate_channels = 0 if gate is None else gate.size(-1)
    differences = []
    for architecture in KNOWN:
        if architecture.ve_gate_channels == gate_channels:
            expected = _shapes(replace(stated, architecture=architecture))
            if expected.keys() == weights.keys():
                return replace(_with_likely_cap(architecture, meta), **_stated_fields(meta))
            differences.append(expected.keys() ^ weights.keys())
    if not differences:
        raise _unknown_revision(meta_path, f"its value embeddings' gate reads {gate_channels} channels")
    from_the_nearest = min(differences, key=len)
    name = min(from_the_nearest)
    raise _unknown_revision(meta_path, f"it has {name}" if name in weights else f"it lacks {name}")


def estimate(meta: CheckpointMeta) -> Architecture:
    """Without the weights, for planning. The revisions that have windows are nearly all of one size and cost."""
    likely = TODAY if "window_pattern" in meta["model_config"] else OF_2025
    return replace(likely, **_stated_fields(meta))


def _with_likely_cap(architecture: Architecture, meta: CheckpointMeta) -> Architecture:
    has_late_default = meta.get("user_config", {}).get("eval_tokens") == LATE_EVAL_TOKENS
    if architecture == JANUARY_2026 and _may_be_from_march(meta) and has_late_default:
        return replace(architecture, logit_cap=LATE_LOGIT_CAP)
    return architecture


def _may_be_from_march(meta: CheckpointMeta) -> bool:
    """By flags that base_train and chat_sft had gained by then. RL's metadata has no flags to go by."""
    flags = meta.get("user_config")
    if not flags:
        return "val_loss" not in meta  # which chat_sft stored until January
    return "fp8" in flags or "load_optimizer" in flags


def doubts(meta: CheckpointMeta, config: GPTConfig) -> list[str]:
    """What neither the tensors nor the metadata settle, each with what to write into the metadata."""
    if not is_nanochats(meta):
        return []
    found = []
    architecture = config.architecture
    has_january_gate = architecture.ve_gate_channels == JANUARY_2026.ve_gate_channels
    if has_january_gate and _may_be_from_march(meta) and "logit_cap" not in _stated_fields(meta):
        found.append(
            f"is read with a logit cap of {architecture.logit_cap}, which its files do not confirm. nanochat's was "
            f"{LATE_LOGIT_CAP} from 3 to 9 March 2026, and {JANUARY_2026.logit_cap} before. The wrong one gives wrong "
            f'numbers. State the right one, such as "architecture": {{"logit_cap": {architecture.logit_cap}}},'
        )
    if architecture.x0_shortcut and "window_pattern" not in meta["model_config"]:
        found.append(
            "is read without short windows, as nanochat reads it. But until February 2026 its fine-tuning lost the "
            'pattern that it had trained with. State that of the base model, such as "window_pattern": "SSSL",'
        )
    return found


def _unknown_revision(meta_path: Path, reason: str) -> UserError:
    return UserError(
        f"The model in {meta_path.parent} is from a revision or a fork of nanochat that this code does not know: "
        f"{reason}. Run it with the code that trained it. docs/nanochat.md lists the revisions that load here."
    )


# The weights


def _own_tensors(meta: CheckpointMeta, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without what saving them has added."""
    # Some of nanochat's files were saved from the module that torch.compile wraps around the network.
    weights = {str(name).removeprefix("_orig_mod."): tensor for name, tensor in stored.items()}
    # Release bf1b882 exported MARCH_2026 with zeros for the smear and the backout, which no training leaves.
    is_export = is_nanochats(meta) and "format_version" in meta
    if is_export and all(name in weights and not weights[name].any() for name in SMEAR_AND_BACKOUT):
        return {name: tensor for name, tensor in weights.items() if name not in SMEAR_AND_BACKOUT}
    return weights


def fitted(meta: CheckpointMeta, stored: dict[str, Tensor], config: GPTConfig) -> dict[str, Tensor]:
    """The stored tensors as the network has them. Until December 2025, nanochat did not pad the vocabulary."""
    weights = _own_tensors(meta, stored)
    n_padding = config.output_rows - config.vocab_size
    for name in VOCABULARY_TABLES:
        if n_padding and name in weights and weights[name].shape == (config.vocab_size, config.n_embd):
            weights[name] = F.pad(weights[name], (0, 0, 0, n_padding))
    return weights


def misfit(weights: dict[str, Tensor], config: GPTConfig) -> str | None:
    """One way in which the tensors are not this network's, if there is any."""
    if config.n_layer > len(weights):  # to list the shapes of a huge network would take long
        return f"{len(weights)} tensors are too few for {config.n_layer} layers"
    expected = _shapes(config)
    for name in sorted(expected.keys() | weights.keys()):
        shape = tuple(weights[name].shape) if name in weights else "absent"
        if shape != expected.get(name):
            return f"{name} is {shape}, and should be {expected.get(name, 'absent')}"
    return None


def _shapes(config: GPTConfig) -> dict[str, tuple[int, ...]]:
    network = GPT(config, torch.device("meta"), torch.float32)  # which takes no memory
    return {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
