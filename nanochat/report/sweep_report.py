"""What a sweep found: a table with a row for each configuration, the findings in sentences, plots and the page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nanochat.evals.paired import Difference
from nanochat.report import charts, epochs, glossary, scaling, spread
from nanochat.report.charts import Plot, Point, Series
from nanochat.report.comparison import NOT_MEASURED
from nanochat.report.glossary import Introduction
from nanochat.report.looks import Look
from nanochat.report.rendering import render
from nanochat.report.repeat import Instructions
from nanochat.report.scaling import Multiplier
from nanochat.report.spread import mean_cell, range_cell
from nanochat.report.study import (
    CORE,
    LEFT_TO_RIGHT,
    LOSSES,
    VALIDATION,
    Configuration,
    Measure,
    Method,
    ScoredRun,
    Study,
    multiplier,
)
from nanochat.report.table import Cell, Mark, Number, Row, Table

LARGEST_RATIO_SHOWN = 1e4


@dataclass(frozen=True)
class SweepReport:
    name: str
    table: Table
    findings: dict[str, list[str]]  # paragraphs, under their headings
    plots: list[Plot]
    runs_table: Table
    methods: list[Introduction]

    @classmethod
    def of(cls, name: str, study: Study, failures: Sequence[str]) -> "SweepReport":
        """`failures` are the tags of the runs that have no scores."""
        findings = {
            "Failed, and left out of all figures": list(failures),
            "Which method won": verdicts(study),
            "Compute multipliers": multiplier_sentences(study),
            "Limited data": epochs.findings(study) if study.repeats_text else [],
        }
        plots = flops_plots(study) + (epochs.plots(study) if study.repeats_text else [])
        findings = {heading: paragraphs for heading, paragraphs in findings.items() if paragraphs}
        return cls(name, make_table(study), findings, plots, runs_table(study), introductions(study))

    def html(self, provenance: Mapping[str, Any], instructions: Instructions) -> str:
        return render(
            "sweep.html",
            title=f"Sweep {self.name}",
            report=self,
            bpb=glossary.BPB,
            terms=glossary.TERMS | glossary.SWEEP_TERMS,
            instructions=instructions,
            provenance=provenance,
        )


def introductions(study: Study) -> list[Introduction]:
    found = []
    for method in study.methods.values():
        objective = method.configurations[0].runs[0].result["objective"]
        found.append(Introduction(method.name, study.look_of(method), glossary.method_of(objective)))
    return found


# The tables


def make_table(study: Study) -> Table:
    """It grows downwards with the sweep, and leaves out a column that would say nothing."""
    columns = [_cells(study, configuration) for configuration in study.configurations]
    header = [name for name in columns[0] if any(cells[name] != "" for cells in columns)]
    sections = []
    for method in study.methods.values():
        of_method = [_cells(study, configuration) for configuration in method.configurations]
        sections.append([[cells[name] for name in header] for cells in of_method])
    return Table(header, sections, _notes(study, header))


def _cells(study: Study, configuration: Configuration) -> dict[str, Cell]:
    """By column."""
    runs = configuration.runs
    reference = study.reference_of(configuration)
    gap = configuration.minus(reference) if reference else None
    figures = configuration.scores(LEFT_TO_RIGHT)
    core = configuration.scores(CORE)
    bound = Mark.UPPER_BOUND if configuration.is_bound else None
    parallel = [run.result["bpb"].get("parallel") for run in runs]
    return {
        "": configuration.cell.name,
        "seeds": Number(len(runs), "d"),
        "FLOPs": Number(configuration.flops, ".2e"),
        "epochs": mean_cell([run.epochs for run in runs], ".3g") if study.repeats_text else "",
        "best at": _scored_at(runs),
        "bpb": mean_cell(figures) or NOT_MEASURED,
        "range": range_cell(figures),
        "− reference": Number(gap.value, "+.4f", margin=gap.margin) if gap else "",
        "validation": mean_cell(configuration.scores(VALIDATION), mark=bound),
        "parallel": mean_cell(parallel),
        _core_name(study): mean_cell(core),
    }


def _scored_at(runs: list[ScoredRun]) -> Cell:
    """Blank if all were scored at their last step."""
    fractions = [run.result["step"] / run.steps for run in runs]
    return mean_cell(fractions, ".0%") if min(fractions) < 1 else ""


def _core_name(study: Study) -> str:
    """It is "CORE" only for the whole of CORE's bundle."""
    return next((run.result["core"]["name"] for run in study.runs if "core" in run.result), CORE.title)


