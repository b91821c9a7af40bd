"""The table of base models: a column for each model, a row for each figure, and the notes needed to read them.

A model may lack any figure. A Hugging Face model has no bpb, and an objective without scoring has neither tasks nor a
left-to-right bpb. Such a model keeps its column.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from nanochat.common import units
from nanochat.evals import paired
from nanochat.evals.bpb import PositionBits
from nanochat.evals.bundle import Bundle
from nanochat.evals.results import BaseResult, BpbResult, CoreResult, PairedDifference, TaskResult
from nanochat.report import conversions, overfitting
from nanochat.report.table import Cell, Mark, Number, Row, Table, spreadsheet_safe

UNKNOWN = "?"
NOT_MEASURED = "n/a"
MOSTLY_DISTINCT = 0.9  # with a smaller fraction of distinct validation tokens, the table warns of repeats


def core_results(results: dict[str, BaseResult]) -> dict[str, CoreResult]:
    """Of the models that were scored on the tasks. The first of them is the one that the others are compared with."""
    return {name: result["core"] for name, result in results.items() if "core" in result}


def add_differences(bundle: Bundle, results: dict[str, BaseResult], correct: list[list[np.ndarray]]) -> None:
    """Give each model its count of wins and, after the first, its paired differences from the first.

    `correct[model][task]` has a 1 or a 0 for each item. A model that was not scored on the tasks is passed over.
    """
    cores = list(core_results(results).values())
    if not cores:
        return
    scored = [items for result, items in zip(results.values(), correct, strict=True) if "core" in result]

    accuracies = np.array([[items.mean() for items in tasks] for tasks in scored])  # (models, tasks)
    is_best = accuracies == accuracies.max(axis=0)
    is_sole_best = is_best & (is_best.sum(axis=0) == 1)
    for core, wins in zip(cores, is_sole_best.sum(axis=1), strict=True):
        core["wins"] = int(wins)

    for core, items in zip(cores[1:], scored[1:], strict=True):
        per_task, overall = paired.differences(bundle.tasks, scored[0], items)
        core["difference"] = PairedDifference(value=overall.value, margin=overall.margin)
        for task, gap in zip(bundle.tasks, per_task, strict=True):
            core["tasks"][task.label]["difference"] = PairedDifference(value=gap.value, margin=gap.margin)


def bpb_reference(results: dict[str, BaseResult]) -> str | None:
    """The first model that has a left-to-right bpb."""
    names = (name for name, result in results.items() if "bpb" in result and result["bpb"]["chain"] is not None)
    return next(names, None)


def add_bpb_differences(results: dict[str, BaseResult], positions: dict[str, PositionBits | None]) -> None:
    """Give each model that was scored on the reference's rows its paired difference in left-to-right bpb."""
    scored = {name: bits for name, bits in positions.items() if bits is not None}
    first = bpb_reference(results)
    if first is None:
        return
    for name, bits in scored.items():
        result = results[name]["bpb"]
        if name != first and result["rows"] == results[first]["bpb"]["rows"]:
            gap = bits.minus(scored[first])
            result["difference"] = PairedDifference(value=gap.value, margin=paired.Z_95 * gap.standard_error)


def make_table(results: dict[str, BaseResult], with_differences: bool = True) -> Table:
    """The columns are the row's name, its count of items, each model, and each model's difference from the first."""
    models = list(results.values())
    scored_names = list(core_results(results))
    reference = bpb_reference(results) if with_differences else None
    with_differences = with_differences and len(scored_names) > 1

    header = ["", "items", *(overfitting.marked(name, result) for name, result in results.items())]
    if with_differences:
        header += [f"{name} − {scored_names[0]}" for name in scored_names[1:]]

    sections = [_training_rows(models)]
    notes = []
    if any("bpb" in model for model in models):
        sections.append(_bpb_rows(models, reference))
        notes = _bpb_notes(models)
    if scored_names:
        sections.append(_task_rows(models, with_differences))
        sections.append(_total_rows(models, with_differences))
        notes = _task_notes(models, with_differences) + notes

    for section in sections:
        for row in section:
            row += [""] * (len(header) - len(row))  # only scores have differences
    return Table(header, sections, overfitting.notes(results) + conversions.notes(results) + notes)


def table_of_one(name: str, result: BaseResult) -> Table:
    """One model's table, without any differences from a comparison that it was in. A block model has two columns."""
    streams = {name: result}
    if "causal" in result:
        streams = {f"{name} denoiser": result, f"{name} causal": result["causal"]}
    return make_table(streams, with_differences=False)


