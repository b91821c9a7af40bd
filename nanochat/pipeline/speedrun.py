"""The speedrun's three ways to go: print the plan, rehearse it, or run it."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from nanochat.checkpoint.checkpoint import tag_dir
from nanochat.common import units
from nanochat.common.errors import UserError
from nanochat.common.files import base_dir
from nanochat.common.invocation import Invocation
from nanochat.pipeline import budget, conversion, processes, projection, rehearsal
from nanochat.pipeline.budget import Budget
from nanochat.pipeline.schedule import StageSchedule
from nanochat.pipeline.setup import SpeedrunSetup
from nanochat.pipeline.stage import Stage
from nanochat.report import history

# Makes the schedule for the base directory as it is now. It may be given measured lengths of SFT's epoch.
Planner = Callable[..., StageSchedule]


@contextmanager
def _sole_speedrun() -> Iterator[None]:
    """Two in one base directory would train the same models."""
    base_dir().mkdir(parents=True, exist_ok=True)
    path = base_dir() / "speedrun.lock"
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout as error:
        raise UserError(
            f"Another speedrun is at work in {base_dir()}. Wait for it, or set NANOCHAT_BASE_DIR to another folder."
        ) from error
    with lock:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def print_plan(schedule: StageSchedule) -> None:
    setup = schedule.setup
    print(f"Preset {setup.request.config}, in {base_dir()}\n{setup.describe_hardware()}\n")
    print(f"{budget.describe_stages(schedule)}\n\n{budget.describe_estimate(schedule)}")
    for note in schedule.notes:
        print(note)


def dry_run(plan: Planner) -> Budget:
    schedule = plan()
    print_plan(schedule)
    if schedule.setup.machine.is_here:
        try:
            budget.check_disk(budget.disk_needed(schedule))
        except UserError as error:
            print(f"As it is, the run would not start. {error}")
    return budget.estimate(schedule)


def rehearse(plan: Planner, command_line: str) -> Budget:
    """The real run's checks apply too: a rehearsal that passes promises that the run will start."""
    schedule = plan()
    print_plan(schedule)
    budget.check_compiler(schedule, schedule.models)
    budget.check_disk(max(budget.disk_needed(schedule), budget.rehearsal_disk_needed(schedule)))
    findings = rehearsal.Findings()
    with _sole_speedrun(), processes.unwinding_on_signals():
        try:
            rehearsal.rehearse_inputs(schedule, findings)
            schedule = plan()
            rehearsal.rehearse_models(schedule, findings)
            schedule = plan(findings.epoch_steps)
        finally:
            print(f"\n{projection.report(schedule, findings, command_line)}", flush=True)
    return budget.make_budget(schedule, projection.project(schedule, findings), "rehearsal")


def run(plan: Planner, invocation: Invocation) -> StageSchedule:
    """Check the machine, fetch the inputs, and run all stages that are not done."""
    schedule = plan()
    print_plan(schedule)
    budget.check_compiler(schedule, [stage for stage in schedule.models if not stage.done])
    budget.check_disk(budget.disk_needed(schedule))
    started = time.perf_counter()
    with _sole_speedrun(), processes.unwinding_on_signals():
        for number, stage in enumerate(schedule.inputs, 1):
            if not stage.done:
                print(f"\n== [{number}/{len(schedule.stages)}] {stage.title}", flush=True)
                processes.run_stage(stage)
        # The tokenizer may have fewer tokens than were asked for, which changes the FLOPs of AR.
        schedule = plan()
        _run_models(schedule.models, _repeatable(invocation, schedule.setup), first_number=len(schedule.inputs) + 1)
    print(f"\nFinished in {units.duration(time.perf_counter() - started)}.")
    return schedule


def _repeatable(invocation: Invocation, setup: SpeedrunSetup) -> Invocation:
    """A conversion's length depends on the machine, so the command that a report gives has to state it."""
    if setup.parent is None:
        return invocation
    stated = copy.deepcopy(invocation)
    for model in setup.models:
        stated["config"]["assignments"] += conversion.chosen_settings(setup.request, model.plan)
    return stated


def _run_models(stages: list[Stage], invocation: Invocation, first_number: int) -> None:
    """The time that is left is the estimate, corrected by how it has held so far."""
    total = first_number - 1 + len(stages)
    started = time.perf_counter()
    estimated_so_far = 0.0
    run_folders = [tag_dir(stage.training.tag, stage.training.source) for stage in stages if stage.training]
    for index, stage in enumerate(stages):
        if stage.done:
            continue
        seconds_left = sum(later.seconds for later in stages[index:])
        if estimated_so_far:
            seconds_left *= (time.perf_counter() - started) / estimated_so_far
        left = units.duration(seconds_left)
        print(f"\n== [{first_number + index}/{total}] {stage.title} (about {left} left in all)", flush=True)
        history.record_speedrun(invocation, run_folders)  # for the report, which a later stage writes
        processes.run_stage(stage)
        estimated_so_far += stage.seconds