def _notes(study: Study, header: list[str]) -> list[str]:
    """What stands under the table. A column is explained only if `header` has it."""
    first = study.runs[0].result["bpb"]
    notes = [
        f"Each figure is the mean over the seeds. bpb is left to right, on {first['chain_positions']} positions of "
        "the validation text, and is exact for every objective. Validation is the objective's own loss on all "
        f"{first['tokens']} tokens, and ≤ marks an upper bound."
    ]
    if "range" in header:
        notes.append("The range is the bpb of the worst seed minus that of the best.")
    if "− reference" in header:
        references = dict.fromkeys(method.reference for method in study.methods.values())
        notes.append(
            f"The reference is {' or '.join(references)}, at the same budget, which need not mean the same FLOPs. "
            "± is a 95% interval for the seeds and "
            "the positions together. If either side has one seed, it is for the positions alone."
        )
    if "parallel" in header:
        notes.append("Parallel is the exact bpb of a draft head, which writes a block in one pass.")
    if "best at" in header or study.repeats_text:
        notes.append("Best steps and budgets are chosen on the validation text itself, which flatters them a little.")
    if "best at" in header:
        notes.append(
            "A run is scored at its best validation. Where that was before the end, `best at` says how far into the "
            "run. The FLOPs and epochs are still the whole run's."
        )
    if len({run.result["bpb"]["rows"] for run in study.runs}) > 1:
        notes.append("The contexts differ, so bpb is on different rows and cannot be compared between them.")
    return notes


def runs_table(study: Study) -> Table:
    rows: list[Row] = []
    for run in study.runs:
        bound = Mark.UPPER_BOUND if run.result["bpb"]["is_bound"] else None
        rows.append(
            [
                run.tag,
                Number(run.seed, "d"),
                f"{run.result['step']} of {run.steps}",
                Number(run.flops, ".2e"),
                mean_cell([LEFT_TO_RIGHT.read(run.result)]) or NOT_MEASURED,
                mean_cell([VALIDATION.read(run.result)], mark=bound),
            ]
        )
    return Table(["tag", "seed", "step scored", "FLOPs", "bpb", "validation"], [rows], [])


# The findings


def verdicts(study: Study) -> list[str]:
    """Each method against its reference, at the largest budget that both have, or else each at its best.

    On repeated text it is always each at its best, for there more training can make a model worse.
    """
    sentences = []
    for reference, method in study.pairs():
        shared = [each for each in method.configurations if study.reference_of(each)]
        at_its_best = not shared or reference.repeats_text or method.repeats_text
        other = method.best() if at_its_best else shared[-1]
        first = reference.best() if at_its_best else study.reference_of(other)
        gap = other.minus(first) if first else None
        if first and gap:
            sentences.append(_verdict(first, other, gap, at_its_best))
    return sentences


def _verdict(reference: Configuration, configuration: Configuration, gap: Difference, each_at_its_best: bool) -> str:
    measure = "In left-to-right bpb" + (", each at its best" if each_at_its_best else "")
    first = reference.cell.name
    other = configuration.cell.name
    seeds = {first: len(reference.runs), other: len(configuration.runs)}
    sentence = spread.verdict(measure, seeds, Difference(-gap.value, gap.margin))  # a lower bpb is better
    ratio = configuration.flops / reference.flops
    if abs(ratio - 1) > 0.02:  # more than the rounding to whole steps
        sentence += f" {other} had {ratio:.2f} times the training FLOPs of {first}."
    return sentence


