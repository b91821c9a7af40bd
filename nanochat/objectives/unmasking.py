"""Which masks a denoising step reveals. `mdlm.py` has the paper's own order, the ancestral one. These are the others:

- left-to-right: the leftmost masks.
- confidence: those whose likeliest token is likeliest.
- threshold: the same, and also every other mask that is at least `threshold` sure.
- entropy: those of lowest entropy, as many as fit into ENTROPY_BUDGET.

Every order picks positions without looking at the tokens that were drawn there, or it would bias them.
"""

import math

import numpy as np

from nanochat.inference.sampling import BLOCK, SampledToken, SamplingParams
from nanochat.inference.sequence import MASK, SequenceState, Window

ENTROPY_BUDGET = 0.1  # nats


def open_window(state: SequenceState, context: int) -> Window:
    """For a model that can put masks anywhere: the next `block` masks. Without a template, they are appended."""
    request = state.request
    sampling = request.sampling
    is_left_to_right = sampling.order == "left-to-right"
    if not request.template:
        # Masks far past the context's end are more than the model has ever seen, and make it end its text early.
        n_masks = min(sampling.block, max(BLOCK, context - len(request.prompt) - len(state.tokens)))
        # Left to right always has a whole block of masks ahead, so that it draws from just what scoring reads.
        state.tokens += [MASK] * (n_masks if is_left_to_right else min(n_masks, state.room))
    masks = [position for position, token in enumerate(state.tokens) if token == MASK][: sampling.block]
    if not is_left_to_right:
        return Window(masks)
    # For that, its window is one step's tokens, and the next one gets new masks. It keeps its pace to a gap's end.
    size = min(sampling.block, request.template.count(MASK)) if request.template else len(masks)
    leftmost = masks[: math.ceil(size / (sampling.steps or size))]
    positions = [position for position in leftmost if position < request.max_tokens]
    return Window(positions, n_steps=1)


def count_steps(state: SequenceState, window: Window) -> int:
    return window.n_steps or state.request.sampling.steps or len(window.positions)


def _masks_a_step(state: SequenceState, window: Window) -> int:
    """The fewest that a step must reveal, for the window to be full after its last."""
    return math.ceil(len(window.positions) / count_steps(state, window))


def open_masks(state: SequenceState) -> list[int]:
    """The window's masks up to its first end token. What follows that is dropped, so it need not be filled."""
    assert state.window
    masks = []
    for position in state.window.positions:
        if state.tokens[position] in state.end_tokens:
            break
        if state.tokens[position] == MASK:
            masks.append(position)
    return masks


def masks_to_predict(state: SequenceState, window: Window) -> list[int]:
    """For the orders of this file. Those that go by confidence must see all masks before they choose."""
    masks = open_masks(state)
    if state.request.sampling.order == "left-to-right":
        return masks[: _masks_a_step(state, window)]
    return masks


def reveal(state: SequenceState, sampled: list[SampledToken]) -> None:
    """Finish a denoising step of any order, with a token for each position that its pass predicted."""
    window = state.window
    assert window
    sampling = state.request.sampling
    chosen = list(range(len(sampled)))
    if sampling.order not in ("ancestral", "left-to-right"):  # which chose their positions before the pass
        chosen = _surest(sampled, sampling, _masks_a_step(state, window), state.end_tokens)
    for index in chosen:
        token = sampled[index].best if window.take_best else sampled[index].token
        state.put(window.to_predict[index], token, sampled[index].confidence)
    remask(state, window)
    if not sampling.refine:  # under refinement, no token is final before the window closes
        state.commit_prefix()


def remask(state: SequenceState, window: Window) -> None:
    for position in window.to_remask:
        state.put(position, MASK, confidence=0.0)
    window.to_remask = []


def _surest(sampled: list[SampledToken], sampling: SamplingParams, at_least: int, end_tokens: set[int]) -> list[int]:
    """The indices of the masks to reveal, the surest first."""
    order = sampling.order
    confidence = np.array([each.confidence for each in sampled])
    entropy = np.array([each.entropy for each in sampled])
    doubt = entropy if order == "entropy" else -confidence
    # EOS padding is the easiest thing to predict. Revealed first, it floods in from the right and cuts the text short.
    # So the first mask that looks like an end ranks after all those before it, and those after it are left alone.
    first_end = next((index for index, each in enumerate(sampled) if each.best in end_tokens), len(sampled))
    ranked = doubt[:first_end].argsort(kind="stable").tolist()
    if first_end < len(sampled):
        ranked.append(first_end)

    n_sure = 0
    if order == "threshold":
        n_sure = (confidence[ranked] >= sampling.threshold).cumprod().sum()
    elif order == "entropy":
        # The entropies of a set, less their largest, bound the error of drawing its tokens independently.
        error_bound = entropy[ranked].cumsum() - np.maximum.accumulate(entropy[ranked])
        n_sure = (error_bound <= ENTROPY_BUDGET).sum()
    return ranked[: max(at_least, n_sure)]
