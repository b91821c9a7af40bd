"""The comparison as one HTML file that loads nothing and runs no script.

This module gathers what the page shows, and templates/report.html lays it out.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.common.invocation import Invocation
from nanochat.evals import evaluated_model, store
from nanochat.evals.paired import Z_95
from nanochat.evals.results import BaseResult, ChatResult, RecordedDecoding
from nanochat.objectives import OBJECTIVES
from nanochat.report import charts, chat_table, comparison, glossary, passes, portable, repeat, seeds, verdicts
from nanochat.report.charts import Interval, Plot, Point
from nanochat.report.glossary import Introduction
from nanochat.report.looks import Look, Looks
from nanochat.report.passes import DecodingByModel
from nanochat.report.rendering import render
from nanochat.report.table import Number, Row, Table
from nanochat.report.validations import read_validations

Provenance = Mapping[str, Any]  # as `provenance.describe` returns it
STAGES = {"base": "a base model", "sft": "a chat model", "rl": "a chat model after reinforcement learning"}


@dataclass(frozen=True)
class Contents:
    """What `compare` hands to the report. The results of chat_eval and decode_eval are looked up."""

    models: list[Checkpoint]  # those that the user named
    family: list[Checkpoint]  # the same, and the chat models made from them
    reports: dict[str, BaseResult]  # by column of the table
    samples: dict[str, list[str]]  # by model
    provenance: Provenance  # of the comparison itself
    invocation: Invocation  # likewise


class DecodingTest(NamedTuple):
    """All the results of decode_eval on one set of questions or texts."""

    name: str
    sentences: list[str]  # on what diffusion gained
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

    reports = _without_paths(contents.reports)
    names = list(reports) or [checkpoint.name for checkpoint in contents.models]
    introductions = _introductions(contents.family, reports)
    model_looks = {each.name: each.look for each in introductions}
    origins = seeds.origins(contents.family)
    sentences = verdicts.base_verdicts(reports, origins)
    sentences += verdicts.chat_verdicts(chat_columns, origins)
    return render(
        "report.html",
        title=f"Comparison of {', '.join(names)}",
        introductions=introductions,
        bpb=glossary.BPB,
        terms=glossary.TERMS,
        verdicts=sentences,
        has_diffusion=not all(glossary.is_autoregressive(model.objective) for model in contents.family),
        validation_plots=_validation_plots(contents.models, model_looks),
        seeds_table=seeds.make_table(reports, origins),
        base_table=comparison.make_table(reports) if reports else None,
        differences_plot=_differences_plot(reports, model_looks),
        chat_table=chat_table.make_table(chat_columns) if chat_columns else None,
        decoding_tests=_decoding_tests(contents.family, identities, model_looks),
        samples=contents.samples,
        training_runs=[_training_run(checkpoint) for checkpoint in contents.family if "provenance" in checkpoint.meta],
        instructions=repeat.for_comparison(contents.family, contents.invocation),
        provenance=contents.provenance,
    )


def _without_paths(reports: dict[str, BaseResult]) -> dict[str, BaseResult]:
    """A Hugging Face model's column is headed by its path, if it is a folder."""
    renamed: dict[str, BaseResult] = {}
    for name, result in reports.items():
        short = portable.last_name(name) if portable.is_path(name) else name
        is_taken = short != name and (short in reports or short in renamed)
        renamed[f"{short} ({len(renamed) + 1})" if is_taken else short] = result
    return renamed


def _introductions(family: list[Checkpoint], reports: dict[str, BaseResult]) -> list[Introduction]:
    """Of our models, and after them of those from Hugging Face."""
    found: list[Introduction] = []
    for model in family:
        detail = STAGES[model.source]
        if f"{model.name} causal" in reports:
            detail += ", scored both as a denoiser of masks and as a causal model, which reads as AR does"
        found.append(Introduction(model.name, Look(len(found)), glossary.method_of(model.objective), detail))
    our_columns = {model.name + suffix for model in family for suffix in seeds.STREAM_SUFFIXES}
    for name in reports:
        if name not in our_columns:
            found.append(Introduction(name, Look(len(found)), glossary.AR, "from Hugging Face"))
    return found


def _training_run(checkpoint: Checkpoint) -> TrainingRun:
    meta = checkpoint.meta
    settings = {**portable.Inputs().settings(meta["user_config"]), "recipe": meta["recipe"]}
    seconds = meta["loop_state"]["total_training_time"]
    return TrainingRun(checkpoint.name, meta["provenance"], seconds, json.dumps(settings, indent=1))


# Validation during training


def _validation_plots(models: list[Checkpoint], model_looks: Looks) -> list[Plot]:
    """Validation bpb against tokens, and against FLOPs."""
    by_tokens = {}
    by_flops = {}
    series_looks = {}
    for checkpoint in models:
        validations = read_validations(checkpoint)
        if not validations:
            continue
        name = checkpoint.name
        if OBJECTIVES[checkpoint.objective].loss_is_bound:
            name += charts.BOUND_NOTE
        series_looks[name] = model_looks[checkpoint.name]
        by_tokens[name] = [Point(validation.tokens, validation.bpb) for validation in validations]
        by_flops[name] = [Point(validation.flops, validation.bpb) for validation in validations]

    plots = []
    for unit, series in [("tokens", by_tokens), ("FLOPs", by_flops)]:
        if series:
            y_label = "bits per byte (lower is better)"
            svg = charts.curves(f"Validation against {unit}", f"training {unit}", y_label, series, series_looks)
            plots.append(Plot(f"bpb-{unit}", svg))
    return plots


# The tasks


def _differences_plot(results: dict[str, BaseResult], model_looks: Looks) -> Plot | None:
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
    column_looks: dict[str, Look] = {}
    for name, look in model_looks.items():
        column_looks |= {name: look, f"{name} denoiser": look, f"{name} causal": look._replace(variant=1)}
    x_label = "centred accuracy, ± 95% (right is better)"
    return Plot("differences", charts.intervals(f"Each model minus {first}", x_label, series, column_looks))


# Quality against forward passes


def _decoding_tests(family: list[Checkpoint], identities: dict[str, str], model_looks: Looks) -> list[DecodingTest]:
    """`identities` has that of each model's weights, by its name."""
    by_test: dict[str, DecodingByModel] = {}
    for name, identity in identities.items():
        for result in store.recorded(identity, "decoding"):
            by_model = by_test.setdefault(result["test"], {})
            by_model.setdefault(name, []).append(result)
    checkpoints = {model.name: model for model in family}
    tests = []
    for test, models in by_test.items():
        sentences = passes.sentences(models, checkpoints)
        tests.append(DecodingTest(test, sentences, _decoding_plots(models, model_looks), _decoding_table(test, models)))
    return tests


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


def _decoding_plots(models: DecodingByModel, model_looks: Looks) -> list[Plot]:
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
    cost = "forward passes a token (fewer is better)"
    return [
        Plot("decoding", charts.scatter("Quality against passes", cost, quality, by_passes, model_looks)),
        Plot("decoding-speed", charts.scatter("Quality against speed", speed, quality, by_speed, model_looks)),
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