def multiplier_sentences(study: Study) -> list[str]:
    sentences = []
    for reference, method in study.pairs():
        for measure in LOSSES:
            if reference.has_series(measure) and method.has_series(measure):
                sentences.append(_multiplier_sentence(reference, method, measure))
    return sentences


def _multiplier_sentence(reference: Method, method: Method, measure: Measure) -> str:
    """The compute multiplier in words, with any reason to doubt it, or else why there is none."""
    found = multiplier(reference, method, measure)
    opening = f"By {measure.title}"
    if measure is VALIDATION and method.configurations[0].is_bound:
        opening += ", which for it is an upper bound"
    if found is None:
        return (
            f"{opening}, {method.name} has no multiplier. That needs a loss that falls with each larger budget, for it "
            f"and for {reference.name}, and a seed of each that has a run at every budget."
        )
    sentences = [
        f"{opening}, {method.name} needs {_ratio(found['value'])} times the FLOPs of {reference.name} to reach "
        f"{found['bpb']:.3f} ({_describe_interval(found)})."
    ]
    if found["extrapolated"]:
        ahead = reference if found["value"] > 1 else method
        sentences.append(
            f"This is an extrapolation, whose error is not in any interval: {ahead.name} is better than that even at "
            "its smallest budget. Add a smaller budget or a larger one."
        )
    if min(reference.n_budgets, method.n_budgets) == scaling.FEWEST_BUDGETS:
        sentences.append("Two budgets give only a straight line, and a real curve bends.")
    return " ".join(sentences)


def _describe_interval(found: Multiplier) -> str:
    if found["interval"] is None:
        return "one seed, so no interval"
    low, high = found["interval"]
    return f"95% interval: {_ratio(low)} to {_ratio(high)}"


def _ratio(value: float) -> str:
    if value > LARGEST_RATIO_SHOWN:
        return f"over {LARGEST_RATIO_SHOWN:.0f}"
    if value < 1 / LARGEST_RATIO_SHOWN:
        return f"under {1 / LARGEST_RATIO_SHOWN}"
    return f"{value:.2f}" if 0.1 <= value < 10 else np.format_float_positional(value, 2, fractional=False, trim="-")


# The plots


def flops_plots(study: Study) -> list[Plot]:
    """A dot for each run. The losses have their fitted curves, and CORE has a line through the means."""
    if all(method.n_budgets == 1 for method in study.methods.values()):
        return []
    plots = []
    for measure in (*LOSSES, CORE):
        series = [_series(method, measure, study.look_of(method)) for method in study.methods.values()]
        if not any(each.dots for each in series):
            continue
        title = _core_name(study) if measure is CORE else measure.title
        y_label = f"{title} ({'higher' if measure is CORE else 'lower'} is better)"
        svg = charts.trends(f"{title[0].upper()}{title[1:]} against FLOPs", "training FLOPs", y_label, series)
        plots.append(Plot(f"{measure.key.replace('_', '-')}-flops", svg))
    return plots


def _series(method: Method, measure: Measure, look: Look) -> Series:
    dots = [Point(*each) for observations in method.observations(measure).values() for each in observations]
    is_bound = measure is VALIDATION and method.configurations[0].is_bound
    name = method.name + (charts.BOUND_NOTE if is_bound else "")
    curves = [] if measure is CORE else method.curves(measure)
    if curves:
        budgets = np.geomspace(curves[0].fewest_flops, curves[0].most_flops, 40)
        line = [Point(flops, float(np.mean([curve.loss(flops) for curve in curves]))) for flops in budgets]
    else:
        scored = [each for each in method.configurations if each.scores(measure)]
        line = [Point(each.flops, float(np.mean(each.scores(measure)))) for each in scored]
    return Series(name, dots, line, look)
