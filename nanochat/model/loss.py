"""The weighted cross-entropy of a batch. The output layer runs only where a token is scored, a chunk at a time.

The logits of a whole batch would be the largest tensor of a training step: 4 GB in fp32 for 16 rows of 2,048 tokens.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nanochat.common.runtime import to_device
from nanochat.model.config import round_up
from nanochat.model.gpt import GPT

Chunk = tuple[Tensor, Tensor, Tensor]  # (n, C) hidden states, their targets and (n,) weights


def chunk_rows(network: GPT, positions: int) -> int:
    """The one size of chunk for batches of this many positions, so that a compiled head is compiled once."""
    logits_at_once = 2**20 if network.device.type == "cpu" else 2**28  # on a CPU, they should stay in its cache
    rows = max(256, logits_at_once // network.config.output_rows)
    quarter = round_up(positions, 4) // 4  # so that a batch that is mostly unscored pads little
    return round_up(min(rows, quarter), 16)


def skipped_flops(network: GPT, weights: Tensor) -> int:
    """Of the output layer at the positions that are not scored. A budget counts them, and MFU does not."""
    unscored = weights.numel() - int(weights.count_nonzero())
    return 6 * network.lm_head.weight.numel() * unscored


def weighted_cross_entropy(
    network: GPT, hidden: Tensor, targets: Tensor, weights: Tensor, batch_positions: int | None = None
) -> Tensor:
    """The sum of weight × cross-entropy, as a differentiable scalar.

    `hidden` is (B, T, C) on the device. `targets` and `weights` are (B, T) on the host, so that finding the scored
    positions does not wait for the device. For distillation, `targets` are a teacher's (B, T, C) on the device.
    If B × T varies from step to step, `batch_positions` is a number that does not, by which the chunks are sized.
    """
    scored = weights.flatten().nonzero()[:, 0]  # (n_scored,)
    size = chunk_rows(network, batch_positions or weights.numel())
    padding = round_up(max(1, len(scored)), size) - len(scored)
    index = to_device(F.pad(scored, (0, padding)), network.device)  # (N,), where N is a multiple of `size`
    hidden = hidden.flatten(0, 1).index_select(0, index)  # (N, C)
    targets = to_device(targets, network.device).flatten(0, 1)[index]
    weights = to_device(weights, network.device).flatten()[index]
    weights[len(scored) :] = 0  # the padding

    if not hidden.requires_grad:
        losses = [_chunk_loss(network, *chunk) for chunk in _chunks(hidden, targets, weights, size)]
    elif network.dtype == torch.float16:
        # fp16's gradients need the trainer's loss scale from the start. So here the logits are computed twice.
        chunks = _chunks(hidden, targets, weights, size)
        recomputed_loss = partial(checkpoint, _chunk_loss, use_reentrant=False, preserve_rng_state=False)
        losses = [recomputed_loss(network, *chunk) for chunk in chunks]
    else:
        return ChunkedCrossEntropy.apply(hidden, network.lm_head.weight, network, targets, weights, size)
    return torch.stack(losses).sum()


def _chunks(hidden: Tensor, targets: Tensor, weights: Tensor, size: int) -> list[Chunk]:
    return list(zip(hidden.split(size), targets.split(size), weights.split(size), strict=True))


def _chunk_loss(network: GPT, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return (weights * network.head_losses(network, hidden, targets)).sum()


class ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients already in the forward pass, so that its logits can be freed at once.

    The loss is a scalar, so the backward pass has only to multiply those gradients by the one that it is given.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, lm_head: Tensor, network: GPT, targets: Tensor, weights: Tensor, size: int
    ) -> Tensor:
        """`lm_head` is the network's own weight. It is an argument so that autograd sends it a gradient."""
        losses = []
        hidden_grads = []
        lm_head_grad: Tensor | None = None
        for chunk, chunk_targets, chunk_weights in _chunks(hidden.detach(), targets, weights, size):
            with torch.enable_grad():
                chunk = chunk.clone().requires_grad_()  # a tensor of its own, as the compiled head expects
                loss = _chunk_loss(network, chunk, chunk_targets, chunk_weights)
                hidden_grad, chunk_lm_head_grad = torch.autograd.grad(loss, (chunk, lm_head))
            losses.append(loss.detach())
            hidden_grads.append(hidden_grad)
            lm_head_grad = chunk_lm_head_grad if lm_head_grad is None else lm_head_grad.add_(chunk_lm_head_grad)
        ctx.save_for_backward(torch.cat(hidden_grads), lm_head_grad)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, lm_head_grad = ctx.saved_tensors
        return hidden_grad * loss_grad, lm_head_grad * loss_grad, None, None, None, None
