"""Pretraining: set a run up, then save, evaluate and step until the plan is done. The same for every objective."""

import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from nanochat import units
from nanochat.data import shards
from nanochat.data.loader import Loader, Position
from nanochat.data.tokenizer import Tokenizer
from nanochat.errors import UserError
from nanochat.model import speedups
from nanochat.model.gpt import GPT
from nanochat.objectives import OBJECTIVES
from nanochat.objectives.base import Noise
from nanochat.runtime import Runtime
from nanochat.train import checkpoint
from nanochat.train.checkpoint import Checkpoint
from nanochat.train.metrics import Metrics
from nanochat.train.monitor import Monitor, is_due
from nanochat.train.optimizer import Optimizer
from nanochat.train.plan import Plan, make_plan
from nanochat.train.settings import Settings
from nanochat.train.step import LossScale, train_step

COMPILE_ON_CPU_FROM = 1e13  # FLOPs. A shorter run does not win back the time that compiling takes.
UNTIMED_STEPS = 11  # they include compilation
EMA = 0.9
PRINT_EVERY = 5  # seconds


@dataclass
class LoopState:
    min_val_bpb: float | None = None
    smooth_train_loss: float = 0.0
    total_training_time: float = 0.0


def starting_point(plan: Plan) -> Checkpoint | None:
    """The checkpoint to resume from, if any. Refuses whatever would lose or contradict a saved run."""
    settings = plan.settings
    if settings.resume_from_step == -1:
        steps = checkpoint.saved_steps(checkpoint.tag_dir(settings.tag))
        if steps and not settings.overwrite:
            raise UserError(
                f"{checkpoint.tag_dir(settings.tag)} already holds a run. Continue it with "
                f"--resume-from-step={steps[-1]}, choose another --model-tag, or replace it with --overwrite."
            )
        return None
    if settings.overwrite:
        raise UserError("--overwrite would delete the checkpoint that --resume-from-step needs. Drop one of them.")
    saved = checkpoint.find(settings.tag, settings.resume_from_step)
    was = {"objective": saved.objective, **asdict(saved.config), "total_batch_size": saved.meta["total_batch_size"]}
    now = {"objective": settings.objective, **asdict(plan.config), "total_batch_size": plan.batch_size}
    if changed := [f"{key} was {was[key]} and is now {now[key]}" for key in was if was[key] != now[key]]:
        raise UserError(f"Cannot resume {saved.tag}: {'; '.join(changed)}. Pass the flags in {saved.meta_path}.")
    if saved.step > plan.steps:
        raise UserError(f"Step {saved.step} is past this run's {plan.steps} steps. Raise --num-iterations.")
    return saved


