"""The training loop: save, evaluate and step until done. It is the same for every stage and every objective."""

import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from nanochat import units
from nanochat.data.tokenizer import Tokenizer
from nanochat.errors import UserError
from nanochat.evals import bpb
from nanochat.model import speedups
from nanochat.objectives.base import Batch, Objective
from nanochat.runtime import Runtime
from nanochat.train import checkpoint
from nanochat.train.checkpoint import Checkpoint
from nanochat.train.metrics import Metrics
from nanochat.train.optimizer import LearningRates, Optimizer, Schedule
from nanochat.train.settings import CommonSettings
from nanochat.train.step import LossScale, train_step

COMPILE_ON_CPU_FROM = 1e13  # FLOPs. A shorter run does not win back the time that compiling takes.
UNTIMED_STEPS = 11  # they include compilation
EMA = 0.9
PRINT_EVERY = 5  # seconds


def is_due(step: int, every: int, last_step: int = -1) -> bool:
    return every > 0 and (step % every == 0 or step == last_step)


@dataclass
class LoopState:
    min_val_bpb: float | None = None
    smooth_train_loss: float = 0.0
    total_training_time: float = 0.0


class Run(ABC):
    """A stage supplies the data, the schedule and the evaluations."""

    source: ClassVar[str]
    first_step = 0
    save_every = -1
    val_bpb: float | None = None

    def __init__(
        self,
        settings: CommonSettings,
        tag: str,
        objective: Objective,
        tokenizer: Tokenizer,
        rates: LearningRates,
        batch_size: int,
        steps: int | None,
        runtime: Runtime,
    ):
        """`batch_size` is tokens a step. `steps` is None if the data decides."""
        self.common, self.objective, self.tokenizer, self.runtime = settings, objective, tokenizer, runtime
        self.folder, self.batch_size, self.steps = checkpoint.tag_dir(tag, self.source), batch_size, steps
        self.learner = objective  # what is trained; its fp8 twin, if there is one
        self.state, self.scored_tokens, self.printed_at = LoopState(), 0, -math.inf
        model, config, device = objective.model, objective.model.config, runtime.device.type
        self.step_flops = batch_size * config.flops_per_token(objective.causal)
        runtime.print(
            f"{tag}: {objective.recipe}, {config.n_layer} layers x {config.n_embd}, "
            f"{units.count(sum(parameter.numel() for parameter in model.parameters()))} parameters, "
            f"context {config.sequence_len}, vocabulary {config.vocab_size}\n"
            f"{f'{steps} steps' if steps else 'One epoch, in steps'} of {batch_size} tokens"
            f"{f', {steps * self.step_flops:.2e} FLOPs' if steps else ''}, "
            f"on {runtime.world_size} x {runtime.device_name} in {runtime.dtype}"
        )
        pays = device == "cuda" or (device == "cpu" and (steps or 0) * self.step_flops >= COMPILE_ON_CPU_FROM)
        self.compiled = speedups.accelerate(model, objective.causal, pays and not settings.no_compile, runtime.print)
        self.loss_scale = LossScale(runtime)
        self.optimizer = Optimizer(model, rates, runtime, self.compiled)

    @abstractmethod
    def progress(self, step: int) -> float:
        """The share done after `step` updates, the same on every rank. Training ends at 1."""

    @abstractmethod
    def next_step(self, step: int) -> tuple[Iterator[Batch], Schedule]:
        """This rank's micro-batches for update `step`, and that update's schedule."""

    @abstractmethod
    def prefetch(self) -> int:
        """Prepare data while the device works. Returns the epoch that the data has reached."""

    @abstractmethod
    def validate(self, step: int, last: bool) -> float | None:
        """Validation bpb, if it is due."""

    @abstractmethod
    def evaluate(self, step: int, last: bool) -> dict[str, Any]:
        """Whatever else is due, as metrics."""

    @abstractmethod
    def meta(self) -> dict[str, Any]:
        """The stage's part of a checkpoint's metadata. All ranks call it together."""

    def train(self) -> None:
        # Until its first checkpoint, nothing else shows that a run has taken the tag.
        with checkpoint.claim(self.folder) if self.runtime.rank == 0 else nullcontext():
            self._train()

    def _train(self) -> None:
        runtime, state, metrics = self.runtime, self.state, None
        runtime.barrier()  # every rank has passed its checks before anything is deleted
        if runtime.rank == 0:
            metrics = Metrics(self.folder, self.source, self.first_step, asdict(self.common))
            if self.common.overwrite:
                checkpoint.delete_after(self.folder, self.first_step)
        for step in itertools.count(self.first_step):
            last, saved = self.progress(step) >= 1, Checkpoint(self.folder, step)
            record: dict[str, Any] = {"step": step, "total_training_flops": step * self.step_flops}
            record["total_training_time"] = state.total_training_time
            # Saving comes first: an evaluation that dies must not take the weights with it.
            save = step > self.first_step and (last or is_due(step, self.save_every))
            if save:
                meta = {"tokenizer_sha256": self.tokenizer.digest, "user_config": asdict(self.common), **self.meta()}
                saved.save(self.objective.model, self.optimizer, meta | self._standing(), runtime)
            if (value := self.validate(step, last)) is not None:
                runtime.print(f"step {step} | validation bpb {bpb.show(value, self.objective.loss_is_bound)}")
                record["val/bpb"] = self.val_bpb = value
                state.min_val_bpb = min(value, state.min_val_bpb or math.inf)
                if save and runtime.rank == 0:
                    saved.amend(**self._standing())
            record |= self.evaluate(step, last)
            if not last:
                record |= self._step(step)
            if metrics:
                metrics.log(record)
            if last:
                break
        if metrics:
            metrics.finish()
        runtime.print(f"Saved {saved.model_path}")

    def _standing(self) -> dict[str, Any]:
        return {"val_bpb": self.val_bpb, "loop_state": asdict(self.state)}

    def _step(self, step: int) -> dict[str, Any]:
        state, started = self.state, time.perf_counter()
        batches, schedule = self.next_step(step)
        result = train_step(self.learner, self.optimizer, self.loss_scale, batches, schedule)
        epoch = self.prefetch()
        loss, last_loss, scored_tokens, updated = result.tolist()  # the step's one wait for the device
        seconds = time.perf_counter() - started
        if not math.isfinite(loss) or not (updated or self.loss_scale.enabled):
            raise UserError(
                f"The loss or a gradient was not finite at step {step}. No checkpoint was harmed. "
                "Lower the learning rates, or set NANOCHAT_DTYPE=float32."
            )
        self.scored_tokens += round(scored_tokens)
        state.smooth_train_loss = EMA * state.smooth_train_loss + (1 - EMA) * last_loss
        smooth_loss = state.smooth_train_loss / (1 - EMA ** (step + 1))
        state.total_training_time += seconds if step >= UNTIMED_STEPS else 0
        speed, mfu = self.batch_size / seconds, 100 * self.step_flops / seconds / self.runtime.peak_flops
        done, timed = min(1.0, self.progress(step + 1)), step + 1 - UNTIMED_STEPS
        if time.perf_counter() - self.printed_at > PRINT_EVERY or done == 1:
            self.printed_at = time.perf_counter()
            steps_left = (step + 1) * (1 - done) / done
            left = units.duration(steps_left * state.total_training_time / timed) if timed > 0 else "?"
            self.runtime.print(
                f"step {step + 1} ({done:.0%}) | loss {smooth_loss:.4f} | lr x{schedule.lr_factor:.2f} | "
                f"{speed:,.0f} tokens/s | {f'MFU {mfu:.1f}% | ' if mfu else ''}epoch {epoch} | {left} left"
            )
        return {
            "train/loss": smooth_loss,
            "train/loss_step": loss,
            "train/lrm": schedule.lr_factor,
            "train/dt": seconds,
            "train/tok_per_sec": speed,
            "train/mfu": mfu,
            "train/epoch": epoch,
        }