def core_csv(core: CoreResult) -> str:
    """One model's tasks, in nanochat's fixed-width CSV."""

    def line(label: str, accuracy: str, centered: str) -> str:
        label = spreadsheet_safe(re.sub(r'[,"]', " ", label))  # this form has no quoting
        return f"{label:<35}, {accuracy:<10}, {centered:<10}\n"

    lines = [line("Task", "Accuracy", "Centered")]
    for label, task in core["tasks"].items():
        lines.append(line(label, f"{task['accuracy']:.6f}", f"{task['centered']:.6f}"))
    lines.append(line(core["name"], "", f"{core['score']:.6f}"))
    return "".join(lines)


def labelled_row(label: str, cells: Iterable[Cell]) -> Row:
    """A row that has no count of items."""
    return [label, "", *cells]


# What went into each model


def recipe_rows(recipes: Sequence[str]) -> list[Row]:
    """A row for each comma-separated part of the recipes, which keeps the columns narrow."""
    parts_by_model = [recipe.split(", ") for recipe in recipes]
    first_parts, *later_parts = itertools.zip_longest(*parts_by_model, fillvalue="")
    return [labelled_row("recipe", first_parts), *(labelled_row("with", parts) for parts in later_parts)]


def _training_rows(models: list[BaseResult]) -> list[Row]:
    """Each model's recipe and budget, and the method by which it was scored."""
    rows = recipe_rows([model["recipe"] for model in models])
    if any(model.get("is_chat") for model in models):
        rows.append(labelled_row("kind", ["chat model" if model.get("is_chat") else "base model" for model in models]))
    rows.append(labelled_row("tokens", map(_tokens, models)))
    rows.append(labelled_row("epochs", map(_epochs, models)))
    rows.append(labelled_row("training FLOPs", map(_training_flops, models)))
    if any(model.get("inherited_flops") for model in models):
        rows.append(labelled_row("of them inherited", map(_inherited_flops, models)))
    rows.append(labelled_row("of them next-token", map(_next_token_fraction, models)))
    if any("conversion" in model for model in models):
        rows += _conversion_rows(models)
    rows.append(labelled_row("context", [Number(model["context"], "d") for model in models]))
    if any("core" in model for model in models):
        rows.append(labelled_row("scoring", _core_cells(models, lambda core: core["method"])))
    return rows


def _tokens(model: BaseResult) -> Cell:
    tokens = model.get("tokens")
    return Number(tokens, ".0f", abbreviation=units.count(tokens)) if tokens else UNKNOWN


def _epochs(model: BaseResult) -> Cell:
    epochs = model.get("epochs")
    if epochs is not None:
        return Number(epochs, ".3g")
    begun = model.get("epochs_begun")
    return Number(begun, "d", mark=Mark.UPPER_BOUND) if begun else UNKNOWN


def _training_flops(model: BaseResult) -> Cell:
    flops = model.get("training_flops")
    return Number(flops, ".2e") if flops else UNKNOWN


def _inherited_flops(model: BaseResult) -> Cell:
    return Number(model.get("inherited_flops", 0), ".2e") if model.get("training_flops") else UNKNOWN


def _conversion_rows(models: list[BaseResult]) -> list[Row]:
    """What each run added to its parent, which is known even where the totals are not."""
    tokens: list[Cell] = []
    flops: list[Cell] = []
    for model in models:
        own = model.get("conversion")
        tokens.append(Number(own["tokens"], ".0f", abbreviation=units.count(own["tokens"])) if own else "")
        flops.append(Number(own["flops"], ".2e") if own else "")
    return [labelled_row("tokens since the parent", tokens), labelled_row("FLOPs since the parent", flops)]


def _next_token_fraction(model: BaseResult) -> Cell:
    fraction = model.get("ar_share")
    return UNKNOWN if fraction is None else Number(fraction, ".0%")


def _causal_fraction(result: BpbResult | CoreResult) -> Cell:
    """Of the scored tokens, those that a block model's denoiser left to its clean stream. Blank for other models."""
    return Number(result["causal_share"], ".0%") if result["causal_share"] else ""


# Bits per byte


