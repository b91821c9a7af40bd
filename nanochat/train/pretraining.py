"""Pretraining: a new or resumed model, on the shards, by the plan."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from nanochat.data import shards
from nanochat.data.loader import Loader, Position
from nanochat.data.tokenizer import Tokenizer
from nanochat.errors import UserError
from nanochat.model import speedups
from nanochat.model.gpt import GPT
from nanochat.objectives import OBJECTIVES
from nanochat.objectives.base import Batch, Noise
from nanochat.runtime import Runtime
from nanochat.train import checkpoint
from nanochat.train.checkpoint import Checkpoint
from nanochat.train.loop import LoopState, Run
from nanochat.train.monitor import Monitor
from nanochat.train.optimizer import Schedule
from nanochat.train.plan import Plan, make_plan
from nanochat.train.settings import Settings


def starting_point(plan: Plan) -> Checkpoint | None:
    """The checkpoint to resume from, if any. Refuses whatever would lose or contradict a saved run."""
    settings = plan.settings
    if settings.resume_from_step == -1:
        if not settings.overwrite:
            other_ways = "Continue it with --resume-from-step, choose another --model-tag"
            checkpoint.refuse_to_overwrite(checkpoint.tag_dir(settings.tag), other_ways)
        return None
    saved = checkpoint.find(settings.tag, settings.resume_from_step)
    was = {"objective": saved.objective, **asdict(saved.config), "total_batch_size": saved.meta["total_batch_size"]}
    now = {"objective": settings.objective, **asdict(plan.config), "total_batch_size": plan.batch_size}
    if changed := [f"{key} was {was[key]} and is now {now[key]}" for key in was if was[key] != now[key]]:
        raise UserError(f"Cannot resume {saved.tag}: {'; '.join(changed)}. Pass the flags in {saved.meta_path}.")
    if saved.step > plan.steps:
        raise UserError(f"Step {saved.step} is past this run's {plan.steps} steps. Raise --num-iterations.")
    # Checkpoints past this run's end would not be replaced, and would be loaded as if they were its result.
    if not settings.overwrite:
        checkpoint.refuse_to_overwrite(saved.folder, "Raise --num-iterations to that", after=plan.steps)
    return saved


class Pretraining(Run):
    source = "base"

    def __init__(self, settings: Settings, runtime: Runtime):
        tokenizer = Tokenizer.load()
        self.settings, self.save_every = settings, settings.save_every
        self.plan = plan = make_plan(settings, tokenizer.vocab_size)
        self.micro_batches = plan.micro_batches(runtime.world_size)
        saved = starting_point(plan)
        position = Position(**saved.meta["dataloader_state_dict"]) if saved else None
        shape = (settings.device_batch_size, settings.max_seq_len)
        self.loader = Loader(tokenizer, "train", *shape, runtime.rank, runtime.world_size, position)
        self.train_documents = shards.count_documents("train")
        self.epochs_before = saved.meta.get("epochs") if saved else 0.0  # nanochat's checkpoints do not say

        if saved:
            objective = saved.load(tokenizer, runtime)
        else:
            model = GPT(plan.config, runtime.device, runtime.dtype).initialize(settings.seed)
            objective = OBJECTIVES[settings.objective](model)
        self.monitor = Monitor(plan, objective, tokenizer, runtime)
        super().__init__(
            settings, settings.tag, objective, tokenizer, plan.learning_rates, plan.batch_size, plan.steps, runtime
        )
        if saved:
            saved.load_optimizer(self.optimizer)
            self.first_step, self.val_bpb = saved.step, saved.meta["val_bpb"]
            self.state = LoopState(**saved.meta["loop_state"])
        if settings.fp8 and runtime.device.type != "cuda":
            runtime.print("--fp8 needs CUDA, and is ignored.")
        elif settings.fp8:
            self.learner = type(objective)(speedups.fp8_twin(objective.model, settings.fp8_recipe, self.compiled))

    def progress(self, step: int) -> float:
        return step / self.plan.steps

    def next_step(self, step: int) -> tuple[Iterator[Batch], Schedule]:
        size, ranks = self.settings.device_batch_size, self.runtime.world_size
        total_rows = self.micro_batches * ranks * size
        first_rows = range(self.runtime.rank * size, total_rows, ranks * size)
        noises = (Noise(self.settings.seed, step, first_row, total_rows) for first_row in first_rows)
        return (self.objective.training_batch(next(self.loader), noise) for noise in noises), self.plan.schedule(step)

    def prefetch(self) -> int:
        self.loader.prefetch()
        return self.loader.position.epoch

    def validate(self, step: int, last: bool) -> float | None:
        return self.monitor.validate(step)

    def evaluate(self, step: int, last: bool) -> dict[str, Any]:
        return self.monitor.score_and_sample(step)

    def meta(self) -> dict[str, Any]:
        epochs = sum(self.runtime.gather(self.loader.documents_served)) / self.train_documents
        return {
            "objective": self.settings.objective,
            "device_batch_size": self.settings.device_batch_size,
            "max_seq_len": self.settings.max_seq_len,
            "total_batch_size": self.batch_size,
            "epochs": None if self.epochs_before is None else self.epochs_before + epochs,
            "dataloader_state_dict": asdict(self.loader.position),
        }
