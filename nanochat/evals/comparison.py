"""What the comparison table says: tasks as rows, models as columns, and the notes needed to read it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nanochat import units
from nanochat.evals import bpb, paired
from nanochat.evals.bundle import Bundle
from nanochat.evals.table import Table

Report = dict[str, Any]  # as Evaluation.run returns it


def add_differences(bundle: Bundle, reports: dict[str, Report], correct: list[list[np.ndarray]]) -> None:
    """Give each report its count of wins and, after the first, its paired differences from the first."""
    accuracies = np.array([[task.mean() for task in model] for model in correct])  # (models, tasks)
    best = accuracies == accuracies.max(0)
    for i, report in enumerate(reports.values()):
        report["core"]["wins"] = int((best[i] & (best.sum(0) == 1)).sum())
        if i > 0:
            per_task, overall = paired.differences(bundle.tasks, correct[0], correct[i])
            report["core"]["difference"] = overall._asdict()
            for task, difference in zip(bundle.tasks, per_task, strict=True):
                report["core"]["tasks"][task.label]["difference"] = difference._asdict()


def _epochs(report: Report) -> str:
    if report.get("epochs") is not None:
        return f"{report['epochs']:.3g}"
    return f"≤ {report['epochs_begun']}" if report.get("epochs_begun") else "?"


def make_table(bundle: Bundle, reports: dict[str, Report]) -> Table:
    first, *others = reports
    models = list(reports.values())

    def row(label: str, cell: Callable[[Report], str]) -> list[str]:
        return [label, "", *map(cell, models), *[""] * len(others)]

    def bpb_row(label: str, cell: Callable[[Report], str]) -> list[str]:
        return row(label, lambda report: cell(report["bpb"]) if "bpb" in report else "n/a")

    def score_row(label: str, items: int, key: str, results: list[Report]) -> list[str]:
        scores = [f"{result[key]:.4f}{'*' if result.get('over_context') else ''}" for result in results]
        gaps = ["{value:+.4f} ± {margin:.4f}".format(**result["difference"]) for result in results[1:]]
        return [label, str(items), *scores, *gaps]

    heading = [
        row("recipe", lambda r: r["recipe"]),
        row("tokens", lambda r: units.count(r["tokens"]) if r.get("tokens") else "?"),
        row("epochs", _epochs),
        row("training FLOPs", lambda r: f"{r['training_flops']:.2e}" if r.get("training_flops") else "?"),
        row("context", lambda r: str(r["context"])),
        row("scoring", lambda r: r["core"]["method"]),
    ]
    losses = [
        bpb_row("validation bpb", lambda b: bpb.show(b["val"], b["is_bound"])),
        bpb_row("left-to-right bpb", lambda b: f"{b['chain']:.4f} ± {b['chain_standard_error']:.4f}"),
        bpb_row("unigram bpb", lambda b: f"{b['unigram']:.4f}"),
    ]
    results = {task.label: [r["core"]["tasks"][task.label] for r in models] for task in bundle.tasks}
    tasks = [score_row(label, cells[0]["n"], "centered", cells) for label, cells in results.items()]
    items = sum(cells[0]["n"] for cells in results.values())
    totals = [score_row(bundle.score_name, items, "score", [r["core"] for r in models])]
    totals += [row("tasks won", lambda r: str(r["core"]["wins"]))] if others else []

    notes = ["Scores are centred accuracies: 0 is guessing, 1 is perfect."]
    if others:
        notes.append(
            "A difference is paired by item, with a 95% interval for the choice of items (not of training seeds). "
            "A tied task is won by no one."
        )
    if any(cell["over_context"] for cells in results.values() for cell in cells):
        notes.append("* Some of this task's prompts are longer than the context that the model was trained on.")
    measured = [r for r in models if "bpb" in r]
    if measured:
        how = measured[0]["bpb"]
        notes.append(
            f"bpb is on {units.count(how['tokens'])} validation tokens ({how['ranks']} rank(s), seed {how['seed']}). "
            f"≤ marks an upper bound. Left-to-right bpb is on {how['chain_positions']} of them, ± one standard error."
        )
        if how["distinct_share"] < 0.9:
            notes.append(
                f"Only about {how['distinct_share']:.0%} of those tokens are not repeats, so the text says less than "
                "its size and the standard errors suggest."
            )
    if len({r["context"] for r in measured}) > 1:
        notes.append("The contexts differ, so bpb is on different rows and cannot be compared between them.")
    notes.append(f"Baselines: the bundle's eval_meta_data.csv, SHA-256 {bundle.baselines_sha256[:12]}.")
    header = ["", "items", *reports, *(f"{name} − {first}" for name in others)]
    return Table(header, [heading, *([losses] if measured else []), tasks, totals], notes)
