"""What all stages go by: the machine, the number of ranks, the tasks and each model's plan."""

import os
import tempfile
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanochat.common.configs import TABLES
from nanochat.common.errors import UserError, suggest
from nanochat.common.files import base_dir
from nanochat.common.runtime import check_gpu_count
from nanochat.data import world_tasks
from nanochat.data.tokenizer import Tokenizer, asked_vocab_size, check_vocab_size, tokenizer_path
from nanochat.evals import bundle
from nanochat.objectives import DEFAULT_OBJECTIVE, OBJECTIVES
from nanochat.pipeline import conversion, sizes
from nanochat.pipeline.conversion import Parent
from nanochat.pipeline.costs import Estimator
from nanochat.pipeline.machine import Machine, named_machine, this_machine
from nanochat.pipeline.request import Commands, SpeedrunRequest, speedrun_advice
from nanochat.pipeline.sizes import TaskSize
from nanochat.train.conversion import shape_flags
from nanochat.train.plan import Plan, make_plan
from nanochat.train.settings import Settings

WORLD_SEED = 0


@dataclass(frozen=True)
class PlannedModel:
    plan: Plan
    flags: list[str]  # of its base_train

    @property
    def tag(self) -> str:
        return self.plan.settings.tag

    @property
    def objective(self) -> str:
        return self.plan.settings.objective


@dataclass(frozen=True)
class SpeedrunSetup:
    request: SpeedrunRequest
    commands: Commands
    machine: Machine
    ranks: int
    tokenizer: Tokenizer | None
    models: list[PlannedModel]
    parent: Parent | None = None

    @property
    def tags(self) -> list[str]:
        return [model.tag for model in self.models]

    @property
    def compared(self) -> list[PlannedModel]:
        """The models of the table. A parent comes first, with its name as its tag and a plan that is never trained."""
        if self.parent is None:
            return self.models
        config = self.parent.saved.config
        shape: dict[str, Any] = shape_flags(self.parent.saved)
        settings = Settings(model_tag=self.parent.name, architecture=config.architecture, num_iterations=1)
        settings = replace(settings, **shape)
        return [PlannedModel(make_plan(settings, config.vocab_size), flags=[]), *self.models]

    def estimator(self, model: PlannedModel, ranks: int | None = None) -> Estimator:
        return Estimator(model.plan, self.machine, ranks or self.ranks)

    def parse(self, command: str, flags: list[str]) -> Namespace:
        return self.commands.parse(command, flags)

    def describe_hardware(self) -> str:
        machine = self.machine
        if not machine.is_here:
            return f"Planning for {self.ranks} x {machine.name}, not for this machine"
        if not machine.gpus:
            return f"Using {self.ranks} process(es) and no CUDA GPU"
        text = f"Using {self.ranks} of {machine.gpus} GPU(s)"
        if not self.request.nproc:
            text += f": the most that divide the batch of {self.models[0].plan.batch_size} tokens"
        return text


def make_setup(request: SpeedrunRequest, commands: Commands) -> SpeedrunSetup:
    """Check the config, look at the machine, and plan each model's pretraining for it."""
    for table in TABLES:  # also those of stages that will not run, so that no mistake goes unnoticed
        positional = ["-"] if table == "data_import" else []
        commands.parse(table, [*request.config_flags(table), *positional])
    parent = conversion.find_parent(request.init_from) if request.init_from else None
    tokenizer: Tokenizer | None
    if parent:
        tokenizer = parent.saved.tokenizer()
        vocab_size = tokenizer.vocab_size
    else:
        tokenizer = Tokenizer.load() if tokenizer_path().exists() else None
        vocab_size = _vocab_size(request, commands, tokenizer)
    if request.gpu:
        machine = named_machine(request.gpu, request.nproc or 1)
    else:
        device_type = commands.parse("base_train", request.config_flags("base_train")).device_type
        with speedrun_advice(request, "base_train"):
            machine = this_machine(device_type, request.nproc or 1)

    models = [_model(request, commands, machine, objective, vocab_size, parent) for objective in request.objectives]
    if len({model.tag for model in models}) < len(models):
        raise UserError(f"{request.config} gives two objectives one model-tag. Move it to [base_train.OBJECTIVE].")
    ranks = request.nproc or _most_ranks(machine, [model.plan for model in models])
    if machine.is_here and machine.gpus:
        check_gpu_count(ranks)
    fitted = []
    for model in models:
        if parent:
            conversion.check_fits(model.plan, machine, ranks, parent)
        with speedrun_advice(request, "base_train", model.objective):
            plan = machine.fit(model.plan, ranks)
            plan.micro_batches(ranks)
            check_training_memory(plan, machine, ranks)
        fitted.append(replace(model, plan=plan))
    return SpeedrunSetup(request, commands, machine, ranks, tokenizer, fitted, parent)


