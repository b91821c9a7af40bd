"""One optimizer step. The host queues all of it without waiting for the device."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from nanochat.objectives.base import Noise, Objective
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
    micro_batches: Iterable[tuple[Tensor, Noise]],
    schedule: Schedule,
) -> Tensor:
    """Returns, on the device: the loss over all ranks, the last micro-batch's, and whether weights were updated."""
    runtime = optimizer.runtime
    totals = torch.zeros(3, device=runtime.device)  # loss, tokens, gradient norm
    weight = 0.0
    for rows, noise in micro_batches:
        loss, count = objective.loss(rows, noise)
        # Only keeps the gradients in range. The true mean needs every rank's count, and is taken below.
        weight = 1 / (noise.total_rows // runtime.world_size * rows.size(1))
        (loss * weight * loss_scale.value).backward()
        totals[0] += loss.detach()
        totals[1] += count
        last_loss = loss.detach() / count
    totals[2] += torch.nn.utils.get_total_norm([p.grad for p in objective.model.parameters() if p.grad is not None])
    if runtime.world_size > 1:
        dist.all_reduce(totals)
    finite = totals.isfinite().all()
    optimizer.step(schedule, grad_scale=1 / (totals[1] * weight * loss_scale.value), go=finite.float())
    loss_scale.update(finite)
    return torch.stack([totals[0] / totals[1], last_loss, finite.float()])
