"""The scored runs of a sweep, grouped by seed, and the comparisons between their methods.

A method is an objective with all its flags but the budget. A configuration is a method at one budget, and its runs
differ only in their seed.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nanochat.evals.bpb import PositionBits
from nanochat.evals.paired import Z_95, Difference
from nanochat.evals.results import BaseResult
from nanochat.report import looks, scaling, spread
from nanochat.report.looks import Look
from nanochat.report.scaling import Curve, Multiplier, Observation
from nanochat.report.validations import Validation
from nanochat.train.settings import HORIZONS


class GridCell(NamedTuple):
    """A configuration's place in the sweep."""

    method: str  # such as "diffusion recipe=best"
    budget: str  # such as "depth=12", or "" if the sweep has only one
    reference: str  # the method that it is compared with, which may be itself

    @property
    def name(self) -> str:
        return f"{self.method} {self.budget}".strip()


@dataclass(frozen=True)
class ScoredRun:
    tag: str
    cell: GridCell
    seed: int
    steps: int
    flops: float  # of the whole run, even if an earlier step was scored: it took the whole run to know the best one
    result: BaseResult
    positions: PositionBits | None
    validations: list[Validation]
    epochs: float | None  # of the whole run
    unique_tokens: int | None  # if its data was limited


class Measure(NamedTuple):
    key: str  # in the JSON
    title: str
    read: Callable[[BaseResult], float | None]


LEFT_TO_RIGHT = Measure("bpb", "left-to-right bpb", lambda result: result["bpb"]["chain"] if "bpb" in result else None)
VALIDATION = Measure("val_bpb", "validation bpb", lambda result: result["bpb"]["val"] if "bpb" in result else None)
CORE = Measure("core", "CORE", lambda result: result["core"]["score"] if "core" in result else None)
LOSSES = (LEFT_TO_RIGHT, VALIDATION)


@dataclass(frozen=True)
class Configuration:
    cell: GridCell
    runs: list[ScoredRun]  # one for each seed

    @property
    def flops(self) -> float:
        return float(np.mean([run.flops for run in self.runs]))

    @property
    def is_bound(self) -> bool:
        return self.runs[0].result["bpb"]["is_bound"]

    def scores(self, measure: Measure) -> list[float]:
        """Empty if its objective has no such figure."""
        figures = [measure.read(run.result) for run in self.runs]
        return [figure for figure in figures if figure is not None]

    def has_rows_of(self, other: "Configuration") -> bool:
        """bpb cannot be compared between two contexts, whose validation rows differ."""
        return self.runs[0].result["bpb"]["rows"] == other.runs[0].result["bpb"]["rows"]

    def minus(self, other: "Configuration") -> Difference | None:
        """In left-to-right bpb, if that can be compared. With one seed, the margin is only for the positions."""
        own_scores = self.scores(LEFT_TO_RIGHT)
        other_scores = other.scores(LEFT_TO_RIGHT)
        if not own_scores or not other_scores or not self.has_rows_of(other):
            return None
        if min(len(own_scores), len(other_scores)) < spread.FEWEST_SEEDS:
            return Difference(float(np.mean(own_scores) - np.mean(other_scores)), self.item_margin(other))
        return spread.difference(other_scores, own_scores, self.item_margin(other))

    def item_margin(self, other: "Configuration") -> float:
        """Of the gap in left-to-right bpb, for the choice of positions. Both must have one, on the same rows."""
        return Z_95 * self._mean_bits().minus(other._mean_bits()).standard_error

    def _mean_bits(self) -> PositionBits:
        by_seed = [run.positions for run in self.runs if run.positions]
        return PositionBits(np.mean([each.bits for each in by_seed], axis=0).tolist(), by_seed[0].n_bytes)


