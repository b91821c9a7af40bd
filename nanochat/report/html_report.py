"""The comparison as one HTML file that loads nothing and runs no script.

This module gathers what the page shows, and templates/report.html lays it out.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.evals import evaluated_model, store
from nanochat.evals.paired import Z_95
from nanochat.evals.results import BaseResult, ChatResult, RecordedDecoding
from nanochat.objectives import OBJECTIVES
from nanochat.report import charts, chat_table, comparison, seeds, verdicts
from nanochat.report.charts import Interval, Plot, Point
from nanochat.report.rendering import render
from nanochat.report.table import Number, Row, Table
from nanochat.report.validations import read_validations

Provenance = Mapping[str, Any]  # as `provenance.describe` returns it
DecodingByModel = dict[str, list[RecordedDecoding]]


@dataclass(frozen=True)
class Contents:
    """What `compare` hands to the report. The results of chat_eval and decode_eval are looked up."""

    models: list[Checkpoint]  # those that the user named
    family: list[Checkpoint]  # the same, and the chat models made from them
    reports: dict[str, BaseResult]  # by column of the table
    table: Table | None
    samples: dict[str, list[str]]  # by model
    provenance: Provenance  # of the comparison itself


class DecodingTest(NamedTuple):
    """All the results of decode_eval on one set of questions or texts."""

    plots: list[Plot]
    table: Table


class TrainingRun(NamedTuple):
    name: str
    provenance: Provenance
    seconds: float
    settings: str  # JSON


def html(contents: Contents) -> str:
    """The whole page. A section with nothing to show is left out."""
    identities = {checkpoint.name: evaluated_model.identity(checkpoint) for checkpoint in contents.family}
    chat_columns: list[tuple[str, ChatResult]] = []
    for name, identity in identities.items():
        chat_columns += [(name, result) for result in store.recorded(identity, "chat")]

    names = list(contents.reports) or [checkpoint.name for checkpoint in contents.models]
    origins = seeds.origins(contents.family)
    sentences = verdicts.base_verdicts(contents.reports, origins)
    sentences += verdicts.chat_verdicts(chat_columns, origins)
    return render(
        "report.html",
        title=f"Comparison of {', '.join(names)}",
        verdicts=sentences,
        validation_plots=_validation_plots(contents.models),
        seeds_table=seeds.make_table(contents.reports, origins),
        base_table=contents.table,
        differences_plot=_differences_plot(contents.reports),
        chat_table=chat_table.make_table(chat_columns) if chat_columns else None,
        decoding_tests=_decoding_tests(identities),
        samples=contents.samples,
        training_runs=[_training_run(checkpoint) for checkpoint in contents.family if "provenance" in checkpoint.meta],
        provenance=contents.provenance,
    )


def _training_run(checkpoint: Checkpoint) -> TrainingRun:
    meta = checkpoint.meta
    settings = {**meta["user_config"], "recipe": meta["recipe"]}
    seconds = meta["loop_state"]["total_training_time"]
    return TrainingRun(checkpoint.name, meta["provenance"], seconds, json.dumps(settings, indent=1))


# Validation during training


def _validation_plots(models: list[Checkpoint]) -> list[Plot]:
    """Validation bpb against tokens, and against FLOPs."""
    by_tokens = {}
    by_flops = {}
    for checkpoint in models:
        validations = read_validations(checkpoint)
        if not validations:
            continue
        name = checkpoint.name
        if OBJECTIVES[checkpoint.objective].loss_is_bound:
            name += charts.BOUND_NOTE
        by_tokens[name] = [Point(validation.tokens, validation.bpb) for validation in validations]
        by_flops[name] = [Point(validation.flops, validation.bpb) for validation in validations]

    plots = []
    for unit, series in [("tokens", by_tokens), ("FLOPs", by_flops)]:
        if series:
            svg = charts.curves(f"Validation against {unit}", f"training {unit}", "bpb (lower is better)", series)
            plots.append(Plot(f"bpb-{unit}", svg))
    return plots


# The tasks


def _differences_plot(results: dict[str, BaseResult]) -> Plot | None:
    """Each model's paired difference from the first, on each task and on their mean."""
    cores = comparison.core_results(results)
    if len(cores) < 2:
        return None
    first, *others = cores
    series = {}
    for name in others:
        core = cores[name]
        differences = {label: task["difference"] for label, task in core["tasks"].items()}
        differences[core["name"]] = core["difference"]
        series[name] = {label: Interval(gap["value"], gap["margin"]) for label, gap in differences.items()}
    x_label = "centred accuracy, with 95% intervals (right is better)"
    return Plot("differences", charts.intervals(f"Each model minus {first}", x_label, series))


