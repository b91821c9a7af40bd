"""The fast training path against the plain one: the same weights and rows must give the same loss and gradient.

The fast path is the one that base_train takes, with the compiler, its attention kernels and fp8. The plain one is
uncompiled SDPA with dense masks, a row at a time so that it fits wherever the fast one does.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nanochat.common.runtime import Runtime
from nanochat.model import backends, speedups
from nanochat.model.gpt import GPT
from nanochat.objectives.batch import Batch
from nanochat.objectives.noise import Noise
from nanochat.objectives.protocol import Objective
from nanochat.train.loop import will_compile
from nanochat.train.plan import Plan

LOSS_TOLERANCE = 0.01
# Of |fast - plain| / |plain|. At 24 layers x 256 on a CPU, bf16's rounding gives 0.02, emulated fp8's gives 0.11, and
# a kernel that ignores the windows gives 0.34.
GRADIENT_TOLERANCES = {"float32": 0.02, "16 bits": 0.1, "fp8": 0.25}


@dataclass(frozen=True)
class Comparison:
    attention: str
    compiled: bool
    fp8: bool
    loss_difference: float  # relative
    gradient_difference: float  # relative, over all the layers' matrices
    gradient_tolerance: float

    @property
    def agrees(self) -> bool:
        return self.loss_difference <= LOSS_TOLERANCE and self.gradient_difference <= self.gradient_tolerance

    def describe(self) -> str:
        return (
            f"the loss differs by {self.loss_difference:.1e} (limit {LOSS_TOLERANCE}), "
            f"and the gradient by {self.gradient_difference:.1e} (limit {self.gradient_tolerance})"
        )


def compare_kernels(plan: Plan, runtime: Runtime, say: Callable[[str], None]) -> Comparison:
    """On one device batch of random tokens, at the plan's real shape."""
    settings = plan.settings
    objective = plan.objective
    network = _model_in_training(plan, runtime)
    n_rows = settings.device_batch_size
    shape = (n_rows, plan.config.sequence_len + 1)
    rows = torch.randint(plan.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))

    single_rows = [objective.training_batch(rows[i : i + 1], Noise(0, 0, i, n_rows)) for i in range(n_rows)]
    plain_loss, plain_gradient = _loss_and_gradient(network, objective, single_rows)

    compiled = speedups.accelerate(
        network, objective.causal, will_compile(settings, plan.flops, runtime.device.type), say
    )
    fp8 = settings.fp8 and speedups.fp8_applies(runtime.device, compiled, say)
    fast = speedups.fp8_twin(network, settings.fp8_recipe, compiled) if fp8 else network
    fast_loss, fast_gradient = _loss_and_gradient(
        fast, objective, [objective.training_batch(rows, Noise(0, 0, 0, n_rows))]
    )

    precision = "float32" if runtime.dtype == torch.float32 else "16 bits"
    return Comparison(
        attention=backends.describe(network, objective.causal),
        compiled=compiled,
        fp8=fp8,
        loss_difference=abs(fast_loss - plain_loss) / plain_loss,
        gradient_difference=_relative_difference(fast_gradient, plain_gradient),
        gradient_tolerance=GRADIENT_TOLERANCES["fp8" if fp8 else precision],
    )


@torch.no_grad()
def _model_in_training(plan: Plan, runtime: Runtime) -> GPT:
    """A new network's output projections are 0, which would hide its attention. Here they are random."""
    network = GPT(plan.config, runtime.device, runtime.dtype).initialize(seed=0)
    rng = torch.Generator(runtime.device).manual_seed(0)
    for name, weight in network.named_parameters():
        if name.endswith("c_proj.weight"):
            weight.normal_(0, weight.size(1) ** -0.5, generator=rng)
    return network


def _loss_and_gradient(network: GPT, objective: Objective, batches: list[Batch]) -> tuple[float, list[Tensor]]:
    """The summed loss, and its gradient for each matrix of the layers, on the host."""
    loss = 0.0
    for batch in batches:
        batch_loss = objective.loss(network, batch)
        batch_loss.backward()
        loss += batch_loss.item()
    layers = [weight for name, weight in network.named_parameters() if name.startswith("transformer.h.")]
    gradient = [weight.grad.cpu() for weight in layers if weight.grad is not None]
    network.zero_grad()
    return loss, gradient


def _relative_difference(ours: list[Tensor], theirs: list[Tensor]) -> float:
    norms = [(a - b).norm() for a, b in zip(ours, theirs, strict=True)]  # so that no third gradient is held
    return (torch.nn.utils.get_total_norm(norms) / torch.nn.utils.get_total_norm(theirs)).item()
