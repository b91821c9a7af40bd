"""Block diffusion's batches: an AR batch, with noisy copies of some blocks appended to each row.

    position   0    1    2    3    4    5    6  |  1    2  |  5    6
    token     BOS   a    b    c    d    e    f  |  a    M  |  M    M
    segment    0    0    0    0    0    0    0  |  1    1  |  2    2

A copy shares its positions with the clean tokens. It sees itself both ways, and the clean tokens before its start. The
clean stream is causal, and never sees a copy. B is rows, T clean tokens a row, n copies a row, and K tokens a block.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanochat.model.attention import Segments
from nanochat.model.gpt import IGNORE
from nanochat.objectives.batch import Batch
from nanochat.objectives.mdlm_chat import assistant_spans
from nanochat.objectives.mdlm_scoring import Denoiser

DENOISING_WEIGHT = 0.3  # of the denoiser's mean loss, beside the clean stream's
WHOLLY_MASKED = 0.5  # of the copies under the uniform weight, since a draft starts from all masks


class Blocks(NamedTuple):
    starts: np.ndarray  # (B, n), or (1, n) if all rows are alike: the position of each block's first token
    tokens: np.ndarray  # (B, n, K): IGNORE where a block has no text. Such a slot stays masked and unscored.
    # Scored tokens of the clean stream for each of the blocks', if that is known without counting a micro-batch's.
    clean_per_noisy: float | None = None


def wholly_masked_fraction(size: int, uniform_weight: bool) -> float:
    """Of the copies that `draw_masks` makes, on average."""
    on_purpose = WHOLLY_MASKED if uniform_weight else 0.0
    return on_purpose + (1 - on_purpose) / size


def draw_masks(blocks: Blocks, draws: np.ndarray, uniform_weight: bool) -> np.ndarray:
    """(B, n, K) weights: that of each masked token, and 0 for the others. `draws` are (B, n, K+2) uniform numbers.

    Each block masks exactly k of its L tokens. The ELBO's weight is L / k. The uniform weight is the same for all
    masks, and such that a block's weights still add up to its length on average.
    """
    size = blocks.tokens.shape[-1]
    has_text = blocks.tokens != IGNORE
    lengths = has_text.sum(-1)  # (B, n)
    k = 1 + (draws[..., 0] * lengths).astype(int)  # (B, n)
    if uniform_weight:
        k = np.where(draws[..., 1] < WHOLLY_MASKED, lengths, k)
    # A random order of each block's slots, with the empty ones last.
    ranks = np.where(has_text, draws[..., 2:], 1).argsort(-1, kind="stable").argsort(-1)
    is_masked = has_text & (ranks < k[..., None])
    if uniform_weight:
        mean_k = WHOLLY_MASKED * size + (1 - WHOLLY_MASKED) * (size + 1) / 2
        return is_masked * (size / mean_k)
    return is_masked * (lengths / k)[..., None]


def join(denoiser: Denoiser, clean: Batch, blocks: Blocks, weights: np.ndarray, validation: bool) -> Batch:
    """A batch of (B, T + nK) rows, from an AR batch and the weights of `draw_masks`.

    In validation only the blocks' tokens are scored, so that the loss is the denoiser's ELBO.
    """
    has_text = blocks.tokens != IGNORE
    noisy_inputs = np.where(has_text & (weights == 0), blocks.tokens, denoiser.mask_id)  # (B, n, K)
    noisy_targets = blocks.tokens
    clean_inputs = clean.inputs.numpy()  # (B, T)
    if validation:
        clean_targets = np.full(clean_inputs.shape, IGNORE)
        clean_weights = np.zeros(clean_inputs.shape, np.float32)
        n_tokens = int(has_text.sum())
    else:
        clean_targets = clean.targets.numpy().copy()
        clean_weights = clean.weights.numpy().copy()
        n_tokens = clean.n_tokens
        weights = weights * (DENOISING_WEIGHT * (blocks.clean_per_noisy or clean.n_tokens / max(1, has_text.sum())))

    # (B, n) indices of the clean token before each block
    rows, before = np.broadcast_arrays(np.arange(len(clean_inputs))[:, None], blocks.starts - 1)
    if denoiser.shift:
        # That token's output predicts the block's first, and each slot's output predicts the next slot's token.
        is_used = has_text[..., 0]
        clean_targets[rows[is_used], before[is_used]] = blocks.tokens[is_used][:, 0]
        np.add.at(clean_weights, (rows, before), weights[..., 0])
        noisy_targets = _shift_left(noisy_targets, fill=IGNORE)
        weights = _shift_left(weights, fill=0)

    return Batch(
        inputs=_concatenate(clean_inputs, noisy_inputs),
        targets=_concatenate(clean_targets, noisy_targets),
        weights=_concatenate(clean_weights, weights).float(),
        n_tokens=n_tokens,
        segments=_segments(clean_inputs, noisy_inputs, blocks.starts, token_before=clean_inputs[rows, before]),
    )


def _shift_left(blocks: np.ndarray, fill: int) -> np.ndarray:
    return np.pad(blocks[..., 1:], ((0, 0), (0, 0), (0, 1)), constant_values=fill)


def _concatenate(clean: np.ndarray, noisy: np.ndarray) -> Tensor:
    """(T,) or (B, T), and (B, n, K) -> (B, T + nK)."""
    n_rows = len(noisy)
    clean = np.broadcast_to(clean, (n_rows, clean.shape[-1]))
    return torch.from_numpy(np.hstack([clean, noisy.reshape(n_rows, -1)]))


def _segments(clean: np.ndarray, noisy: np.ndarray, starts: np.ndarray, token_before: np.ndarray) -> Segments:
    """Who sees whom, as in the picture above."""
    _, n_blocks, size = noisy.shape
    clean_positions = np.arange(clean.shape[1])
    shape = (len(starts), n_blocks, size)
    block_numbers = np.broadcast_to(np.arange(1, n_blocks + 1)[:, None], shape)
    block_starts = np.broadcast_to(starts[..., None], shape)
    # The smear mixes each token with the one before it, which for a copy's first token is a clean one.
    clean_previous = np.pad(clean[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    noisy_previous = np.concatenate([token_before[..., None], noisy[..., :-1]], axis=-1)
    return Segments(
        positions=_concatenate(clean_positions, block_starts + np.arange(size)),
        groups=_concatenate(np.zeros_like(clean_positions), block_numbers),
        limits=_concatenate(clean_positions + 1, block_starts),
        previous=_concatenate(clean_previous, noisy_previous),
    )


# Blocks for fine-tuning. Each lies within one span of the assistant's, so it shows no later turn and no tool's output.
# In a packed AR batch, targets[i] is token i + 1, and is IGNORE unless the assistant wrote it.


def _empty_blocks(n_rows: int, count: int, size: int) -> Blocks:
    return Blocks(starts=np.ones((n_rows, count), int), tokens=np.full((n_rows, count, size), IGNORE))


def _block_at(targets: np.ndarray, index: int, span_end: int, size: int, padding: int) -> np.ndarray:
    return np.pad(targets[index:span_end], (0, size), constant_values=padding)[:size]


def random_reply_blocks(
    packed: Batch, size: int, count: int, end_tokens: Collection[int], rng: np.random.Generator
) -> Blocks:
    """`count` blocks a row. One that runs past the end of a reply repeats its end token, as EOS padding."""
    blocks = _empty_blocks(len(packed.targets), count, size)
    for row, targets in enumerate(packed.targets.numpy()):
        spans = assistant_spans(targets != IGNORE)
        candidates = [(index, first, end) for first, end in spans for index in range(first, end)]
        if not candidates:
            continue
        # Decoding always has a block at a span's first token, so that start is favoured.
        odds = np.array([size / 2 if index == first else 1 for index, first, _ in candidates])
        picks = rng.choice(len(candidates), count, p=odds / odds.sum())
        for slot, pick in enumerate(sorted(picks)):
            index, _, end = candidates[pick]
            padding = targets[end - 1] if targets[end - 1] in end_tokens else IGNORE
            blocks.starts[row, slot] = index + 1
            blocks.tokens[row, slot] = _block_at(targets, index, end, size, padding)
    return blocks


def all_reply_blocks(packed: Batch, size: int) -> list[Blocks]:
    """Every block of every span once. They come in groups of one shape, so that the network is compiled once."""
    n_rows, length = packed.targets.shape
    count = math.ceil(length / size)
    groups = [_empty_blocks(n_rows, count, size)]
    for row, targets in enumerate(packed.targets.numpy()):
        spans = assistant_spans(targets != IGNORE)
        starts = [(index, end) for first, end in spans for index in range(first, end, size)]
        for number, (index, end) in enumerate(starts):
            group, slot = divmod(number, count)
            if group == len(groups):
                groups.append(_empty_blocks(n_rows, count, size))
            groups[group].starts[row, slot] = index + 1
            groups[group].tokens[row, slot] = _block_at(targets, index, end, size, padding=IGNORE)
    return groups
