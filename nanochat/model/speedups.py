"""Compilation, FlexAttention and fp8. The first two are tried on a small input before a run relies on them."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from nanochat.errors import UserError
from nanochat.model.attention import attend
from nanochat.model.gpt import GPT

FLEX_DEVICES = ("cuda",)


def failure_of(trial: Callable[[], object]) -> str | None:
    try:
        trial()
    except Exception as error:  # a missing compiler or a kernel unfit for the card can raise nearly anything
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return None


def try_compiler(device: torch.device) -> None:
    torch.compile(lambda x: (x.sin() + 1).sum())(torch.ones(8, device=device)).item()


def try_flex_attention(model: GPT, causal: bool) -> None:
    """Run a windowed layer's attention, forward and backward, with the sparse and the dense mask."""
    config = model.config
    layer = config.windows.index(min(config.windows))
    rng = torch.Generator(model.device).manual_seed(0)
    shape = (3, 1, config.sequence_len, config.n_head, config.head_dim)
    qkv = torch.randn(shape, generator=rng, device=model.device, dtype=model.dtype, requires_grad=True)
    results = []
    for sparse, kernel in ((True, torch.compile(attend, dynamic=False)), (False, attend)):
        y = kernel(
            qkv[0], qkv[1], qkv[2], model.layout(config.sequence_len, causal, sparse=sparse).masks[layer], causal
        )
        results.append((y, torch.autograd.grad(y.sum(), qkv)[0]))
    torch.testing.assert_close(results[0], results[1], atol=0.05, rtol=0.05)


def accelerate(model: GPT, causal: bool, want_compile: bool, say: Callable[[str], None]) -> bool:
    """Compile the model's fixed-shape path if that is wanted and works. Returns whether it was."""
    compiled = want_compile
    if compiled and (failure := failure_of(lambda: try_compiler(model.device))):
        say(f"torch.compile does not work here ({failure}). The model and the optimizer run uncompiled.")
        compiled = False
    windowed = min(model.config.windows) < model.config.sequence_len - 1
    if windowed and compiled and model.device.type in FLEX_DEVICES:
        failure = failure_of(lambda: try_flex_attention(model, causal))
        model.sparse_windows = failure is None
        if failure:
            say(f"FlexAttention failed its trial ({failure}). Windows fall back to SDPA with a dense mask.")
    say(f"Attention: SDPA{', FlexAttention for windows' if model.sparse_windows else ''}. Compiled: {compiled}.")
    if windowed and not model.sparse_windows:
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
