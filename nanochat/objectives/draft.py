"""The draft head's training. The head lets the tokens of one pass see each other, for much less than a pass a token.

A pass over a wholly masked block gives a state h_j for each slot j = 1 ... K-1. The clean stream's state s_0, from
just before the block, predicts token 0. The head then goes from left to right:

    z = [h_j ; embedding of token j-1 ; s_{j-1}]
    s_j = norm(h_j + W_direct z + W_down relu(W_up z)²)        token j ~ lm_head(s_j)

The idea is DSpark's (github.com/deepseek-ai/DeepSpec). The teacher is the clean stream, which has read the same tokens
with the whole network. The head learns its distribution, and as in EAGLE (arxiv.org/abs/2401.15077) its state too.

The head also learns on blocks that have no masked copy, with s_0 in place of every h_j. Those cost no pass of the
network, and they let the head draft without masks. N is blocks, K is tokens a block, and C is the network's width.
"""

import numpy as np
import torch
from torch import Tensor

from nanochat.common.runtime import to_device
from nanochat.model.config import GPTConfig
from nanochat.model.gpt import GPT, IGNORE, norm
from nanochat.model.loss import weighted_cross_entropy
from nanochat.objectives import two_streams
from nanochat.objectives.ar import Autoregressive
from nanochat.objectives.batch import Batch, DraftBlocks, hidden_states
from nanochat.objectives.mdlm_scoring import Denoiser
from nanochat.objectives.noise import Noise
from nanochat.objectives.recipe import Recipe

HEAD_WEIGHT = 0.3  # of each of the head's tokens in the loss, where one of the clean stream's has 1
STATE_WEIGHT = 3.0  # of the mean squared error of s_j, beside the cross-entropy with the teacher
BLOCK_STRIDE = 2  # of a row's blocks, every second is learned without masks


def flops_per_token(config: GPTConfig) -> int:
    """Forward and backward through the head and the output layer, and forward for the teacher's logits."""
    return 6 * config.draft_head_params + 8 * config.output_rows * config.n_embd


def unmasked_starts(length: int, size: int) -> Tensor:
    """The positions in a row of `length` tokens at which the head learns a block without masks."""
    return torch.arange(1, length - size + 2, BLOCK_STRIDE * size)


# Finding the blocks in a batch of two streams. Its rows are taken as laid end to end, so that an index is one number.


def masked_blocks(clean: Batch, joined: Batch, size: int, mask_id: int, shift: bool) -> DraftBlocks:
    """The copies that are wholly masked."""
    assert joined.segments
    n_rows, length = clean.inputs.shape
    copies = joined.inputs[:, length:].unflatten(1, (-1, size))  # (B, n, K)
    rows, numbers = (copies == mask_id).all(-1).nonzero().T  # (N,) each
    first_slots = length + numbers * size
    starts = joined.segments.positions.expand(n_rows, -1)[rows, first_slots]
    offsets = torch.arange(size - 1) if shift else torch.arange(1, size)  # of the outputs for tokens 1 ... K-1
    return _blocks(clean, joined, rows, starts, slots=first_slots[:, None] + offsets)


def unmasked_blocks(clean: Batch, joined: Batch, size: int, starts_a_row: Tensor) -> DraftBlocks:
    """Blocks with s_0 in every slot."""
    rows, starts = torch.cartesian_prod(torch.arange(len(clean.inputs)), starts_a_row).T  # (N,) each
    return _blocks(clean, joined, rows, starts, slots=(starts - 1)[:, None].expand(-1, size - 1))


def _blocks(clean: Batch, joined: Batch, rows: Tensor, starts: Tensor, slots: Tensor) -> DraftBlocks:
    length = clean.inputs.size(1)
    size = 1 + slots.size(1)
    predictors = starts[:, None] - 1 + torch.arange(size)  # (N, K): where the clean stream predicts each token
    is_inside = predictors < length
    predictors = predictors.clamp_max(length - 1)
    tokens = clean.targets[rows[:, None], predictors]
    # A block ends at the first token that is not learned, such as the user's. The head never has to read past one.
    is_learned = (is_inside & (tokens != IGNORE)).cummin(dim=1).values
    row_starts = rows[:, None] * joined.inputs.size(1)
    return DraftBlocks(row_starts + predictors, row_starts + slots, tokens.where(is_learned, IGNORE))


def training_blocks(clean: Batch, joined: Batch, size: int, mask_id: int, shift: bool) -> DraftBlocks:
    """Both kinds. If none has a token to learn, one is kept, so that every rank has a gradient for the head."""
    masked = masked_blocks(clean, joined, size, mask_id, shift)
    unmasked = unmasked_blocks(clean, joined, size, unmasked_starts(clean.inputs.size(1), size))
    blocks = DraftBlocks._make(torch.cat(parts) for parts in zip(masked, unmasked, strict=True))
    is_kept = blocks.tokens[:, 1] != IGNORE
    is_kept[0] |= ~is_kept.any()
    return DraftBlocks._make(tensor[is_kept] for tensor in blocks)


