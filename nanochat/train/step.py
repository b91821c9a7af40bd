"""One training step: forward, backward, the check for infinities, and the update.

The host queues all of it without waiting for the device. So whatever depends on the step's numbers, such as whether
to skip the update, is decided by tensor arithmetic and not by an `if`.

`Trainer._step` in `loop.py` calls it. The micro-batches come from a stage's `step_data`, as in `pretraining.py`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from nanochat.common.runtime import Runtime
from nanochat.model.gpt import GPT
from nanochat.train.optimizer import Optimizer, Schedule, scalar

INITIAL_LOSS_SCALE = 2.0**16
GROWTH_INTERVAL = 2000  # steps


class Learner(Protocol):
    """What a step trains: a LanguageModel, or RL's Policy."""

    network: GPT

    def loss(self, batch: Any) -> Tensor:
        """Summed over the batch, whose `n_tokens` is the count to divide it by."""


class StepResult(NamedTuple):
    """What `train_step` returns, once it is on the host. All but `last_loss` are the same on every rank."""

    loss: float  # the mean over the step's tokens
    last_loss: float  # the mean over this rank's last micro-batch
    n_tokens: float
    found_inf: float  # if not 0, the loss or a gradient was not finite, and the update was skipped
    stop_requests: float  # if not 0, some rank was asked to stop, and nothing has changed
    save_requests: float  # if not 0, some rank wants a checkpoint


def train_step(
    learner: Learner,
    optimizer: Optimizer,
    loss_scale: "LossScale",
    micro_batches: Sequence[Any],
    schedule: Schedule,
    batch_tokens: int,
    wants_save: bool = False,
) -> Tensor:
    """Minimize the summed loss of all ranks and micro-batches, divided by their summed count of tokens.

    That count is known only at the end. Until then `batch_tokens`, which must be the same on every rank, stands in for
    it and keeps the gradients in range. Returns the fields of a StepResult, on the device.
    """
    runtime = optimizer.runtime
    backward_scale = loss_scale.value / batch_tokens

    # Forward and backward. The gradients add up in the parameters.
    rank_loss = scalar(0, runtime)
    rank_tokens = 0
    for batch in micro_batches:
        loss = learner.loss(batch)
        (backward_scale * loss).backward()
        rank_loss += loss.detach()
        rank_tokens += batch.n_tokens
        wants_stop = runtime.stop.asked
        if wants_stop:  # a whole step can take longer than torchrun waits
            break
    last_loss = loss.detach() / max(batch.n_tokens, 1)

    # One small all-reduce, after which all ranks decide alike.
    gradients = [parameter.grad for parameter in learner.network.parameters() if parameter.grad is not None]
    rank_grad_norm = torch.nn.utils.get_total_norm(gradients)
    del gradients  # the optimizer frees each as it stacks them, and this list would keep a second copy alive
    totals = sum_over_ranks([rank_loss, rank_tokens, rank_grad_norm, wants_stop, wants_save], runtime)
    loss_sum, n_tokens, grad_norm, stop_requests, save_requests = totals
    found_inf = ~(loss_sum.isfinite() & grad_norm.isfinite())
    stopped = stop_requests > 0

    # The update. The optimizer sums the gradients over the ranks, and `grad_scale` makes that sum a mean over tokens.
    divisor = n_tokens.clamp_min(1)
    optimizer.step(schedule, grad_scale=1 / (divisor * backward_scale), skip=found_inf | stopped)
    loss_scale.update(found_inf, stopped)
    return torch.stack([loss_sum / divisor, last_loss, n_tokens, found_inf.float(), stop_requests, save_requests])


def sum_over_ranks(values: list[Tensor | float], runtime: Runtime) -> tuple[Tensor, ...]:
    """Each value's sum, as a 0-d fp32 tensor on the device."""
    tensors = [value.float() if isinstance(value, Tensor) else scalar(value, runtime) for value in values]
    totals = torch.stack(tensors)
    if runtime.world_size > 1:
        dist.all_reduce(totals)
    return totals.unbind()


class LossScale:
    """Small gradients vanish in fp16, so the loss is scaled up, by the rule of torch's GradScaler.

    The scale is halved after an overflow, and doubled after GROWTH_INTERVAL steps without one. In other dtypes it is 1.
    """

    def __init__(self, runtime: Runtime):
        self.enabled = runtime.dtype == torch.float16
        self.value = scalar(INITIAL_LOSS_SCALE if self.enabled else 1.0, runtime)
        self.growth_tracker = scalar(0, runtime)  # steps since the last overflow

    def update(self, found_inf: Tensor, stopped: Tensor) -> None:
        """A step that was stopped will be made again, so it does not count."""
        if not self.enabled:
            return
        growth_tracker = torch.where(found_inf, 0.0, self.growth_tracker + 1)
        growth = torch.where(growth_tracker % GROWTH_INTERVAL == 0, 2.0, 1.0)
        value = self.value * torch.where(found_inf, 0.5, growth)
        self.growth_tracker = torch.where(stopped, self.growth_tracker, growth_tracker)
        self.value = torch.where(stopped, self.value, value)

    def state(self) -> list[float] | None:
        return [self.value.item(), self.growth_tracker.item()] if self.enabled else None

    def restore(self, state: list[float] | None) -> None:
        if self.enabled and state:
            value, growth_tracker = state
            self.value.fill_(value)
            self.growth_tracker.fill_(growth_tracker)
