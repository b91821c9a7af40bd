"""What makes training fast: compilation, the attention kernels and fp8. Each is tried before a run relies on it."""

import copy
import os
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from nanochat.common.errors import UserError
from nanochat.common.runtime import Runtime
from nanochat.model import backends, toolchain
from nanochat.model.gpt import GPT

TRITON_FROM = (7, 0)  # compute capability
FP8_FROM = (8, 9)
# Past this many variants of one function, torch.compile runs it uncompiled. Its own 8 are too few for the
# attention trials, and for training, validation and two kinds of rows together.
RECOMPILE_LIMIT = 64


def check_compiler(device: torch.device) -> None:
    """Raise a UserError, with the cure, if this machine cannot compile for this kind of device. It takes a second."""
    toolchain.check(device.type)


def try_compiler(device: torch.device) -> None:
    """Compile and run one tiny kernel."""
    torch.compile(lambda x: (x.sin() + 1).sum())(torch.ones(8, device=device)).item()


def _compiler_failure(device: torch.device) -> str | None:
    """The cause and the cure, if torch.compile does not work on this rank."""
    try:
        check_compiler(device)
    except UserError as error:
        return str(error)
    failure = backends.failure_of(lambda: try_compiler(device))
    if failure:
        return f"torch.compile does not work here ({failure}). It usually lacks these:\n  {toolchain.install_command()}"
    return None


def _reason_not_to_compile(device: torch.device) -> str | None:
    """Why this rank cannot compile, if that is by the user's choice or has no cure."""
    # With either of these, torch.compile would run everything uncompiled, and not say so.
    for switch in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(switch) == "1":
            return f"{switch}=1 turns torch.compile off."
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < TRITON_FROM:
        return "Triton does not support this GPU."
    return None


def _can_compile(device: torch.device, say: Callable[[str], None], runtime: Runtime) -> bool:
    """The same on all ranks. On a GPU, a failure that the user can mend stops the run: its hours cost too much."""
    reason = backends.first_failure(_reason_not_to_compile(device), runtime)
    if reason:
        say(f"{reason} The model and the optimizer run uncompiled.")
        return False
    failure = backends.first_failure(_compiler_failure(device), runtime)
    if failure and device.type == "cuda":
        raise UserError(
            f"{failure}\nWithout the compiler, training is much slower. To accept that, pass --no-compile, or to the "
            "speedrun --set base_train.no-compile=true --set chat_sft.no-compile=true."
        )
    if failure:
        say(f"{failure}\nThe model and the optimizer run uncompiled.")
    return not failure


def accelerate(
    network: GPT, causal: bool, want_compile: bool, say: Callable[[str], None], runtime: Runtime | None = None
) -> bool:
    """Give the network its attention kernels, and compile its training pass if wanted. Returns whether it compiled.

    With a `runtime`, all its ranks call this together, and all make the same choices.
    """
    runtime = runtime or Runtime(network.device, network.dtype)
    compiled = want_compile and _can_compile(network.device, say, runtime)
    if compiled:
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, RECOMPILE_LIMIT)
    backends.choose(network, compiled, say, runtime)
    network.forget_metadata()
    say(f"Attention: {backends.describe(network, causal)}. Compiled: {compiled}.")
    if compiled:
        network.compile(dynamic=False)
    return compiled


def fp8_applies(device: torch.device, compiled: bool, say: Callable[[str], None]) -> bool:
    """Whether a run that asks for fp8 gets it."""
    if device.type != "cuda":
        say("--fp8 needs CUDA, and is ignored.")
        return False
    if not compiled:  # each product's scaling and casts would be kernels of their own
        say("--fp8 is ignored: without torch.compile it is slower than 16 bits.")
    return compiled


def fp8_twin(network: GPT, recipe: str, compiled: bool) -> GPT:
    """A network with the very same parameters, whose large products run in fp8. Evaluation keeps the original."""
    if network.device.type == "cuda" and torch.cuda.get_device_capability(network.device) < FP8_FROM:
        raise UserError(f"{torch.cuda.get_device_name(network.device)} has no fp8 arithmetic. Drop --fp8.")
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError as error:
        raise UserError("--fp8 needs torchao. Install it with `bash install.sh fp8`, or drop the flag.") from error

    def is_large(module: nn.Module, name: str) -> bool:
        """fp8's kernels need sides that are multiples of 16, and a small matrix does not repay its scaling."""
        if name.startswith("draft_head."):  # it is not compiled, and the number of its rows varies
            return False
        return isinstance(module, nn.Linear) and all(side >= 128 and side % 16 == 0 for side in module.weight.shape)

    network.forget_metadata()  # which is not to be copied
    # deepcopy takes whatever is in its memo as copied already, so the modules are new and the parameters are not.
    parameters = {id(parameter): parameter for parameter in network.parameters()}
    twin = copy.deepcopy(network, memo=parameters)
    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=network.device.type != "cuda")
    convert_to_float8_training(twin, module_filter_fn=is_large, config=config)
    if compiled:
        twin.compile(dynamic=False)
    return twin
