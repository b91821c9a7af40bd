"""A sweep's plan: where each run trains, and what it all costs. Making it checks every run, and writes nothing."""

import heapq
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from nanochat.checkpoint import checkpoint
from nanochat.common import units
from nanochat.common.errors import UserError
from nanochat.common.files import base_dir
from nanochat.common.runtime import check_gpu_count
from nanochat.data import shards
from nanochat.data.tokenizer import Tokenizer, tokenizer_path
from nanochat.evals import bundle, one_pass
from nanochat.evals.settings import EvalSettings
from nanochat.pipeline import base_stages, costs, input_stages, training_stages
from nanochat.pipeline.machine import Machine, named_machine, this_machine
from nanochat.pipeline.request import Commands, SpeedrunRequest, speedrun_advice
from nanochat.pipeline.setup import PlannedModel, SpeedrunSetup, check_training_memory
from nanochat.pipeline.stage import Stage, python, torchrun
from nanochat.pipeline.sweep_grid import GridRun
from nanochat.report.table import Table
from nanochat.train.metrics import read_log
from nanochat.train.plan import Plan, make_plan

SHORT_RUN_SECONDS = 600  # on one GPU. Such a run gains too little from torchrun to take all the GPUs.
FEWEST_VALIDATIONS = 12  # of a run on limited text, so that its best step can be found


@dataclass(frozen=True)
class PlannedRun:
    grid: GridRun
    plan: Plan
    ranks: int
    stage: Stage  # its training


@dataclass(frozen=True)
class SweepPlan:
    setup: SpeedrunSetup  # its ranks are --nproc
    inputs: list[Stage]
    runs: list[PlannedRun]  # in the order of the grid
    scoring: Stage  # its command lacks the models' names
    notes: list[str]

    def to_train(self, under_torchrun: bool) -> list[PlannedRun]:
        """The longest come first, so that no long one is left to run alone at the end."""
        runs = [run for run in self.runs if not run.stage.done and (run.ranks > 1) == under_torchrun]
        return sorted(runs, key=lambda run: -run.plan.flops)

    @property
    def lanes(self) -> int:
        """How many runs go side by side. It does not depend on which are done, and so neither do a run's threads."""
        return max(1, min(self.setup.ranks, sum(run.ranks == 1 for run in self.runs)))

    def training_seconds(self) -> float:
        """Each run's estimate is for a whole GPU, or for the whole CPU."""
        lane_ends = [0.0] * (self.lanes if self.setup.machine.kind == "cuda" else 1)  # a heap
        for run in self.to_train(under_torchrun=False):
            heapq.heapreplace(lane_ends, lane_ends[0] + run.stage.seconds)
        return max(lane_ends) + sum(run.stage.seconds for run in self.to_train(under_torchrun=True))

    def seconds(self) -> float:
        return self.training_seconds() + sum(stage.seconds for stage in [*self.inputs, self.scoring])

    def disk(self) -> float:
        """The most bytes that it will have added at any time."""
        stages = [run.stage for run in self.runs if not run.stage.done]
        rolling = sorted((stage.temporary_disk for stage in stages), reverse=True)[: self.lanes]
        return sum(stage.disk - stage.freed_disk for stage in stages) + sum(rolling)


def make_sweep_plan(grid: list[GridRun], request: SpeedrunRequest, commands: Commands) -> SweepPlan:
    """Of the request, only the config, --nproc and --gpu count."""
    setup = _make_setup(request, commands)
    table_flags = request.config_flags("compare")
    table_options = commands.parse("compare", table_flags)
    notes = []
    if table_options.only not in (None, "bpb"):
        raise UserError(f"A sweep needs bpb, which only = {table_options.only!r} in [compare] leaves out. Remove it.")
    lacks_tasks = _lacks_tasks(table_options.eval_bundle)
    if lacks_tasks and not table_options.only:
        table_flags.append("--only=bpb")
        notes.append("CORE is skipped, to download nothing. To add it, pass --set compare.eval-bundle=PATH.")

    text_tokens = one_pass.estimate_tokens(setup.tokenizer, "train") if setup.tokenizer and has_text() else None
    models = [_model(setup, run, text_tokens) for run in grid]
    runs = []
    for run, model, is_large in zip(grid, models, _which_are_large(setup, models), strict=True):
        runs.append(_planned_run(setup, run, model, _most_ranks(setup, model.plan) if is_large else 1))

    settings = [model.plan.settings for model in models]
    bundle_paths = {each.eval_bundle for each in settings if each.core_metric_every > 0}
    if not lacks_tasks and not table_options.only:
        bundle_paths.add(table_options.eval_bundle)
    inputs = input_stages.task_stages(setup, bundle_paths) + input_stages.kernel_stages(setup)
    return SweepPlan(setup, inputs, runs, _scoring_stage(setup, runs, table_flags), notes)


