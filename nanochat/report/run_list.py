"""What `models` shows: a row for each run, and the curves of runs' logs."""

import math
from statistics import fmean
from typing import TypedDict

import torch

from nanochat.checkpoint import best
from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.checkpoint.runs import Run
from nanochat.common import units
from nanochat.common.errors import UserError, suggest
from nanochat.evals import evaluated_model
from nanochat.model.gpt import GPT
from nanochat.objectives import OBJECTIVES
from nanochat.report import charts
from nanochat.report.charts import Point
from nanochat.report.table import Cell, Mark, Number, Table
from nanochat.train.metrics import LogLine, read_log

X_LABELS = {"step": "step", "tokens": "training tokens", "flops": "training FLOPs", "epochs": "epochs"}
DEFAULT_CURVES = ("val/bpb", "reward", "train/loss")  # the first that all the runs have
MOST_POINTS = 200  # of a curve. Of a longer one, neighbours are averaged.


class RunFacts(TypedDict):
    """An entry of `models --json`. None is what the run's files do not say."""

    name: str
    stage: str
    status: str  # "training", "stopped" or "finished"
    objective: str | None
    recipe: str | None
    depth: int | None
    parameters: int | None
    step: int  # of a stopped run, that which it would resume from
    steps: int | None
    bpb: float | None  # of the last validation up to `step`
    bpb_is_bound: bool
    best_step: int | None
    best_bpb: float | None
    disk_bytes: int


def describe(run: Run) -> RunFacts:
    """A run's row in the list: from its last checkpoint, or from its log while it trains."""
    is_training = run.is_training()
    status = "finished" if run.is_finished else "stopped"
    facts = RunFacts(
        name=run.name,
        stage=run.source,
        status="training" if is_training else status,
        objective=None,
        recipe=None,
        depth=None,
        parameters=None,
        step=run.last.step if run.last else 0,
        steps=_planned_steps(run),
        bpb=run.last.meta.get("val_bpb") if run.last else None,
        bpb_is_bound=False,
        best_step=None,
        best_bpb=None,
        disk_bytes=run.disk_bytes(),
    )
    if run.described_by:
        _add_model(facts, run.described_by)
    if is_training:  # its log is ahead of its checkpoints
        for line in read_log(run.folder):
            facts["step"] = line["step"] + ("train/dt" in line)  # a line is written after its step's update
            facts["bpb"] = line.get("val/bpb", facts["bpb"])
    latest = best.latest(run.folder)
    best_step = best.best_step(latest) if latest else None
    if latest and best_step:
        facts["best_step"] = best_step
        facts["best_bpb"] = latest.meta["loop_state"].get("best_val_bpb", latest.meta["val_bpb"])
    return facts


def _planned_steps(run: Run) -> int | None:
    if run.last and run.is_finished and not run.is_training():
        return run.last.step
    saved = run.start or run.last
    return saved.meta.get("steps") if saved else None


def _add_model(facts: RunFacts, saved: Checkpoint) -> None:
    facts["objective"] = saved.objective
    facts["bpb_is_bound"] = _is_bound(saved)
    try:
        config = saved.config
        facts["depth"] = config.n_layer
        network = GPT(config, torch.device("meta"), torch.float32)  # which takes no memory
        facts["parameters"] = sum(parameter.numel() for parameter in network.parameters())
        facts["recipe"] = evaluated_model.title(saved)
    except UserError:  # a model that this code cannot open still takes up room, and can be deleted
        return


def _is_bound(saved: Checkpoint) -> bool:
    return saved.objective in OBJECTIVES and OBJECTIVES[saved.objective].loss_is_bound


def make_table(runs: list[RunFacts]) -> Table:
    header = ["name", "stage", "objective", "depth", "parameters", "status", "step", "bpb", "best bpb", "disk"]
    notes = [f"{len(runs)} run(s) in {units.size(sum(run['disk_bytes'] for run in runs))}."]
    if any(run["bpb"] for run in runs):
        notes.append(
            "bpb is the run's own last validation, on text or for sft on conversations. ≤ marks an upper bound. "
            "To rank models, use compare."
        )
    if any(_best_cell(run) for run in runs):
        notes.append("Where an earlier step was better than the last, NAME@best loads it.")
    return Table(header, [[_row(run) for run in runs]], notes)


