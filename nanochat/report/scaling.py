"""A curve of loss against training FLOPs, and the compute multiplier between two such curves.

The multiplier is how many times the reference's FLOPs a method needs for the same loss. Each seed is a whole
repetition of the study, with a curve of its own. So the interval holds even if a lucky seed is lucky at every budget.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np

from nanochat.report import spread

# The exponents that a fit tries. Below 0 a curve gets steeper, as that of a barely trained model does. None is 0.
COARSE_EXPONENTS = np.arange(-0.975, 2, 0.05)
FINE_STEPS = np.linspace(-0.05, 0.05, 200)  # around the best of those
STRAIGHT = 1e-4  # an exponent that makes the curve a straight line against log FLOPs, which is all that two points give
FEWEST_BUDGETS = 2


class Observation(NamedTuple):
    flops: float
    loss: float


@dataclass(frozen=True)
class Curve:
    """loss = offset + scale * (flops / most_flops)^-exponent, which is Chinchilla's form (arXiv:2203.15556)."""

    offset: float
    scale: float
    exponent: float
    # The budgets that it was fitted to
    fewest_flops: float
    most_flops: float

    @property
    def falls(self) -> bool:
        return self.scale * self.exponent > 1e-9  # a smaller slope is rounding

    def loss(self, flops: float) -> float:
        return self.offset + self.scale * (flops / self.most_flops) ** -self.exponent

    def slope(self, flops: float) -> float:
        """Of the loss against the natural logarithm of the FLOPs."""
        return -self.exponent * (self.loss(flops) - self.offset)

    def log_flops_for(self, loss: float) -> float:
        """Below the smallest budget it follows the tangent there, for a curve that bends may never get to the loss."""
        highest_loss = self.loss(self.fewest_flops)
        if loss > highest_loss:
            return math.log(self.fewest_flops) + (loss - highest_loss) / self.slope(self.fewest_flops)
        return math.log(self.most_flops) - math.log((loss - self.offset) / self.scale) / self.exponent


def fit(observations: Sequence[Observation]) -> Curve:
    """By least squares."""
    flops, losses = np.array(observations, dtype=float).T  # (N,) each
    if len(set(flops)) == FEWEST_BUDGETS:
        return _best_fit(flops, losses, np.array([STRAIGHT]))
    coarse = _best_fit(flops, losses, COARSE_EXPONENTS)
    return _best_fit(flops, losses, coarse.exponent + FINE_STEPS)


def _best_fit(flops: np.ndarray, losses: np.ndarray, exponents: np.ndarray) -> Curve:
    """For each exponent, the offset and the scale come from a linear regression."""
    powers = (flops / flops.max()) ** -exponents[:, None]  # (exponents, N)
    centred = powers - powers.mean(axis=1, keepdims=True)
    scales = centred @ (losses - losses.mean()) / (centred**2).sum(axis=1)  # (exponents,)
    offsets = losses.mean() - scales * powers.mean(axis=1)
    errors = ((offsets[:, None] + scales[:, None] * powers - losses) ** 2).sum(axis=1)
    best = errors.argmin()
    return Curve(float(offsets[best]), float(scales[best]), float(exponents[best]), flops.min(), flops.max())


class Multiplier(TypedDict):
    value: float
    interval: tuple[float, float] | None  # 95%; None unless both methods have several seeds
    bpb: float  # the loss at which the two are compared: the lowest that all their seeds reach
    extrapolated: bool  # whether one of the two is below that loss even at its smallest budget


def multiplier(reference: Sequence[Curve], method: Sequence[Curve], item_margin: float = 0.0) -> Multiplier | None:
    """From a curve for each seed. None if one of them does not fall.

    `item_margin` is how far the choice of test items could move one method's losses against the other's.
    """
    curves = [*reference, *method]
    if not all(curve.falls for curve in curves):
        return None
    loss = max(curve.loss(curve.most_flops) for curve in curves)
    reference_logs = [curve.log_flops_for(loss) for curve in reference]
    method_logs = [curve.log_flops_for(loss) for curve in method]
    log_value = float(np.mean(method_logs) - np.mean(reference_logs))

    interval = None
    if min(len(reference), len(method)) >= spread.FEWEST_SEEDS:
        flatter_slope = min(_steepness(reference, loss), _steepness(method, loss))
        margin = spread.difference(reference_logs, method_logs, item_margin / flatter_slope).margin
        interval = (_exp(log_value - margin), _exp(log_value + margin))
    highest_losses = [np.mean([curve.loss(curve.fewest_flops) for curve in each]) for each in (reference, method)]
    return Multiplier(value=_exp(log_value), interval=interval, bpb=loss, extrapolated=bool(loss > min(highest_losses)))


def _steepness(curves: Sequence[Curve], loss: float) -> float:
    """How much the loss falls for a factor of e in FLOPs, where these curves pass it."""
    slopes = [curve.slope(max(curve.fewest_flops, math.exp(curve.log_flops_for(loss)))) for curve in curves]
    return -float(np.mean(slopes))


def _exp(log_ratio: float) -> float:
    """A curve that is almost flat gives a ratio beyond the range of a float."""
    return math.exp(np.clip(log_ratio, -100, 100))
