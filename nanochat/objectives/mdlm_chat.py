"""Fine-tuning a masked diffusion model. A conversation becomes one of two kinds of example.

A window example is what the decoder will see: a clean prefix, one response window with some masks, and nothing after
it. It scores few tokens. A left-to-right example scores all the assistant's tokens in one pass, each given only the
text before it.

Neither kind may leak what the model must not know yet: later turns, a calculator's output beside its expression, or the
reply's length.

The assistant writes in spans. Each ends with an end token: that of the reply, or of a calculator call.
"""

import numpy as np
import torch

from nanochat.inference.sampling import BLOCK
from nanochat.model.attention import Segments
from nanochat.model.gpt import IGNORE
from nanochat.objectives.batch import Example
from nanochat.objectives.masking import mask_exactly
from nanochat.objectives.mdlm_scoring import Denoiser


def assistant_spans(loss_mask: np.ndarray) -> list[tuple[int, int]]:
    """(start, end) of each run of true values."""
    edges = np.flatnonzero(np.diff(np.pad(loss_mask, 1)))
    return [(start, end) for start, end in edges.reshape(-1, 2).tolist()]


# Window examples


def training_examples(
    denoiser: Denoiser, tokens: np.ndarray, loss_mask: np.ndarray, length: int, rng: np.random.Generator
) -> list[Example]:
    """One window of a random span, or none if no span starts within `length` tokens."""
    spans = [(start, end) for start, end in assistant_spans(loss_mask) if start < length]
    if not spans:
        return []
    start, end = spans[rng.integers(len(spans))]
    if rng.random() < 0.5:  # a later window of the reply, and not its first
        start = int(rng.integers(start, min(end, length)))
    # The size must not depend on how much text is left, or the model would read the reply's length off it.
    size = BLOCK
    if rng.random() >= 0.5:
        size = 1 + int(rng.integers(max(2 * BLOCK, length // 4)))
    return [_window_example(denoiser, tokens[:end], start, min(size, length - start), rng, eos_padding=True)]


def validation_examples(
    denoiser: Denoiser, tokens: np.ndarray, loss_mask: np.ndarray, length: int, rng: np.random.Generator
) -> list[Example]:
    """Every window of every span once, so that the losses add up to a bound on the replies' negative log-likelihood."""
    examples = []
    for first, end in assistant_spans(loss_mask):
        for start in range(first, min(end, length), BLOCK):
            size = min(BLOCK, length - start)
            examples.append(_window_example(denoiser, tokens[:end], start, size, rng, eos_padding=False))
    return examples


def _window_example(
    denoiser: Denoiser, text: np.ndarray, start: int, size: int, rng: np.random.Generator, eos_padding: bool
) -> Example:
    """`size` positions from `start`, some of them masked.

    Past the text's end they repeat its end token, and are learned too. Without `eos_padding` they stay masks.
    """
    x_0 = np.pad(text, (0, size), mode="edge")[: start + size]
    stop = len(x_0) if eos_padding else min(len(text), len(x_0))
    level = torch.from_numpy(rng.random(1))
    uniform = torch.from_numpy(rng.random((1, stop - start)))
    masked_rows, row_weights = mask_exactly(level, uniform)
    is_masked = masked_rows[0].numpy()

    inputs = x_0.copy()
    inputs[start:stop] = np.where(is_masked, denoiser.mask_id, x_0[start:stop])
    inputs[stop:] = denoiser.mask_id
    targets = np.full(len(x_0), IGNORE)
    targets[start:stop] = x_0[start:stop]
    targets[len(text) + BLOCK :] = IGNORE  # or a short reply in a long window would teach mostly padding
    weights = np.zeros(len(x_0))
    weights[start:stop] = is_masked * row_weights.item()
    if denoiser.shift:  # each target moves to the position before it. The first position has none to lose.
        return Example(inputs, np.roll(targets, -1), np.roll(weights, -1))
    return Example(inputs, targets, weights)


# Left-to-right examples


def left_to_right_examples(denoiser: Denoiser, tokens: np.ndarray, loss_mask: np.ndarray, length: int) -> list[Example]:
    """The conversation as a clean stream, in which a token sees up to the next one that the assistant wrote.

    So a prompt sees itself both ways, as in decoding, and a reply is read causally. With the shift, the stream itself
    predicts each token. Without it only a mask does, so each token gets a mask of its own, as in XLNet's query stream
    (Yang et al., 2019, arxiv.org/abs/1906.08237). For a prompt p q and a reply a b c:

        token      p  q  a  b  |  M  M  M
        position   0  1  2  3  |  2  3  4
        limit      2  2  3  4  |  2  3  4     the first position of the stream that it does not see
        target                 |  a  b  c

    The conversation is cut where the example would outgrow `length`. There is none if no token fits.
    """
    scored = np.flatnonzero(loss_mask)  # (n,) positions
    n_masks = 0 if denoiser.shift else 1 + np.arange(len(scored))  # if the example ended with that token
    scored = scored[scored + n_masks <= length]
    if not len(scored):
        return []

    inputs = tokens[: scored[-1]]
    positions = np.arange(len(inputs))
    groups = np.zeros_like(positions)
    limits = scored[np.searchsorted(scored, positions, side="right")]
    previous = np.append(-1, inputs[:-1])
    targets = np.full(len(inputs), IGNORE)
    if denoiser.shift:
        targets[scored - 1] = tokens[scored]
    else:
        inputs = np.append(inputs, np.full(len(scored), denoiser.mask_id))
        positions = np.append(positions, scored)
        groups = np.append(groups, 1 + np.arange(len(scored)))  # no mask sees another
        limits = np.append(limits, scored)
        previous = np.append(previous, tokens[scored - 1])
        targets = np.append(targets, tokens[scored])
    segments = Segments(*map(torch.from_numpy, (positions, groups, limits, previous)))
    return [Example(inputs, targets, weights=targets != IGNORE, segments=segments)]
