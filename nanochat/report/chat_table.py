"""The table of chat models: a row for each task, and a column for each model and decoding config."""

import math
from typing import NamedTuple

from nanochat.evals.chat import CHATCORE, CHOICE_TASKS
from nanochat.evals.paired import Z_95
from nanochat.evals.results import ChatDecoding, ChatResult, ChatTaskResult
from nanochat.report.comparison import labelled_row, recipe_rows
from nanochat.report.table import Cell, Number, Row, Table

CHOICE_BASELINE = 0.25  # the accuracy of guessing among four letters


class ProblemSet(NamedTuple):
    """A task's name is not enough to compare by, since a limit or an edited file changes its problems."""

    task: str
    n: int
    sha256: str


ResultsByProblems = dict[ProblemSet, list[ChatTaskResult | None]]


def accuracy_margin(accuracy: float, n: int) -> float:
    """Half of the 95% interval on n problems. A made-up success and failure keep it above 0 at 0% and at 100%."""
    smoothed = (accuracy * n + 1) / (n + 2)
    return Z_95 * math.sqrt(smoothed * (1 - smoothed) / n)


def group_by_problems(results: list[ChatResult]) -> ResultsByProblems:
    """For each set of problems, every model's result on it in order, or None where the model did not take it."""
    groups: ResultsByProblems = {}
    for index, result in enumerate(results):
        for name, task in result["tasks"].items():
            problems = ProblemSet(name, task["n"], task["problems_sha256"])
            group = groups.setdefault(problems, [None] * len(results))
            group[index] = task
    return groups


def make_table(columns: list[tuple[str, ChatResult]]) -> Table:
    """From (name, result) pairs. A name repeats when a model was evaluated under several decoding configs."""
    names = [name for name, _ in columns]
    results = [result for _, result in columns]
    groups = group_by_problems(results)

    settings = recipe_rows([result["recipe"] for result in results])
    settings.append(labelled_row("decoding", [_describe_decoding(result["decoding"]) for result in results]))
    settings.append(labelled_row("most tokens", [Number(result["decoding"]["max_tokens"], "d") for result in results]))
    scores = _accuracy_rows(groups)
    if any(result["chatcore"] is not None for result in results):
        settings.append(labelled_row("choices by", [result["choices"] for result in results]))
        scores.append(labelled_row("ChatCORE", map(_chatcore, results)))
    sections = [settings, scores]
    notes = ["Accuracies, ± a 95% interval. ChatCORE is the mean of five, centred so that 0 is guessing."]

    speeds = _speed_rows(groups)
    if speeds:
        sections.append(speeds)
        notes.append("Tokens a pass counts those returned: the calculator's too, and not the end token.")

    over_context = []
    for problems, tasks in groups.items():
        if any(task and task["over_context"] for task in tasks):
            over_context.append(problems.task)
    if over_context:
        notes.append(f"Some prompts are longer than the training context in: {', '.join(over_context)}.")
    return Table(["", "problems", *names], sections, notes)


def _describe_decoding(decoding: ChatDecoding) -> str:
    parts = [str(decoding.get(option)) for option in ("mode", "order") if option in decoding]
    if "threshold" in decoding:  # whose order is the last part so far
        parts[-1] += f" {decoding['threshold']:g}"
    parts += [f"{option} {decoding.get(option)}" for option in ("block", "steps", "refine") if decoding.get(option)]
    parts.append(f"t {decoding['temperature']:g}")
    if decoding["samples"] > 1:
        parts.append(f"best of {decoding['samples']}")
    if not decoding["calculator"]:
        parts.append("no calculator")
    return ", ".join(parts)


def _accuracy_rows(groups: ResultsByProblems) -> list[Row]:
    return [[problems.task, Number(problems.n, "d"), *map(_accuracy, tasks)] for problems, tasks in groups.items()]


def _accuracy(task: ChatTaskResult | None) -> Cell:
    if task is None:
        return ""
    return Number(task["accuracy"], margin=accuracy_margin(task["accuracy"], task["n"]))


def _chatcore(result: ChatResult) -> Cell:
    """The mean of five independent centred accuracies, with its margin."""
    if result["chatcore"] is None:
        return ""
    centered_margins = []
    for name in CHATCORE:
        task = result["tasks"][name]
        baseline = CHOICE_BASELINE if name in CHOICE_TASKS else 0
        centered_margins.append(accuracy_margin(task["accuracy"], task["n"]) / (1 - baseline))
    return Number(result["chatcore"], margin=math.hypot(*centered_margins) / len(CHATCORE))


def _speed_rows(groups: ResultsByProblems) -> list[Row]:
    """A row for each task whose replies are written. Multiple choice has no speed."""
    rows = []
    for problems, tasks in groups.items():
        speeds = [task["tokens_a_pass"] if task else None for task in tasks]
        if any(speed is not None for speed in speeds):
            cells: list[Cell] = ["" if speed is None else Number(speed, ".2f") for speed in speeds]
            rows.append(labelled_row(f"{problems.task}, tokens a pass", cells))
    return rows
