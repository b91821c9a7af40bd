"""Running a sweep: train what is not finished, score every model, and write the report.

Its own files are in sweeps/NAME in the base directory. Its runs are ordinary ones, in base_checkpoints.
"""

import json
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from filelock import FileLock, Timeout

from nanochat.checkpoint import best, catalog
from nanochat.checkpoint.checkpoint import Checkpoint, tag_dir
from nanochat.common import units
from nanochat.common.errors import UserError
from nanochat.common.files import base_dir, write_text
from nanochat.common.flags import config_flags
from nanochat.evals.bpb import PositionBits
from nanochat.evals.results import BaseResult
from nanochat.pipeline import budget, processes, sweep_plan
from nanochat.pipeline.sweep_plan import PlannedRun, SweepPlan
from nanochat.pipeline.sweep_processes import Ended, Lane, LoggedCommand, run_side_by_side, split_machine
from nanochat.report import study
from nanochat.report.repeat import Instructions
from nanochat.report.scaling import Multiplier
from nanochat.report.study import ScoredRun, Study
from nanochat.report.sweep_report import SweepReport
from nanochat.report.validations import read_validations

SHOWN_LOG_LINES = 3  # of a command that failed


class ModelScores(TypedDict):
    """What scripts/sweep_eval.py writes for each model."""

    result: BaseResult
    positions: PositionBits | None  # behind its left-to-right bpb; JSON turns it into a list


class RunRecord(TypedDict):
    tag: str
    objective: str
    seed: int
    flags: dict[str, Any]  # those that the sweep varied, or gave to the objective
    method: str
    training_flops: float  # of the whole run
    bpb: float | None  # left to right. None in a dry run, for a failed run and for an objective without scoring.
    val_bpb: float | None
    core: float | None
    step: int | None  # that was scored: the best by validation, or the last


class MultiplierRecord(Multiplier):
    method: str
    reference: str
    measure: str  # "bpb" or "val_bpb"


class SweepRecord(TypedDict):
    """What --json writes."""

    runs: list[RunRecord]
    failed: list[str]  # tags
    multipliers: list[MultiplierRecord]
    hours: NotRequired[float]  # this and the next are a dry run's estimates
    disk_gb: NotRequired[float]


def folder_of(name: str) -> Path:
    return base_dir() / "sweeps" / name


def print_plan(name: str, sweep: SweepPlan) -> None:
    machine = sweep.setup.machine
    if machine.kind == "cuda":
        hardware = f"{sweep.setup.ranks} x {machine.name}" + ("" if machine.is_here else ", not on this machine")
    else:
        hardware = f"the {machine.name.upper()}, {sweep.lanes} at a time"
    vocab_size = sweep.runs[0].plan.config.vocab_size
    print(f"Sweep {name}, in {base_dir()}\n{len(sweep.runs)} run(s) with a vocabulary of {vocab_size}, on {hardware}\n")
    print(sweep_plan.describe_cost(sweep), flush=True)


def run(name: str, sweep: SweepPlan) -> list[ScoredRun]:
    """Returns the runs that were trained and scored. Any other has failed, and its cause has been printed."""
    _check_machine(sweep)
    folder = folder_of(name)
    with _sole_sweep(folder), processes.unwinding_on_signals():
        for stage in sweep.inputs:
            if not stage.done:
                print(f"\n== {stage.title}", flush=True)
                processes.run_stage(stage)
        failed = _train(sweep, folder)
        return _score(sweep, [run for run in sweep.runs if run.grid.tag not in failed], folder)


def _check_machine(sweep: SweepPlan) -> None:
    request = sweep.setup.request
    if not sweep_plan.has_text() or sweep.setup.tokenizer is None:
        config = shlex.join(config_flags(request.config, request.assignments("dataset", "tok_train")))
        commands = [] if sweep_plan.has_text() else [f"nanochat dataset {config or '-n 8'}  # or data_import FILE..."]
        commands += [] if sweep.setup.tokenizer else [f"nanochat tok_train {config}"]
        raise UserError(
            f"A sweep needs text and a tokenizer in {base_dir()}. Set NANOCHAT_BASE_DIR to a folder that has them, "
            "or make them:\n  " + "\n  ".join(commands)
        )
    budget.check_disk(sweep.disk())


@contextmanager
def _sole_sweep(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "sweep.lock").acquire(blocking=False)
    except Timeout as error:
        raise UserError(
            f"The sweep {folder.name} is running already. Wait for it, or choose another --name."
        ) from error
    with lock:
        yield


