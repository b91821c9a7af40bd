"""Limited data: validation bpb against epochs, and whether one method's curve crosses another's."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from nanochat.common import units
from nanochat.report import charts
from nanochat.report.charts import Plot, Point, Series
from nanochat.report.looks import Look
from nanochat.report.study import Configuration, Method, Study


@dataclass(frozen=True)
class EpochCurve:
    name: str
    by_seed: list[list[Point]]  # (epochs, validation bpb)
    is_bound: bool = False
    unique_tokens: int | None = None

    @property
    def epochs(self) -> np.ndarray:
        """Of the seed that has the most points. Another's may differ, if one of its runs failed."""
        return np.array([point.x for point in max(self.by_seed, key=len)])

    @property
    def bpb(self) -> np.ndarray:
        """The mean at each of `epochs`, over the seeds that get that far."""
        rows = []
        for points in self.by_seed:
            xs = [point.x for point in points]
            ys = [point.y for point in points]
            rows.append(np.interp(self.epochs, xs, ys, left=np.nan, right=np.nan))
        return np.nanmean(rows, axis=0)


def during_training(configuration: Configuration) -> EpochCurve | None:
    by_seed = [[Point(each.epochs, each.bpb) for each in run.validations if each.epochs] for run in configuration.runs]
    return _curve(configuration.cell.name, by_seed, configuration)


def at_the_ends(method: Method) -> EpochCurve | None:
    """The last validation of each run, if the runs differ in their length. Each has lowered its learning rate."""
    if not method.varies_length:
        return None
    by_seed = defaultdict(list)
    for configuration in method.configurations:
        for run in configuration.runs:
            if run.validations and run.epochs:
                by_seed[run.seed].append(Point(run.epochs, run.validations[-1].bpb))
    return _curve(method.name, list(by_seed.values()), method.configurations[0])


def _curve(name: str, by_seed: list[list[Point]], example: Configuration) -> EpochCurve | None:
    validated = [points for points in by_seed if points]
    return EpochCurve(name, validated, example.is_bound, example.runs[0].unique_tokens) if validated else None


def crossing(reference: EpochCurve, other: EpochCurve) -> str:
    """A sentence about the epochs that both curves cover. If they cross several times, it gives the last."""
    both = f"The curves of {reference.name} and {other.name}"
    start = max(reference.epochs[0], other.epochs[0])
    end = min(reference.epochs[-1], other.epochs[-1])
    if start > end:
        return f"{both} have no epochs in common."
    epochs = np.union1d(reference.epochs, other.epochs)
    epochs = epochs[(start <= epochs) & (epochs <= end)]
    gaps = np.interp(epochs, other.epochs, other.bpb) - np.interp(epochs, reference.epochs, reference.bpb)
    if not gaps.any():
        return f"{both} are the same."
    lower = other.name if gaps[-1] < 0 else reference.name
    at_the_end = f"At {end:.3g} epochs {lower} is lower by {abs(gaps[-1]):.3f} bpb."
    [changes] = np.nonzero((gaps[:-1] < 0) != (gaps[1:] < 0))
    if not len(changes):
        return f"{both} do not cross between {start:.3g} and {end:.3g} epochs. {at_the_end}"
    last = changes[-1]
    fraction = gaps[last] / (gaps[last] - gaps[last + 1])  # of the way to the next validation
    where = epochs[last] + fraction * (epochs[last + 1] - epochs[last])
    how_often = "" if len(changes) == 1 else f" {len(changes)} times, last"
    return f"{both} cross{how_often} at about {where:.3g} epochs. {at_the_end}"


def against_early_stopping(reference: list[EpochCurve], other: list[EpochCurve]) -> str:
    """A crossing may only mean that the reference has overfitted. Its lowest point in any run is the one to beat."""
    first = min(reference, key=lambda curve: curve.bpb.min())
    second = min(other, key=lambda curve: curve.bpb.min())
    outcome = "gets" if second.bpb.min() < first.bpb.min() else "never gets"
    return (
        f"The lowest point of {first.name} is {_lowest_point(first)}. "
        f"{second.name} {outcome} below that: its lowest is {_lowest_point(second)}."
    )


def _lowest_point(curve: EpochCurve) -> str:
    best = curve.bpb.argmin()
    ending = ", where its run ends" if best == len(curve.bpb) - 1 else ""
    return f"{curve.bpb[best]:.3f}, at {curve.epochs[best]:.3g} epochs{ending}"


def findings(study: Study) -> list[str]:
    """A paragraph for each pair of curves on the same text."""
    paragraphs = []
    for reference, method in study.pairs():
        if reference.varies_length or method.varies_length:
            paragraphs.append(_paragraph(reference, method))
            continue
        for configuration in method.configurations:
            same_budget = study.reference_of(configuration)
            if same_budget:
                first = replace(reference, configurations=[same_budget])
                other = replace(method, configurations=[configuration])
                paragraphs.append(_paragraph(first, other))
    return [paragraph for paragraph in paragraphs if paragraph]


def _paragraph(reference: Method, method: Method) -> str:
    """Separate runs of each length give the fairer crossing, if both have them. Otherwise it is of the longest runs."""
    reference_curves = [curve for curve in map(during_training, reference.configurations) if curve]
    method_curves = [curve for curve in map(during_training, method.configurations) if curve]
    if not reference_curves or not method_curves:
        return ""
    first = reference_curves[-1]
    other = method_curves[-1]
    if first.unique_tokens != other.unique_tokens:
        return ""
    reference_ends = at_the_ends(reference)
    method_ends = at_the_ends(method)
    if reference_ends and method_ends:
        sentences = [crossing(reference_ends, method_ends), "Those curves are of each run's last step."]
    else:
        sentences = [crossing(first, other)]
    sentences.append(against_early_stopping(reference_curves, method_curves))
    n_seeds = min(len(first.by_seed), len(other.by_seed))
    sentences.append("That is one seed." if n_seeds == 1 else f"These are means of {n_seeds} seeds.")
    for name, curve in ((reference.name, first), (method.name, other)):
        if curve.is_bound:
            sentences.append(f"The figures of {name} are upper bounds.")
    return " ".join(sentences)


def plots(study: Study) -> list[Plot]:
    """Of a method with runs of several lengths, only the longest is shown as it trains."""
    ends = [(at_the_ends(method), study.look_of(method)) for method in study.methods.values()]
    during = []
    for method in study.methods.values():
        shown = method.configurations[-1:] if method.varies_length else method.configurations
        for variant, configuration in enumerate(shown):
            during.append((during_training(configuration), study.look_of(method)._replace(variant=variant)))
    return _plots("bpb-ends", "At the end of each run", ends) + _plots("bpb-epochs", "During training", during)


def _plots(name: str, title: str, curves: list[tuple[EpochCurve | None, Look]]) -> list[Plot]:
    """One for each amount of text, since an epoch of one is not an epoch of another."""
    by_amount: dict[int | None, list[Series]] = defaultdict(list)
    for curve, look in curves:
        if curve is None:
            continue
        label = curve.name + (charts.BOUND_NOTE if curve.is_bound else "")
        dots = [point for points in curve.by_seed for point in points]
        line = [Point(*pair) for pair in zip(curve.epochs, curve.bpb, strict=True)]
        by_amount[curve.unique_tokens].append(Series(label, dots, line, look))
    result = []
    for amount, series in by_amount.items():
        full_title = f"{title}, on {units.count(amount)} unique tokens" if amount else title
        svg = charts.trends(full_title, "epochs", "validation bpb (lower is better)", series)
        result.append(Plot(f"{name}-{amount}" if amount else name, svg))
    return result
