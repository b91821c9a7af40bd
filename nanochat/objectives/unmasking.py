"""The orders in which a diffusion model reveals a block of masks. Each picks positions first, then samples them."""

import itertools
import math
from collections.abc import Callable, Generator

import numpy as np
import torch
from torch import Tensor

from nanochat.objectives.decoding import MASK, Draft, Pass, Writing

THRESHOLD = 0.9
ENTROPY_BUDGET = 0.1  # nats
LAST_T = 1e-5
Predict = Callable[[list[int]], Generator[Pass, Tensor, Tensor]]  # positions -> their logits, by one pass


def fill_block(draft: Draft, predict: Predict) -> Writing:
    job, sampling = draft.job, draft.job.sampling
    if not job.template:
        room = job.max_tokens - len(draft.tokens)
        # Left to right keeps a whole block of masks ahead, so that it draws from just what `chain` scores.
        draft.tokens += [MASK] * (sampling.block if sampling.order == "left-to-right" else min(sampling.block, room))
    block = [position for position, token in enumerate(draft.tokens) if token == MASK][: sampling.block]
    steps = sampling.steps or len(block)
    a_step = math.ceil(len(block) / steps)
    if sampling.order == "ancestral":
        yield from _ancestral(draft, block, steps, predict)
    elif sampling.order == "left-to-right":
        if job.template:  # the masks left get fewer, and the pace must not
            a_step = math.ceil((size := min(sampling.block, job.template.count(MASK))) / (sampling.steps or size))
        leftmost = [position for position in block[:a_step] if position < job.max_tokens]
        draft.draw(leftmost, (yield from predict(leftmost)))
    else:
        while masks := _open_masks(draft, block):
            logits = yield from predict(masks)
            chosen = _surest(logits.softmax(-1), sampling.order, a_step, draft.ends)
            draft.draw([masks[i] for i in chosen], logits[chosen])
            draft.settle()


def _open_masks(draft: Draft, block: list[int]) -> list[int]:
    """What follows an end token is dropped anyway, so it need not be filled."""
    before_end = itertools.takewhile(lambda position: draft.tokens[position] not in draft.ends, block)
    return [position for position in before_end if draft.tokens[position] == MASK]


def _surest(probabilities: Tensor, order: str, at_least: int, ends: set[int]) -> list[int]:
    """Which of the masks to reveal, given their (N, V) probabilities."""
    confidence, best = probabilities.max(-1)
    entropy = torch.special.entr(probabilities).sum(-1)
    # Filler is the easiest thing to predict. Revealed first, it floods in from the right and cuts the text short.
    # So the first mask that looks like an end waits for all those before it, and those after it are left alone.
    end = next((i for i, token in enumerate(best.tolist()) if token in ends), len(best))
    ranked = (entropy if order == "entropy" else -confidence)[:end].argsort(stable=True).tolist()
    ranked += [end] if end < len(best) else []
    sure = 0
    if order == "threshold":
        sure = int((confidence[ranked] >= THRESHOLD).cumprod(0).sum())
    elif order == "entropy":
        sure = int((entropy[ranked].cumsum(0) - entropy[ranked].cummax(0).values <= ENTROPY_BUDGET).sum())
    return ranked[: max(at_least, sure)]


def _ancestral(draft: Draft, block: list[int], steps: int, predict: Predict) -> Writing:
    """As the visible share rises from a to b, masks are revealed at random. With `refine`, tokens are also hidden
    again, and more masks revealed to make up for it (ReMDM). A step that reveals nothing costs no pass.
    """
    refine = draft.job.sampling.refine
    for a, b in itertools.pairwise(1 - np.linspace(1, LAST_T, steps + 1)):
        hide = min(refine, (1 - b) / a) if a else 0.0
        reveal = (b - (1 - hide) * a) / (1 - a)
        draws = dict(zip(block, torch.rand(len(block), generator=draft.rng, dtype=torch.float64).tolist(), strict=True))
        doubted = [p for p in block if draft.tokens[p] != MASK and draws[p] < hide]
        masks = [p for p in block if draft.tokens[p] == MASK] if refine else _open_masks(draft, block)
        if revealed := [p for p in masks if draws[p] < reveal]:
            draft.draw(revealed, (yield from predict(revealed)))
        for position in doubted:
            draft.put(position, MASK, 0.0)
        if not refine:
            draft.settle()
    if left := _open_masks(draft, block):
        draft.draw(left, (yield from predict(left)), greedy=True)