def _bpb_rows(models: list[BaseResult], reference: str | None) -> list[Row]:
    """Validation, left-to-right and unigram bpb, as docs/evaluation.md defines them, and any gaps to `reference`."""

    def row(label: str, cell: Callable[[BpbResult], Cell]) -> Row:
        return labelled_row(label, [cell(model["bpb"]) if "bpb" in model else NOT_MEASURED for model in models])

    rows = [
        row("validation bpb", lambda bpb: Number(bpb["val"], mark=Mark.UPPER_BOUND if bpb["is_bound"] else None)),
        row("left-to-right bpb", lambda bpb: _estimate(bpb["chain"], bpb["chain_standard_error"])),
        row("the same, 4 tokens a pass", lambda bpb: _estimate(bpb["chain_4"], bpb["chain_4_standard_error"])),
    ]
    if any("parallel" in model["bpb"] for model in models if "bpb" in model):
        rows.append(
            row("exact bpb, one pass a block", lambda bpb: Number(bpb["parallel"]) if "parallel" in bpb else "")
        )
    if reference and any("difference" in model["bpb"] for model in models if "bpb" in model):
        rows.append(row(f"left-to-right − {reference}", lambda bpb: _difference(bpb) if "difference" in bpb else ""))
    if any(model["bpb"]["causal_share"] for model in models if "bpb" in model):
        rows.append(row("bpb tokens by the clean stream", _causal_fraction))
    rows.append(row("unigram bpb", lambda bpb: Number(bpb["unigram"])))
    return rows


def _estimate(value: float | None, standard_error: float | None) -> Cell:
    if value is None or standard_error is None:
        return NOT_MEASURED
    return Number(value, margin=paired.Z_95 * standard_error)


def _bpb_notes(models: list[BaseResult]) -> list[str]:
    """What bpb was measured on, and any reason to distrust it."""
    measured = [model["bpb"] for model in models if "bpb" in model]
    first = measured[0]
    notes = [
        f"bpb is on {units.count(first['tokens'])} validation tokens ({first['ranks']} rank(s), seed {first['seed']}). "
        f"≤ marks an upper bound. Left-to-right bpb is on {first['chain_positions']} of them, ± a 95% interval. "
        "Its differences are paired by position."
    ]
    if first["distinct_share"] < MOSTLY_DISTINCT:
        notes.append(
            f"Only about {first['distinct_share']:.0%} of those tokens are not repeats, so the text says less than "
            "its size and the intervals suggest."
        )
    if any(bpb["rows"] != first["rows"] for bpb in measured):
        notes.append(
            "The contexts or tokenizers differ, so bpb is on different rows and cannot be compared between them."
        )
    return notes


# The tasks


def _cores(models: list[BaseResult]) -> list[CoreResult]:
    return [model["core"] for model in models if "core" in model]


def _core_cells(models: list[BaseResult], cell: Callable[[CoreResult], Cell]) -> list[Cell]:
    return [cell(model["core"]) if "core" in model else NOT_MEASURED for model in models]


def _task_score(task: TaskResult) -> Number:
    return Number(task["centered"], mark=Mark.OVER_CONTEXT if task["over_context"] else None)


def _difference(result: TaskResult | CoreResult | BpbResult) -> Number:
    difference = result["difference"]
    return Number(difference["value"], "+.4f", margin=difference["margin"])


def _task_rows(models: list[BaseResult], with_differences: bool) -> list[Row]:
    first, *others = _cores(models)
    rows = []
    for label, task in first["tasks"].items():
        row: Row = [label, Number(task["n"], "d")]
        for model in models:
            row.append(_task_score(model["core"]["tasks"][label]) if "core" in model else NOT_MEASURED)
        if with_differences:
            row += [_difference(core["tasks"][label]) for core in others]
        rows.append(row)
    return rows


def _total_rows(models: list[BaseResult], with_differences: bool) -> list[Row]:
    """The mean over the tasks, and the other figures that sum them up."""
    cores = _cores(models)
    n_items = sum(task["n"] for task in cores[0]["tasks"].values())
    mean_row: Row = [cores[0]["name"], Number(n_items, "d")]
    mean_row += _core_cells(models, lambda core: Number(core["score"]))
    if with_differences:
        mean_row += [_difference(core) for core in cores[1:]]

    rows = [mean_row]
    if any(core["causal_share"] for core in cores):
        rows.append(labelled_row("task tokens by the clean stream", _core_cells(models, _causal_fraction)))
    if with_differences:
        rows.append(labelled_row("tasks won", _core_cells(models, lambda core: Number(core["wins"], "d"))))
    return rows


def _task_notes(models: list[BaseResult], with_differences: bool) -> list[str]:
    """How to read the scores, their differences and their marks."""
    cores = _cores(models)
    notes = ["Scores are centred accuracies: 0 is guessing, 1 is perfect."]
    if any(core["causal_share"] for core in cores):
        notes.append("A block's first token comes from the clean stream. That share is the mean over the tasks.")
    if with_differences:
        notes.append(
            "A difference is paired by item, with a 95% interval for the choice of items (not of training seeds). "
            "A tied task is won by no one."
        )
    if any(task["over_context"] for core in cores for task in core["tasks"].values()):
        notes.append("* Some of this task's prompts are longer than the context that the model was trained on.")
    notes.append(f"Baselines: the bundle's eval_meta_data.csv, SHA-256 {cores[0]['baselines_sha256'][:12]}.")
    return notes