def _row(run: RunFacts) -> list[Cell]:
    step = str(run["step"])
    if run["steps"] and run["status"] != "finished":
        step += f" of {run['steps']} ({run['step'] / run['steps']:.0%})"
    return [
        run["name"],
        run["stage"],
        run["objective"] or "?",
        str(run["depth"] or "?"),
        units.count(run["parameters"]) if run["parameters"] else "?",
        run["status"],
        step,
        _bpb_cell(run["bpb"], run),
        _best_cell(run),
        units.size(run["disk_bytes"]),
    ]


def _bpb_cell(bpb: float | None, run: RunFacts) -> Cell:
    return Number(bpb, mark=Mark.UPPER_BOUND if run["bpb_is_bound"] else None) if bpb else ""


def _best_cell(run: RunFacts) -> str:
    if run["best_bpb"] in (None, run["bpb"]):
        return ""
    return f"{_bpb_cell(run['best_bpb'], run)} at {run['best_step']}"


# Curves


def plot(runs: list[Run], key: str | None, x_axis: str) -> str:
    """An SVG of one key of the runs' logs. Those that do not have the key yet are left out."""
    logs = {run: read_log(run.folder) for run in runs if run.described_by}
    keys = [_numeric_keys(log) for log in logs.values() if log]
    if not keys:
        raise UserError("None of these runs has logged a step yet. Wait for one.")
    key = key or next((each for each in DEFAULT_CURVES if all(each in own for own in keys)), "train/loss")
    series = {}
    for run, log in logs.items():
        assert run.described_by
        lines = [line for line in log if line.get(key) is not None and _is_plotted(line, key)]
        if key in _numeric_keys(lines):
            is_bound = key == "val/bpb" and _is_bound(run.described_by)
            name = f"{run.name} (an upper bound)" if is_bound else run.name
            series[name] = _thinned([Point(_x(line, run.described_by, x_axis), line[key]) for line in lines])
    if not series:
        raise UserError(f"These runs have logged no {key}. {suggest(key, sorted(set().union(*keys)))}")
    return charts.curves(f"{key} against {X_LABELS[x_axis]}", X_LABELS[x_axis], key, series)


def _is_plotted(line: LogLine, key: str) -> bool:
    """The validation of step 0 is so far above the rest that it would flatten them."""
    return line["step"] > 0 or key != "val/bpb"


def _numeric_keys(log: list[LogLine]) -> set[str]:
    return {
        key for line in log for key, value in line.items() if isinstance(value, int | float) and _is_plotted(line, key)
    }


def _x(line: LogLine, saved: Checkpoint, x_axis: str) -> float:
    """Tokens, FLOPs and epochs include those of a model that the run was converted from."""
    if x_axis == "step":
        return line["step"]
    meta = saved.meta
    if saved.source != "base":
        raise UserError(f"{saved.name} is not a run of pretraining. Plot it with --against=step.")
    inherited = meta.get("inherited") or {"tokens": 0, "flops": 0}
    if x_axis == "flops":
        return inherited["flops"] + line["total_training_flops"]
    if x_axis == "tokens":
        return inherited["tokens"] + line["step"] * meta["total_batch_size"]
    if "unique_tokens" not in meta:
        raise UserError(f"{saved.name} has no --unique-tokens to count epochs by. Plot it with --against=tokens.")
    tokens_served = meta["tokens_served"] + (line["step"] - meta["step"]) * meta["total_batch_size"]
    return tokens_served / meta["unique_tokens"]


def _thinned(points: list[Point]) -> list[Point]:
    size = math.ceil(len(points) / MOST_POINTS)
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [Point(fmean(point.x for point in group), fmean(point.y for point in group)) for group in groups]