def _vocab_size(request: SpeedrunRequest, commands: Commands, tokenizer: Tokenizer | None) -> int:
    wanted = commands.parse("tok_train", request.config_flags("tok_train")).vocab_size
    with speedrun_advice(request, "tok_train"):
        check_vocab_size(wanted)
    if tokenizer is None:
        return wanted
    # Text with few different words gives fewer tokens than were asked for, which is no mismatch.
    if wanted not in (tokenizer.vocab_size, asked_vocab_size()):
        raise UserError(
            f"{tokenizer_path()} has {tokenizer.vocab_size} tokens, and {request.config} is made for {wanted}. "
            "It is never overwritten: unset NANOCHAT_BASE_DIR, or set it to a new folder."
        )
    return tokenizer.vocab_size


def training_flags(request: SpeedrunRequest, command: str, objective: str) -> list[str]:
    """Those that pretraining, SFT and RL have in common."""
    flags = [*request.config_flags(command), *request.batch_flags(), f"--objective={objective}"]
    run_name = os.environ.get("WANDB_RUN", "dummy")
    if run_name != "dummy":
        flags.append(f"--run-name={run_name}-{objective}")
    return flags


def _model(
    request: SpeedrunRequest,
    commands: Commands,
    machine: Machine,
    objective: str,
    vocab_size: int,
    parent: Parent | None = None,
) -> PlannedModel:
    """The flags that base_train will get for this objective, and the plan that they give."""
    flags = training_flags(request, "base_train", objective) + bundle_flags(request)
    if _lacks_tasks(request, commands.parse_pretraining(flags).eval_bundle):
        flags.append("--core-metric-every=-1")
    kind = OBJECTIVES[objective]
    for part in ["scoring", "decoding", "fine-tuning"] if request.has_chat else ["scoring", "decoding"]:
        if not kind.supports(part):
            raise UserError(
                f"The objective {objective} has no {part}, which a speedrun needs. Name others with --objectives, "
                "and train this one with base_train."
            )
    if parent:
        flags += conversion.conversion_flags(request, machine, parent, objective)
    elif request.recipe == "best" and kind.loss_is_bound:
        if kind.named_recipe("best") != kind.named_recipe("plain"):
            flags.append("--recipe=best")
        ar = _model(request, commands, machine, DEFAULT_OBJECTIVE, vocab_size)
        flags.append(f"--target-flops={ar.plan.flops}")
    # The config's own word on fp8 stands. Without the compiler, fp8 is no faster.
    may_use_fp8 = request.fp8_on_hopper and machine.has_fast_fp8
    is_open = not request.has_value("base_train", objective, "fp8") and not commands.parse_pretraining(flags).no_compile
    if may_use_fp8 and is_open:
        flags.append("--fp8")
    settings = commands.parse_pretraining(flags)
    with speedrun_advice(request, "base_train", objective):
        tokenizer = parent.saved.tokenizer() if parent else None
        return PlannedModel(make_plan(settings, vocab_size, tokenizer=tokenizer), flags)


def _most_ranks(machine: Machine, plans: list[Plan]) -> int:
    """The most GPUs among which every plan's batch can be divided."""

    def divides(plan: Plan, ranks: int) -> bool:
        return plan.with_device_batch(max(1, plan.settings.device_batch_size)).divides(ranks)

    counts = [ranks for ranks in range(1, machine.gpus + 1) if all(divides(plan, ranks) for plan in plans)]
    return max(counts, default=1)


def check_training_memory(plan: Plan, machine: Machine, ranks: int) -> None:
    def bytes_for(rows: int) -> float:
        return machine.training_bytes(plan.with_device_batch(rows), ranks)

    machine.check_fits(f"Training {plan.settings.tag}", bytes_for, plan.settings.device_batch_size, ranks)


# The tasks of the CORE table


def demo_bundle_dir() -> Path:
    return base_dir() / "demo_bundle"


def bundle_flags(request: SpeedrunRequest) -> list[str]:
    if request.eval_bundle:
        return [f"--eval-bundle={request.eval_bundle}"]
    return [f"--eval-bundle={demo_bundle_dir()}"] if request.generates_text else []


def _lacks_tasks(request: SpeedrunRequest, bundle_path: str | None) -> bool:
    """A run on the user's own text does not download them."""
    return bool(request.data) and not (request.eval_bundle or bundle_path or bundle.download_dir().exists())


def has_tasks(request: SpeedrunRequest, commands: Commands) -> bool:
    """Whether the table has them."""
    return not _lacks_tasks(request, commands.parse("compare", request.config_flags("compare")).eval_bundle)


def task_sizes(path: str | None, labels: list[str] | None) -> dict[str, TaskSize]:
    """Of a bundle, which is read and so checked, or of the one that will be downloaded or generated."""
    if path == str(demo_bundle_dir()):
        with tempfile.TemporaryDirectory() as folder:
            world_tasks.write_bundle(Path(folder), WORLD_SEED)
            return task_sizes(folder, labels)
    if path or bundle.download_dir().exists():
        return {task.label: sizes.measure_task(task) for task in bundle.open_bundle(path, labels).tasks}
    for label in labels or []:
        if label not in sizes.CORE_TASKS:
            raise UserError(f"CORE has no task {label}. {suggest(label, sizes.CORE_TASKS)}")
    return {label: sizes.CORE_TASKS[label] for label in labels or sizes.CORE_TASKS}