class Run:
    def __init__(self, settings: Settings, runtime: Runtime):
        self.settings, self.runtime = settings, runtime
        self.tokenizer = Tokenizer.load()
        self.plan = plan = make_plan(settings, self.tokenizer.vocab_size)
        self.micro_batches = plan.micro_batches(runtime.world_size)
        self.folder = checkpoint.tag_dir(settings.tag)
        saved = starting_point(plan)
        self.first_step = saved.step if saved else 0
        self.state = LoopState(**saved.meta["loop_state"]) if saved else LoopState()
        self.epochs_before = saved.meta.get("epochs") if saved else 0.0  # nanochat's checkpoints do not say
        self.val_bpb = saved.meta["val_bpb"] if saved else None

        position = Position(**saved.meta["dataloader_state_dict"]) if saved else None
        shape = (settings.device_batch_size, settings.max_seq_len)
        self.loader = Loader(self.tokenizer, "train", *shape, runtime.rank, runtime.world_size, position)
        self.train_documents = shards.count_documents("train")

        if saved:
            self.objective = saved.load(self.tokenizer, runtime)
        else:
            model = GPT(plan.config, runtime.device, runtime.dtype).initialize(settings.seed)
            self.objective = OBJECTIVES[settings.objective](model)
        self.monitor = Monitor(plan, self.objective, self.tokenizer, runtime)
        self._describe()
        compiled = self._accelerate()
        self.loss_scale = LossScale(runtime)
        self.optimizer = Optimizer(self.objective.model, plan.learning_rates, runtime, compiled)
        if saved:
            saved.load_optimizer(self.optimizer)

    def _describe(self) -> None:
        plan, config, runtime = self.plan, self.plan.config, self.runtime
        parameters = sum(parameter.numel() for parameter in self.objective.model.parameters())
        runtime.print(
            f"{self.settings.tag}: {self.objective.recipe}, {config.n_layer} layers x {config.n_embd}, "
            f"{units.count(parameters)} parameters, context {config.sequence_len}, vocabulary {config.vocab_size}\n"
            f"{plan.steps} steps x {plan.batch_size} = {units.count(plan.tokens)} tokens, {plan.flops:.2e} FLOPs, "
            f"on {runtime.world_size} x {runtime.device_name} in {runtime.dtype}, {self.micro_batches} pass(es) a step"
        )

    def _accelerate(self) -> bool:
        settings, device, model = self.settings, self.runtime.device.type, self.objective.model
        pays = device == "cuda" or (device == "cpu" and self.plan.flops >= COMPILE_ON_CPU_FROM)
        compiled = speedups.accelerate(
            model, self.objective.causal, pays and not settings.no_compile, self.runtime.print
        )
        self.learner = self.objective
        if settings.fp8 and device != "cuda":
            self.runtime.print("--fp8 needs CUDA, and is ignored.")
        elif settings.fp8:
            self.learner = type(self.objective)(speedups.fp8_twin(model, settings.fp8_recipe, compiled))
        return compiled

    def train(self) -> None:
        settings, plan, runtime = self.settings, self.plan, self.runtime
        metrics = None
        runtime.barrier()  # every rank has passed its checks before anything is deleted
        if runtime.rank == 0:
            metrics = Metrics(self.folder, self.first_step, settings.run, asdict(settings))
            if settings.overwrite:
                checkpoint.delete_all(self.folder)
        self.printed_at = -math.inf
        for step in range(self.first_step, plan.steps + 1):
            last = step == plan.steps
            record: dict[str, Any] = {
                "step": step,
                "total_training_flops": step * plan.batch_size * plan.flops_per_token,
                "total_training_time": self.state.total_training_time,
            }
            # Saving comes first: an evaluation that dies must not take the weights with it.
            save = step > self.first_step and (last or is_due(step, settings.save_every))
            if save:
                Checkpoint(self.folder, step).save(self.objective.model, self.optimizer, self._meta(), runtime)
            if validated := self.monitor.validate(step):
                record |= validated
                self.val_bpb = validated["val/bpb"]
                self.state.min_val_bpb = min(self.val_bpb, self.state.min_val_bpb or math.inf)
                if save and runtime.rank == 0:
                    Checkpoint(self.folder, step).amend(val_bpb=self.val_bpb, loop_state=asdict(self.state))
            record |= self.monitor.score_and_sample(step)
            if not last:
                record |= self._step(step)
            if metrics:
                metrics.log(record)
        if metrics:
            metrics.finish()
        runtime.print(f"Saved {Checkpoint(self.folder, plan.steps).model_path}")

    def _rows(self, step: int) -> Iterator[tuple[Tensor, Noise]]:
        size, ranks = self.settings.device_batch_size, self.runtime.world_size
        for micro in range(self.micro_batches):
            first_row = (micro * ranks + self.runtime.rank) * size
            yield next(self.loader), Noise(self.settings.seed, step, first_row, self.micro_batches * ranks * size)

    def _step(self, step: int) -> dict[str, Any]:
        plan, state = self.plan, self.state
        started = time.perf_counter()
        schedule = plan.schedule(step)
        result = train_step(self.learner, self.optimizer, self.loss_scale, self._rows(step), schedule)
        self.loader.prefetch()  # while the device works
        loss, last_loss, updated = result.tolist()  # the step's one wait for the device
        seconds = time.perf_counter() - started
        if not math.isfinite(loss) or not (updated or self.loss_scale.enabled):
            raise UserError(
                f"The loss or a gradient was not finite at step {step}. No checkpoint was harmed. "
                "Lower the learning rates, or set NANOCHAT_DTYPE=float32."
            )
        state.smooth_train_loss = EMA * state.smooth_train_loss + (1 - EMA) * last_loss
        smooth_loss = state.smooth_train_loss / (1 - EMA ** (step + 1))
        state.total_training_time += seconds if step >= UNTIMED_STEPS else 0
        speed = plan.batch_size / seconds
        mfu = 100 * speed * plan.flops_per_token / self.runtime.peak_flops
        if time.perf_counter() - self.printed_at > PRINT_EVERY or step + 1 == plan.steps:
            self.printed_at = time.perf_counter()
            timed = step + 1 - UNTIMED_STEPS
            left = units.duration((plan.steps - step - 1) * state.total_training_time / timed) if timed > 0 else "?"
            self.runtime.print(
                f"step {step + 1}/{plan.steps} | loss {smooth_loss:.4f} | lr x{schedule.lr_factor:.2f} | "
                f"{speed:,.0f} tokens/s | {f'MFU {mfu:.1f}% | ' if mfu else ''}"
                f"epoch {self.loader.position.epoch} | {left} left"
            )
        return {
            "train/loss": smooth_loss,
            "train/loss_step": loss,
            "train/lrm": schedule.lr_factor,
            "train/dt": seconds,
            "train/tok_per_sec": speed,
            "train/mfu": mfu,
            "train/epoch": self.loader.position.epoch,
        }

    def _meta(self) -> dict[str, Any]:
        epochs = sum(self.runtime.gather(self.loader.documents_served)) / self.train_documents
        return {
            "objective": self.settings.objective,
            "tokenizer_sha256": self.tokenizer.digest,
            "val_bpb": self.val_bpb,
            "user_config": asdict(self.settings),
            "device_batch_size": self.settings.device_batch_size,
            "max_seq_len": self.settings.max_seq_len,
            "total_batch_size": self.plan.batch_size,
            "epochs": None if self.epochs_before is None else self.epochs_before + epochs,
            "dataloader_state_dict": asdict(self.loader.position),
            "loop_state": asdict(self.state),
        }
