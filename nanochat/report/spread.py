"""How far apart two configurations are, judged by the spread of their training seeds."""

import math
from collections.abc import Sequence

import numpy as np

from nanochat.evals.paired import Difference
from nanochat.report.table import Cell, Mark, Number

FEWEST_SEEDS = 2  # that have a spread


def t_95(degrees_of_freedom: float) -> float:
    """A 95% interval of Student's t reaches this many standard errors to each side: 12.7 at 1, and 1.96 at many."""
    # With t = sqrt(df) tan(angle), the density of the angle is proportional to cos(angle)^(df - 1).
    edges = np.linspace(0, math.pi / 2, 4001)
    middles = (edges[:-1] + edges[1:]) / 2
    mass = np.cumsum(np.cos(middles) ** (degrees_of_freedom - 1))
    angle = np.interp(0.95, mass / mass[-1], edges[1:])
    return math.sqrt(degrees_of_freedom) * math.tan(angle)


def difference(first: Sequence[float], other: Sequence[float], item_margin: float = 0.0) -> Difference:
    """The mean of `other` minus that of `first`, with Welch's 95% interval. Each has a figure for each of its seeds.

    All seeds are scored on the same test items, so their spread does not show how the choice of items moves the gap.
    `item_margin` is the margin for that, and widens the interval.
    """
    assert min(len(first), len(other)) >= FEWEST_SEEDS
    counts = np.array([len(first), len(other)])
    variances = np.array([np.var(first, ddof=1), np.var(other, ddof=1)]) / counts  # of the two means
    seed_margin = 0.0
    if variances.sum() > 0:
        degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
        seed_margin = t_95(degrees_of_freedom) * math.sqrt(variances.sum())
    return Difference(float(np.mean(other) - np.mean(first)), math.hypot(seed_margin, item_margin))


def mean_cell(figures: Sequence[float | None], spec: str = ".4f", mark: Mark | None = None) -> Cell:
    """Of a figure for each seed. Blank if there is none."""
    known = [figure for figure in figures if figure is not None]
    return Number(float(np.mean(known)), spec, mark=mark) if known else ""


def range_cell(figures: Sequence[float | None]) -> Cell:
    known = [figure for figure in figures if figure is not None]
    return Number(max(known) - min(known)) if len(known) >= FEWEST_SEEDS else ""


def count_seeds(count: int) -> str:
    return "one seed" if count == 1 else f"{count} seeds"


def verdict(measure: str, seeds: dict[str, int], lead: Difference) -> str:
    """Which of two configurations won. `seeds` has their names and counts, and `lead` is how much better the second is.

    Unless both have several seeds, the margin of `lead` covers only the choice of test items.
    """
    first, other = seeds
    gap = f"{abs(lead.value):.4f} ± {lead.margin:.4f}"
    if seeds[first] == seeds[other]:
        counts = f"{count_seeds(seeds[first])} each"
    else:
        counts = f"{count_seeds(seeds[first])} of {first}, {count_seeds(seeds[other])} of {other}"
    if abs(lead.value) <= lead.margin:
        sentence = f"{measure}, {first} and {other} cannot be told apart: the gap of {gap} could be noise ({counts})."
        if lead.value and min(seeds.values()) == FEWEST_SEEDS:
            sentence += " Two seeds can leave even a large gap open, so add a third."
        return sentence
    ranking = f"{other} is ahead of {first}" if lead.value > 0 else f"{first} is ahead of {other}"
    if min(seeds.values()) >= FEWEST_SEEDS:
        return f"{measure}, {ranking} by {gap}, which neither the seeds ({counts}) nor the test items explain."
    return (
        f"{measure}, {ranking} by {gap}, which the choice of test items does not explain. "
        f"That is {counts}, so it ranks these models, not their methods."
    )