def _train(sweep: SweepPlan, folder: Path) -> set[str]:
    """The large runs one after another, and then the small ones side by side. Returns the tags of those that failed."""
    whole_machine: list[Lane] = [{}]
    phases = [
        (sweep.to_train(under_torchrun=True), whole_machine),
        (sweep.to_train(under_torchrun=False), split_machine(sweep.setup.machine, sweep.lanes)),
    ]
    # The estimated work of each run that is left. The time left goes by how long the work so far has taken.
    work_left = {run.grid.tag: run.ranks * run.stage.seconds for runs, _ in phases for run in runs}
    n_runs = len(work_left)
    all_work = sum(work_left.values())
    if n_runs:
        print(f"\n== Train {n_runs} run(s), with their output in {folder / 'logs'}", flush=True)
    started = time.perf_counter()
    failed = set()
    for runs, lanes in phases:
        commands = [
            LoggedCommand(run.grid.tag, run.stage.command, folder / "logs" / f"{run.grid.tag}.log") for run in runs
        ]
        for ended in run_side_by_side(commands, lanes):
            del work_left[ended.logged.name]
            if ended.status != 0:
                failed.add(ended.logged.name)
            left = sum(work_left.values())
            seconds_left = (time.perf_counter() - started) * left / (all_work - left)
            outlook = f" (about {units.duration(seconds_left)} left)" if left else ""
            print(f"[{n_runs - len(work_left)}/{n_runs}] {_describe_end(ended, outlook)}", flush=True)
    return failed


def _describe_end(ended: Ended, outlook: str) -> str:
    logged = ended.logged
    if ended.status == 0:
        return f"Finished {logged.name} in {units.duration(ended.seconds)}{outlook}"
    last_lines = logged.log.read_text(encoding="utf-8", errors="replace").splitlines()[-SHOWN_LOG_LINES:]
    return "\n    ".join([f"FAILED {logged.name}, with exit status {ended.status}. {logged.log} ends:", *last_lines])


def _score(sweep: SweepPlan, runs: list[PlannedRun], folder: Path) -> list[ScoredRun]:
    """Each run at its best validation, so that an overfitted last step never stands for its method."""
    if not runs:
        return []
    last_steps = [Checkpoint(tag_dir(run.grid.tag), run.plan.steps) for run in runs]
    names = [last.tag + (catalog.BEST if best.best_step(last) else "") for last in last_steps]
    path = folder / "scores.json"
    path.unlink(missing_ok=True)
    print(f"\n== {sweep.scoring.title}", flush=True)
    processes.launch([*sweep.scoring.command, f"--json={path}", *names])  # if it dies, the scores so far stand
    scores: dict[str, ModelScores] = json.loads(path.read_bytes()) if path.exists() else {}
    path.unlink(missing_ok=True)
    return [
        _scored_run(run, last, scores[name])
        for run, last, name in zip(runs, last_steps, names, strict=True)
        if name in scores
    ]


def _scored_run(run: PlannedRun, last: Checkpoint, scores: ModelScores) -> ScoredRun:
    own_flops, _ = last.flops()
    return ScoredRun(
        tag=run.grid.tag,
        cell=run.grid.cell,
        seed=run.grid.seed,
        steps=last.step,
        flops=own_flops + scores["result"].get("inherited_flops", 0),
        result=scores["result"],
        positions=PositionBits(*scores["positions"]) if scores["positions"] else None,
        validations=read_validations(last),
        epochs=last.meta.get("epochs"),
        unique_tokens=last.meta.get("unique_tokens"),
    )


# What it leaves


def planned_record(sweep: SweepPlan) -> SweepRecord:
    runs = [_run_record(run, None) for run in sweep.runs]
    return SweepRecord(runs=runs, failed=[], multipliers=[], hours=sweep.seconds() / 3600, disk_gb=sweep.disk() / 1e9)


def final_record(sweep: SweepPlan, results: Study) -> SweepRecord:
    scored = {run.tag: run for run in results.runs}
    multipliers = []
    for reference, method in results.pairs():
        for measure in study.LOSSES:
            found = study.multiplier(reference, method, measure)
            if found:
                multipliers.append(
                    MultiplierRecord(method=method.name, reference=reference.name, measure=measure.key, **found)
                )
    return SweepRecord(
        runs=[_run_record(run, scored.get(run.grid.tag)) for run in sweep.runs],
        failed=[run.grid.tag for run in sweep.runs if run.grid.tag not in scored],
        multipliers=multipliers,
    )


def _run_record(run: PlannedRun, scored: ScoredRun | None) -> RunRecord:
    grid = run.grid
    return RunRecord(
        tag=grid.tag,
        objective=grid.objective,
        seed=grid.seed,
        flags={name: _typed(value) for name, value in grid.flags.items()},
        method=grid.cell.method,
        training_flops=scored.flops if scored else run.plan.flops,
        bpb=study.LEFT_TO_RIGHT.read(scored.result) if scored else None,
        val_bpb=study.VALIDATION.read(scored.result) if scored else None,
        core=study.CORE.read(scored.result) if scored else None,
        step=scored.result["step"] if scored else None,
    )


def _typed(value: str) -> Any:
    """A number or a switch as that, and anything else as text."""
    try:
        return json.loads(value)
    except ValueError:
        return value


def write_report(report: SweepReport, provenance: dict[str, str], instructions: Instructions) -> Path:
    """The page, its table and its plots. Returns the page's path."""
    folder = folder_of(report.name)
    for earlier in folder.glob("*.svg"):  # the sweep may have had other runs then
        earlier.unlink()
    for plot in report.plots:
        write_text(folder / f"{plot.name}.svg", plot.svg)
    write_text(folder / "table.csv", report.table.csv())
    write_text(folder / "table.md", report.table.markdown())
    write_text(folder / "report.html", report.html(provenance, instructions))
    return folder / "report.html"