# Quality against forward passes


def _decoding_tests(identities: dict[str, str]) -> list[DecodingTest]:
    """From the identity of each model's weights, by its name."""
    by_test: dict[str, DecodingByModel] = {}
    for name, identity in identities.items():
        for result in store.recorded(identity, "decoding"):
            by_model = by_test.setdefault(result["test"], {})
            by_model.setdefault(name, []).append(result)
    return [DecodingTest(_decoding_plots(models), _decoding_table(test, models)) for test, models in by_test.items()]


def _is_judged(models: DecodingByModel) -> bool:
    """Whether a judge scored the texts. Otherwise, replies had to be exactly right."""
    return any("perplexity" in result for results in models.values() for result in results)


def _decoding_point(x: float, result: RecordedDecoding, label: str) -> Point:
    if "perplexity" in result:
        return Point(x, result["perplexity"], Z_95 * result["perplexity_standard_error"], label)
    return Point(x, result["accuracy"], label=label)


def _speed_label(result: RecordedDecoding, with_batch_size: bool) -> str:
    """With the entropy, for repetitive text gets a good perplexity."""
    parts = [result["way"]]
    if "entropy" in result:
        parts.append(f"entropy {result['entropy']:.2f}")
    if with_batch_size:
        parts.append(f"{result['batch_size']} at once")
    return ", ".join(parts)


def _decoding_plots(models: DecodingByModel) -> list[Plot]:
    """Quality against forward passes, and against speed. A model that wrote no token at all has neither."""
    written = {name: [each for each in results if each["tokens_a_pass"] > 0] for name, results in models.items()}
    batch_sizes = {result["batch_size"] for results in written.values() for result in results}
    if not batch_sizes:
        return []
    batches_differ = len(batch_sizes) > 1
    by_passes = {}
    by_speed = {}
    for name, results in written.items():
        by_passes[name] = [_decoding_point(1 / each["tokens_a_pass"], each, each["way"]) for each in results]
        by_speed[name] = [
            _decoding_point(each["tokens_a_second"], each, _speed_label(each, batches_differ)) for each in results
        ]
    quality = "perplexity (lower is better)" if _is_judged(models) else "fraction exactly right"
    speed = "tokens a second" if batches_differ else f"tokens a second, {min(batch_sizes)} text(s) at once"
    return [
        Plot("decoding", charts.scatter("Quality against passes", "forward passes a token", quality, by_passes)),
        Plot("decoding-speed", charts.scatter("Quality against speed", speed, quality, by_speed)),
    ]


def _decoding_row(name: str, result: RecordedDecoding) -> Row:
    row: Row = [f"{name}, {result['way']}", Number(result["tokens_a_pass"], ".3f")]
    if "perplexity" in result:
        row.append(Number(result["perplexity"], ".3f", margin=Z_95 * result["perplexity_standard_error"]))
        row.append(Number(result["entropy"], ".3f"))
    else:
        row.append(Number(result["accuracy"], ".3f"))
    return row


def _decoding_table(test: str, models: DecodingByModel) -> Table:
    header = ["", "tokens a pass"]
    notes = [f"Test: {test}."]
    if _is_judged(models):
        header += ["perplexity", "entropy"]
        notes.append("± is a 95% interval. Low entropy is repetitive text, which perplexity alone would reward.")
    else:
        header.append("accuracy")
    sections = [[_decoding_row(name, result) for result in results] for name, results in models.items()]
    return Table(header, sections, notes)