def has_text() -> bool:
    return len(shards.all_paths()) > 1


def _lacks_tasks(bundle_path: str | None) -> bool:
    """As in the speedrun, a sweep on the user's own text does not download them."""
    is_imported = shards.read_origin(shards.read_dir()) is not None
    return is_imported and not (bundle_path or bundle.download_dir().exists())


def _make_setup(request: SpeedrunRequest, commands: Commands) -> SpeedrunSetup:
    machine: Machine
    if request.gpu:
        machine = named_machine(request.gpu, request.nproc or 1)
    else:
        device_type = commands.parse("base_train", request.config_flags("base_train")).device_type
        with speedrun_advice(request, "base_train"):
            machine = this_machine(device_type, ranks=1)
    ranks = request.nproc or max(1, machine.gpus)
    if machine.is_here and machine.gpus:
        check_gpu_count(ranks)
    tokenizer = Tokenizer.load() if tokenizer_path().exists() else None
    return SpeedrunSetup(request, commands, machine, ranks, tokenizer, models=[])


def _model(setup: SpeedrunSetup, run: GridRun, text_tokens: int | None) -> PlannedModel:
    """The flags that base_train will get, and the plan that they give. The run's own come last, and so win."""
    request = setup.request
    if setup.tokenizer:
        vocab_size = setup.tokenizer.vocab_size
    else:
        vocab_size = setup.parse("tok_train", request.config_flags("tok_train")).vocab_size
    flags = request.config_flags("base_train")

    def plan_so_far() -> Plan:
        with _advice(request, run):
            return make_plan(setup.commands.parse_pretraining([*flags, *run.training_flags()]), vocab_size)

    plan = plan_so_far()
    settings = plan.settings
    if settings.core_metric_every > 0 and _lacks_tasks(settings.eval_bundle):
        flags.append("--core-metric-every=-1")
    is_limited = plan.unique_tokens or (text_tokens and plan.tokens > text_tokens)
    eval_every = max(1, plan.steps // FEWEST_VALIDATIONS)
    if is_limited and not 0 < settings.eval_every <= eval_every:
        flags.append(f"--eval-every={eval_every}")
    # A config that does not validate has not sized --eval-tokens. The size must not depend on a run's length.
    if is_limited and settings.eval_every <= 0 and not request.has_value("base_train", run.objective, "eval-tokens"):
        table_options = setup.parse("compare", request.config_flags("compare"))
        flags.append(f"--eval-tokens={EvalSettings.from_flags(table_options).bpb_tokens}")
    wandb_name = os.environ.get("WANDB_RUN", settings.run)
    if wandb_name != "dummy":
        flags.append(f"--run-name={wandb_name}-{run.tag}")
    return PlannedModel(plan_so_far(), [*flags, *run.training_flags()])


@contextmanager
def _advice(request: SpeedrunRequest, run: GridRun) -> Iterator[None]:
    """Name the run in an error, and reword the cure for a sweep. --set cannot change a flag that the grid gives."""
    try:
        with speedrun_advice(replace(request, objectives=[run.objective]), "base_train", run.objective):
            yield
    except UserError as error:
        message = str(error).replace("Move that folder away,", "Give this sweep another --name,")
        for flag in run.flags:
            key = rf"(?:--set )?base_train\.(?:{run.objective}\.)?{flag}(=[\w.+-]*\w)?(?![\w-])"
            message = re.sub(key, rf"{flag}\1 (in --vary or --objectives)", message)
        raise UserError(f"{run.cell.name}: {message}") from error


# Where each run trains


def _which_are_large(setup: SpeedrunSetup, models: list[PlannedModel]) -> list[bool]:
    """A large run gets all GPUs. It does not fit one, or on one it would outlast the rest on all the others.

    The ranks decide the order of a run's data, so this must not depend on which runs are done.
    """
    if setup.machine.kind != "cuda" or setup.ranks == 1:
        return [False] * len(models)
    seconds = [setup.estimator(model, ranks=1).steps(model.plan.flops, compiled=True).seconds for model in models]
    is_large = [not _fits_one_gpu(setup.machine, model.plan) for model in models]
    for index in sorted(range(len(models)), key=lambda index: -seconds[index]):
        small_seconds = sum(each for each, large in zip(seconds, is_large, strict=True) if not large)
        if seconds[index] > max(SHORT_RUN_SECONDS, 1.25 * small_seconds / setup.ranks):
            is_large[index] = True
    return is_large


def _fits_one_gpu(machine: Machine, plan: Plan) -> bool:
    """Several ranks each hold only a part of the optimizer's state."""
    try:
        return machine.training_bytes(machine.fit(plan, 1), 1) <= machine.memory
    except UserError:
        return False


def _most_ranks(setup: SpeedrunSetup, plan: Plan) -> int:
    """Among which its batch can be divided."""
    smallest = plan.with_device_batch(max(1, plan.settings.device_batch_size))
    return max((ranks for ranks in range(1, setup.ranks + 1) if smallest.divides(ranks)), default=1)


def _planned_run(setup: SpeedrunSetup, run: GridRun, model: PlannedModel, ranks: int) -> PlannedRun:
    with _advice(setup.request, run):
        plan = setup.machine.fit(model.plan, ranks)
        plan.micro_batches(ranks)
        check_training_memory(plan, setup.machine, ranks)
        fitted = replace(model, plan=plan)
        stage = base_stages.pretraining_stage(replace(setup, ranks=ranks), fitted, bench_home=base_dir())
    if ranks == 1:  # torchrun would only add its own start
        stage = replace(stage, command=python("base_train", *model.flags, "--resume"))
    if stage.done and not _has_logged_its_end(run.tag, plan.steps):
        stage = replace(stage, done=False)
    return PlannedRun(run, plan, ranks, stage)


def _has_logged_its_end(tag: str, steps: int) -> bool:
    """A run saves its last step before it validates it, and may have been killed between the two."""
    lines = read_log(checkpoint.tag_dir(tag))
    return bool(lines) and lines[-1]["step"] == steps


def _scoring_stage(setup: SpeedrunSetup, runs: list[PlannedRun], flags: list[str]) -> Stage:
    """One command scores the models in turn, which saves a start for each. On GPUs it uses all of them."""
    ranks = setup.ranks if setup.machine.kind == "cuda" else 1
    options = setup.parse("compare", flags)
    training_stages.check_device_type(options.device_type, setup.machine)
    work_by_cell = {}
    work = [costs.starting(setup.machine)]
    for run in runs:
        if run.grid.cell not in work_by_cell:
            alone = replace(setup, ranks=ranks, models=[PlannedModel(run.plan, [])])
            work_by_cell[run.grid.cell] = base_stages.table_stage(alone, options).work
        work += [each for each in work_by_cell[run.grid.cell] if each.part != "start"]
    command = torchrun(ranks, "sweep_eval", *flags) if ranks > 1 else python("sweep_eval", *flags)
    return Stage("Score the models", "saved results are reused", command=command, work=work)


# Text


def describe_commands(sweep: SweepPlan) -> str:
    runs = sweep.to_train(under_torchrun=True) + sweep.to_train(under_torchrun=False)
    return "\n".join(shlex.join(run.stage.command) for run in runs)


def describe_cost(sweep: SweepPlan) -> str:
    """A row for each configuration."""
    by_cell: dict[str, list[PlannedRun]] = {}
    for run in sweep.runs:
        by_cell.setdefault(run.grid.cell.name, []).append(run)
    has_gpus = sweep.setup.machine.kind == "cuda"
    rows = []
    for name, runs in by_cell.items():
        plan = runs[0].plan
        left = [run for run in runs if not run.stage.done]
        ranks = " or ".join(str(count) for count in sorted({run.ranks for run in runs}))
        time = units.duration(max(run.stage.seconds for run in left)) if left else "done"
        rows.append([name, f"{len(left)} of {len(runs)}", units.count(plan.tokens), f"{plan.flops:.1e}", ranks, time])

    n_left = sum(not run.stage.done for run in sweep.runs)
    flops = sum(run.plan.flops for run in sweep.runs)
    training = units.duration(sweep.training_seconds())
    totals = [
        ["All training", f"{n_left} of {len(sweep.runs)}", "", f"{flops:.1e}", "", training],
        ["Scoring, unless it is saved", "", "", "", "", units.duration(sweep.scoring.seconds)],
    ]
    assumptions = sweep.setup.machine.assumptions
    note = (
        f"In all, about {units.duration(sweep.seconds())} and {units.size(sweep.disk())} of disk. This is an estimate. "
        f"It assumes an MFU of {assumptions.training_mfu:.0%} in training and {assumptions.scoring_mfu:.0%} in "
        "scoring. The figures of a row are for one run."
    )
    header = ["", "Runs left", "Tokens", "FLOPs", "GPUs" if has_gpus else "Processes", "Time"]
    return Table(header, [rows, totals], [note, *sweep.notes]).text()
