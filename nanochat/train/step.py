"""One optimizer step. The host queues all of it without waiting for the device."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from nanochat.objectives.base import Batch, Objective
from nanochat.runtime import Runtime
from nanochat.train.optimizer import Optimizer, Schedule

FIRST_LOSS_SCALE = 2.0**16
GROWTH_INTERVAL = 2000


class LossScale:
    """Small gradients vanish in fp16, so the loss is scaled up: halved on overflow, doubled after a calm stretch."""

    def __init__(self, runtime: Runtime):
        self.enabled = runtime.dtype == torch.float16
        self.value = torch.full((), FIRST_LOSS_SCALE if self.enabled else 1.0, device=runtime.device)
        self.calm_steps = torch.zeros((), device=runtime.device)

    def update(self, finite: Tensor) -> None:
        if self.enabled:
            self.calm_steps = (self.calm_steps + 1) * finite
            grow = self.calm_steps % GROWTH_INTERVAL == 0
            self.value = self.value * torch.where(finite, torch.where(grow, 2.0, 1.0), 0.5)


def train_step(
    objective: Objective,
    optimizer: Optimizer,
    loss_scale: LossScale,
    micro_batches: Iterable[Batch],
    schedule: Schedule,
) -> Tensor:
    """Minimize the summed loss of all ranks and micro-batches, divided by their summed count of tokens.

    Returns, on the device: that loss, the last micro-batch's, the count, and whether the weights were updated.
    """
    runtime = optimizer.runtime
    totals = torch.zeros(3, device=runtime.device)  # loss, tokens, gradient norm
    for batch in micro_batches:
        loss, count = objective.loss(batch)
        weight = 1 / batch.inputs.numel()  # only keeps the gradients in range, and is undone below
        (loss * weight * loss_scale.value).backward()
        totals[0] += loss.detach()
        totals[1] += count
        last_loss = loss.detach() / max(count, 1)
    totals[2] += torch.nn.utils.get_total_norm([p.grad for p in objective.model.parameters() if p.grad is not None])
    if runtime.world_size > 1:
        dist.all_reduce(totals)
    finite = totals.isfinite().all()
    tokens = totals[1].clamp_min(1)
    optimizer.step(schedule, grad_scale=1 / (tokens * weight * loss_scale.value), go=finite.float())
    loss_scale.update(finite)
    return torch.stack([totals[0] / tokens, last_loss, totals[1], finite.float()])
