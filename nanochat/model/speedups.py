"""Compilation, which is tried on a small input before a run relies on it, and fp8."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from nanochat.errors import UserError
from nanochat.model import backends
from nanochat.model.gpt import GPT


def try_compiler(device: torch.device) -> None:
    torch.compile(lambda x: (x.sin() + 1).sum())(torch.ones(8, device=device)).item()


def accelerate(model: GPT, causal: bool, want_compile: bool, say: Callable[[str], None]) -> bool:
    """Compile the model's fixed-shape path if that is wanted and works. Returns whether it was."""
    compiled = want_compile
    if compiled and (failure := backends.failure_of(lambda: try_compiler(model.device))):
        say(f"torch.compile does not work here ({failure}). The model and the optimizer run uncompiled.")
        compiled = False
    windowed = min(model.config.windows) < model.config.sequence_len - 1
    say(f"Attention: {backends.choose(model, causal, compiled, say)}. Compiled: {compiled}.")
    if windowed and not (model.sparse_masks or model.flash3):
        say("Warning: sliding windows need a dense mask here, which saves no time. --window-pattern=L is faster.")
    if compiled:
        model.compile(dynamic=False)
    return compiled


def fp8_twin(model: GPT, recipe: str, compiled: bool) -> GPT:
    """A model with the very same parameters, whose large matrix products run in fp8. Evaluation keeps the original."""
    if model.device.type == "cuda" and torch.cuda.get_device_capability(model.device) < (8, 9):
        raise UserError(f"{torch.cuda.get_device_name(model.device)} has no fp8 arithmetic. Drop --fp8.")
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError as error:
        raise UserError("--fp8 needs torchao. Install it with `bash install.sh fp8`, or drop the flag.") from error

    def is_large(module: nn.Module, name: str) -> bool:
        return isinstance(module, nn.Linear) and all(side >= 128 and side % 16 == 0 for side in module.weight.shape)

    twin = copy.deepcopy(model, memo={id(parameter): parameter for parameter in model.parameters()})
    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=model.device.type != "cuda")
    convert_to_float8_training(twin, module_filter_fn=is_large, config=config)
    if compiled:
        twin.compile(dynamic=False)
    return twin