# The losses


def _at(hidden: Tensor, indices: Tensor) -> Tensor:
    """(B, T, C) on the device, and indices of any shape on the host -> (..., C)."""
    flat_indices = to_device(indices.flatten(), hidden.device)
    return hidden.flatten(0, 1).index_select(0, flat_indices).unflatten(0, indices.shape)


def head_states(network: GPT, hidden: Tensor, blocks: DraftBlocks) -> Tensor:
    """(N, K-1, C): s_1 ... s_{K-1}, given the true tokens.

    The gradient flows into the masks' states, and not into the clean stream's, whose own bpb it would raise.
    """
    assert network.draft_head
    state = _at(hidden.detach(), blocks.predictors[:, 0])  # (N, C): s_0
    has_masks = to_device(blocks.slots[:, 0] != blocks.predictors[:, 0], hidden.device)  # (N,)
    slots = torch.where(has_masks[:, None, None], _at(hidden, blocks.slots), state[:, None])  # (N, K-1, C)
    previous_tokens = to_device(blocks.tokens[:, :-1].clamp_min(0), hidden.device)
    embedded = norm(network.transformer.wte(previous_tokens).detach())  # (N, K-1, C)
    states = []
    for slot, previous in zip(slots.unbind(1), embedded.unbind(1), strict=True):
        state = network.draft_head(slot, previous, state)
        states.append(state)
    return torch.stack(states, dim=1)


def _teacher(hidden: Tensor, blocks: DraftBlocks) -> tuple[Tensor, Tensor]:
    """The clean stream's (N, K-1, C) states for the head's tokens, and their (N, K-1) weights on the host."""
    return _at(hidden.detach(), blocks.predictors[:, 1:]), HEAD_WEIGHT * (blocks.tokens[:, 1:] != IGNORE)


def state_loss(states: Tensor, hidden: Tensor, blocks: DraftBlocks) -> Tensor:
    """The weighted sum of the mean squared errors of `head_states`."""
    teacher, weights = _teacher(hidden, blocks)
    squared_errors = (states.float() - teacher.float()).square().mean(-1)  # (N, K-1)
    return STATE_WEIGHT * (to_device(weights, hidden.device) * squared_errors).sum()


def distillation_loss(network: GPT, hidden: Tensor, batch: Batch) -> Tensor:
    """The head's part of a training batch's summed loss."""
    assert batch.draft_blocks
    states = head_states(network, hidden, batch.draft_blocks)
    teacher, weights = _teacher(hidden, batch.draft_blocks)
    cross_entropy = weighted_cross_entropy(network, states, teacher, weights, batch_positions=batch.inputs.numel())
    return cross_entropy + state_loss(states, hidden, batch.draft_blocks)


class ParallelStream(Autoregressive):
    """For bpb: the exact likelihood of a text that is written at one pass a block, from the row's first token on.

    It is the chain rule, in which the head's state predicts each token of a block but the first.
    """

    def __init__(self, denoiser: Denoiser, with_masks: bool):
        super().__init__(denoiser.config, Recipe())
        self.denoiser = denoiser
        self.with_masks = with_masks

    def validation_batch(self, rows: Tensor, noise: Noise) -> Batch:
        denoiser = self.denoiser
        size = denoiser.block_size
        assert size
        clean = self.training_batch(rows, noise)
        starts = torch.arange(1, rows.size(1), size)
        if not self.with_masks:
            return clean._replace(draft_blocks=unmasked_blocks(clean, clean, size, starts))
        no_text = np.full((len(rows), len(starts), size), IGNORE)  # so that every copy is all masks, and unscored
        copies = two_streams.Blocks(starts.numpy()[None], no_text)
        joined = two_streams.join(denoiser, clean, copies, np.zeros(no_text.shape), validation=False)
        return joined._replace(draft_blocks=masked_blocks(clean, joined, size, denoiser.mask_id, denoiser.shift))

    def validation_loss(self, network: GPT, batch: Batch) -> Tensor:
        assert batch.draft_blocks
        blocks = batch.draft_blocks
        hidden = hidden_states(network, batch)  # (B, T, C)
        is_in_row = blocks.tokens[:, 1:] != IGNORE  # (N, K-1)
        states = _at(head_states(network, hidden, blocks), is_in_row.flatten().nonzero()[:, 0])  # (n, C)
        places = to_device(blocks.predictors[:, 1:][is_in_row], hidden.device)  # (n,)
        hidden = hidden.flatten(0, 1).index_copy(0, places, states).view_as(hidden)
        return weighted_cross_entropy(network, hidden, batch.targets, batch.weights)