@dataclass(frozen=True)
class Method:
    name: str
    reference: str
    configurations: list[Configuration]  # from the fewest FLOPs to the most

    def observations(self, measure: Measure) -> dict[int, list[Observation]]:
        """By seed."""
        by_seed = defaultdict(list)
        for configuration in self.configurations:
            for run in configuration.runs:
                figure = measure.read(run.result)
                if figure is not None:
                    by_seed[run.seed].append(Observation(run.flops, figure))
        return by_seed

    @property
    def n_budgets(self) -> int:
        return len({configuration.flops for configuration in self.configurations})

    @property
    def varies_length(self) -> bool:
        """Whether its budgets are longer runs of one network."""
        flag, _, _ = self.configurations[0].cell.budget.partition("=")
        return self.n_budgets > 1 and flag.replace("-", "_") in HORIZONS

    @property
    def repeats_text(self) -> bool:
        return any((run.epochs or 0) > 1 for each in self.configurations for run in each.runs)

    def has_series(self, measure: Measure) -> bool:
        return self.n_budgets >= scaling.FEWEST_BUDGETS and bool(self.configurations[0].scores(measure))

    def curves(self, measure: Measure) -> list[Curve]:
        """One for each seed that has a run at every budget. There are none unless each budget lowers the mean loss."""
        if not self.has_series(measure):
            return []
        means = [np.mean(configuration.scores(measure)) for configuration in self.configurations]
        if any(later >= earlier for earlier, later in itertools.pairwise(means)):
            return []
        by_seed = self.observations(measure).values()
        return [scaling.fit(each) for each in by_seed if len(each) == len(self.configurations)]

    def best(self) -> Configuration:
        """By validation bpb. To choose by left-to-right bpb would flatter the very figure that is compared."""
        return min(self.configurations, key=lambda each: np.mean(each.scores(VALIDATION)))


@dataclass(frozen=True)
class Study:
    runs: list[ScoredRun]
    methods: dict[str, Method]  # by name, in the order of the runs

    @classmethod
    def of(cls, runs: list[ScoredRun]) -> "Study":
        by_cell = defaultdict(list)
        for run in runs:
            by_cell[run.cell].append(run)
        methods: dict[str, Method] = {}
        for cell, seeds in by_cell.items():
            method = methods.setdefault(cell.method, Method(cell.method, cell.reference, []))
            method.configurations.append(Configuration(cell, seeds))
        for method in methods.values():
            method.configurations.sort(key=lambda configuration: configuration.flops)
        return cls(runs, methods)

    @property
    def configurations(self) -> list[Configuration]:
        return [configuration for method in self.methods.values() for configuration in method.configurations]

    def look_of(self, method: Method) -> Look:
        """The same in every chart."""
        return looks.in_order(self.methods)[method.name]

    @property
    def repeats_text(self) -> bool:
        return any(method.repeats_text for method in self.methods.values())

    def pairs(self) -> list[tuple[Method, Method]]:
        """Each method after its reference, if that is another one and their bpb is on the same rows."""
        pairs = []
        for method in self.methods.values():
            reference = self.methods.get(method.reference, method)
            if reference is not method and reference.configurations[0].has_rows_of(method.configurations[0]):
                pairs.append((reference, method))
        return pairs

    def reference_of(self, configuration: Configuration) -> Configuration | None:
        """The reference at the same budget, if that is another configuration."""
        cell = configuration.cell
        for other in self.configurations:
            if other.cell != cell and (other.cell.method, other.cell.budget) == (cell.reference, cell.budget):
                return other
        return None


def multiplier(reference: Method, method: Method, measure: Measure) -> Multiplier | None:
    """None if either has no curve, or one that does not fall."""
    reference_curves = reference.curves(measure)
    method_curves = method.curves(measure)
    if not reference_curves or not method_curves:
        return None
    by_seeds_alone = scaling.multiplier(reference_curves, method_curves)
    if by_seeds_alone is None or measure is not LEFT_TO_RIGHT:  # only that one has a figure for each position
        return by_seeds_alone
    loss = by_seeds_alone["bpb"]
    item_margin = _nearest(method, loss).item_margin(_nearest(reference, loss))
    return scaling.multiplier(reference_curves, method_curves, item_margin)


def _nearest(method: Method, bpb: float) -> Configuration:
    return min(method.configurations, key=lambda each: abs(np.mean(each.scores(LEFT_TO_RIGHT)) - bpb))
