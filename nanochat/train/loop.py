"""The training loop: save, evaluate and step until done. It is the same for every stage and every objective.

`stage.py` says what a stage supplies, and `step.py` is the step itself.
"""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress

import numpy as np
import torch

from nanochat.checkpoint import best, checkpoint
from nanochat.checkpoint.best import BestCopy
from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.checkpoint.meta import CheckpointMeta, Kernels, LoopState
from nanochat.checkpoint.runs import RunStart
from nanochat.common import provenance, timings, units
from nanochat.common.errors import Stopped, UserError
from nanochat.common.files import write_json
from nanochat.common.runtime import Interrupted
from nanochat.evals import bpb
from nanochat.model import backends, speedups
from nanochat.model.loss import skipped_flops
from nanochat.objectives.language_model import LanguageModel
from nanochat.train import folder, garbage, resume
from nanochat.train.metrics import MetricsLog, Standing, StepMetrics
from nanochat.train.optimizer import Optimizer, Schedule
from nanochat.train.prefetch import prefetched
from nanochat.train.settings import CommonSettings
from nanochat.train.stage import Setup, Stage, StepData
from nanochat.train.step import Learner, LossScale, StepResult, train_step

COMPILE_ON_CPU_FROM = 1e13  # FLOPs. A shorter run does not win back the time that compiling takes.
UNTIMED_STEPS = 11  # they include compilation
LOSS_SMOOTHING = 0.9  # the weight of the past in the moving average that is shown
PRINT_EVERY = 5  # seconds


def is_due(step: int, every: int, last_step: int = -1) -> bool:
    """An interval of 0 or less is never, not even at the last step."""
    return every > 0 and (step % every == 0 or step == last_step)


def will_compile(settings: CommonSettings, flops: float, device_type: str) -> bool:
    """Whether a run of so many FLOPs uses torch.compile."""
    if settings.no_compile or device_type == "mps":
        return False
    return device_type == "cuda" or flops >= COMPILE_ON_CPU_FROM or settings.always_compile


def dropout_seed(seed: int, step: int, rank: int) -> int:
    """A step's masks depend on nothing that came before, so a run resumes exactly. Its micro-batches draw in turn."""
    return int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])


class Trainer:
    """Owns what all stages have in common: the optimizer, the count of steps, the checkpoints and the log."""

    def __init__(self, stage: Stage):
        """Get the kernels and the optimizer ready. Nothing is written before `train`."""
        setup = stage.setup
        runtime = setup.runtime
        self.stage = stage
        self.settings = setup.settings
        self.runtime = runtime
        self.model = setup.model
        self.tokenizer = setup.tokenizer
        self.folder = checkpoint.tag_dir(setup.tag, setup.source)
        self.steps_seen = checkpoint.saved_steps(self.folder)  # to notice another run that saves there before we start
        runtime.print(heading(setup))

        network = self.model.network
        causal = self.model.objective.causal
        wants_compile = not setup.on_policy and will_compile(self.settings, setup.flops, runtime.device.type)
        self.compiled = speedups.accelerate(network, causal, wants_compile, runtime.print, runtime)
        self.attention = backends.describe(network, causal)
        self.learner: Learner = setup.policy or self.model
        self.fp8 = False
        if setup.fp8_recipe and speedups.fp8_applies(runtime.device, self.compiled, runtime.print):
            twin = speedups.fp8_twin(network, setup.fp8_recipe, self.compiled)  # it has the very same parameters
            self.learner = LanguageModel(twin, self.model.objective)
            self.fp8 = True

        self.loss_scale = LossScale(runtime)
        self.optimizer = Optimizer(network, setup.learning_rates, runtime, self.compiled)
        self.optimizer.scale_learning_rates(setup.lr_scale)

        self.step = 0  # updates made so far
        self.data_state = setup.data_state  # before the next step, whatever has been prefetched
        self.val_bpb: float | None = None
        self.totals = LoopState(
            min_val_bpb=None,
            smooth_train_loss=0.0,
            total_training_time=0.0,
            flops=0,
            next_token_flops=0,
            scored_tokens=0,
            val_step=0,
            best_step=None,
            best_val_bpb=None,
        )
        if setup.resume_from:
            self._restore(setup.resume_from)
        elif setup.optimizer_from:
            resume.load_optimizer(self.optimizer, setup.optimizer_from)

        self.first_step = self.step
        self.saved_step = self.step  # step 0 needs no checkpoint
        self.saved_at = time.monotonic()
        self.autosave_due = False  # on any rank, as of the last step
        self.printed_at = -math.inf
        for note in setup.notes:
            runtime.print(note)

    def _restore(self, saved: Checkpoint) -> None:
        if not resume.has_nothing_left(saved, self.settings):
            rank_states = resume.load_optimizer(self.optimizer, saved)
            self.loss_scale.restore(rank_states[0].get("loss_scale"))
        self.step = saved.step
        self.val_bpb = saved.meta["val_bpb"]
        self.totals.update(saved.meta["loop_state"])
        if "best_val_bpb" not in saved.meta["loop_state"]:  # its best weights were not kept, but their figure stands
            self.totals["best_val_bpb"] = self.totals["min_val_bpb"]
            self.totals["best_step"] = best.best_step(saved)
            self.totals["val_step"] = saved.step if saved.meta.get("finished") and self.val_bpb else 0
        self.totals["flops"], self.totals["next_token_flops"] = saved.flops()
        self.runtime.print(f"Resuming from step {saved.step}")

    def train(self) -> None:
        """Run to the end. On a signal, save and raise Stopped."""
        runtime = self.runtime
        folder.refuse_repeated_overwrite(self.settings)
        folder.refuse_name_of_a_step(self.stage.setup.tag, self.stage.setup.source)
        with ExitStack() as stack:
            if runtime.rank == 0:  # until its first checkpoint, nothing else shows that a run has taken the tag
                stack.enter_context(folder.claim(self.folder, self.steps_seen))
            folder.check_shared(self.folder, runtime)  # and every rank has passed its checks before anything is deleted
            start = self._start_meta()
            log = None
            if runtime.rank == 0:
                log = MetricsLog(self.folder, self.stage.setup.source, self.step, self.settings)
                stack.callback(log.close)
                if self.settings.overwrite:
                    folder.delete_after(self.folder, self.step)
                folder.delete_best_after(self.folder, self.step)
                write_json(RunStart(self.folder, self.step).meta_path, start)
            upcoming = stack.enter_context(closing(prefetched(self.stage, self.step)))
            stack.enter_context(runtime.stop.on_signals())
            stack.enter_context(garbage.no_full_collections())
            with suppress(Interrupted):
                self._loop(upcoming, log)
                runtime.print(f"Saved {Checkpoint(self.folder, self.step).model_path}")
                self._print_best()
                return
            # Only a signal leads here, and on all ranks at the same step.
            self._save(permanent=False)
        runtime.print(f"Stopped at step {self.step}, with nothing lost. To go on, run this again with --resume.")
        raise Stopped

    def _loop(self, upcoming: Iterator[StepData], log: MetricsLog | None) -> None:
        """Each round looks at the weights as they are, and then updates them. The last round only looks."""
        is_last = False
        while not is_last:
            is_last = self.stage.progress(self.step) >= 1
            # Saving comes first: an evaluation that dies must not take the weights with it.
            if is_last or is_due(self.step, self.settings.save_every):
                self._save(permanent=True)
            elif self.autosave_due:
                self._save(permanent=False)

            line = {**self._validate(is_last), **self.stage.evaluate(self.step, is_last, self.totals)}
            if not is_last:
                data, metrics = self._step(upcoming)
                line |= {**metrics, **(data.rollouts or {})}
                self._print_progress(data, metrics)
                just_compiled = self.compiled and self.step == self.first_step + 1
                if just_compiled or is_due(self.step, garbage.COLLECT_EVERY):
                    garbage.collect()
            if log:
                log.log(line)

    def _step(self, upcoming: Iterator[StepData]) -> tuple[StepData, StepMetrics]:
        """Make one update. If it raises, the trainer's state is still that of before the step."""
        with timings.measure("step", self.runtime) as timing:
            data = next(upcoming)
            schedule = self.stage.schedule(self.step, data)
            rank_tokens = self.stage.setup.batch_size // self.runtime.world_size
            # The ranks' clocks differ, so the step's all-reduce carries each one's wish to save.
            wants_save = 0 <= 60 * self.settings.save_minutes <= time.monotonic() - self.saved_at
            if self.model.network.dropout:
                torch.manual_seed(dropout_seed(self.settings.seed, self.step, self.runtime.rank))
            on_device = train_step(
                self.learner, self.optimizer, self.loss_scale, data.micro_batches, schedule, rank_tokens, wants_save
            )
            result = StepResult(*on_device.tolist())  # the step's one wait for the device
            if result.stop_requests:
                raise Interrupted
            # Under fp16 an overflowing gradient is routine: the update was skipped, and the scale is lower.
            if not math.isfinite(result.loss) or (result.found_inf and not self.loss_scale.enabled):
                raise UserError(
                    f"The loss or a gradient was not finite at step {self.step}. No checkpoint was harmed. "
                    "Lower the learning rates, or set NANOCHAT_DTYPE=float32."
                )
            timing.amount = 1 if self.stage.setup.on_policy else data.flops.total  # RL counts no FLOPs
        self._count(data, result, timing.seconds)
        return data, self._step_metrics(data, schedule, result, timing.seconds)

    def _count(self, data: StepData, result: StepResult, seconds: float) -> None:
        totals = self.totals
        totals["scored_tokens"] += round(result.n_tokens)
        totals["flops"] += data.flops.total
        totals["next_token_flops"] += data.flops.next_token
        # nanochat shows its last micro-batch's loss. In a mixed step, that would be of one kind of row only.
        shown_loss = result.loss if data.is_mixed else result.last_loss
        totals["smooth_train_loss"] = LOSS_SMOOTHING * totals["smooth_train_loss"] + (1 - LOSS_SMOOTHING) * shown_loss
        if self.step >= UNTIMED_STEPS:
            totals["total_training_time"] += seconds
        self.step += 1
        self.data_state = data.data_state
        self.autosave_due = result.save_requests > 0

    def _step_metrics(self, data: StepData, schedule: Schedule, result: StepResult, seconds: float) -> StepMetrics:
        """Of the step that was just counted."""
        metrics: StepMetrics = {
            "train/loss": self.totals["smooth_train_loss"] / (1 - LOSS_SMOOTHING**self.step),
            "train/loss_step": result.loss,
            "train/lrm": schedule.lr_factor,
            "train/dt": seconds,
            "train/epoch": int(data.epoch),
            "train/peak_memory": self.runtime.peak_memory,
        }
        if not self.stage.setup.on_policy:
            # MFU leaves out the logits that were never computed. This rank's stand for every rank's.
            skipped = sum(skipped_flops(self.model.network, batch.weights) for batch in data.micro_batches)
            flops_per_second = (data.flops.total - skipped * self.runtime.world_size) / seconds
            metrics["train/tok_per_sec"] = self.stage.setup.batch_size / seconds
            metrics["train/mfu"] = 100 * flops_per_second / self.runtime.peak_flops
        return metrics

    def _validate(self, is_last: bool) -> Standing:
        """The start of this step's line in the log, with the validation bpb if that is due."""
        standing: Standing = {"step": self.step, "total_training_time": self.totals["total_training_time"]}
        if not self.stage.setup.on_policy:
            standing["total_training_flops"] = self.totals["flops"]
        val_bpb = self.stage.validate(self.step, is_last)
        if val_bpb is None:
            return standing
        self.runtime.print(f"step {self.step} | validation bpb {bpb.show(val_bpb, self.model.objective.loss_is_bound)}")
        standing["val/bpb"] = val_bpb
        self.val_bpb = val_bpb
        self.totals["min_val_bpb"] = min(val_bpb, self.totals["min_val_bpb"] or math.inf)
        # A resumed run may validate its first step again, perhaps on other rows. That must not change the best.
        if self.step > self.totals["val_step"]:
            self.totals["val_step"] = self.step
            if val_bpb < (self.totals["best_val_bpb"] or math.inf):
                self._keep_as_best(val_bpb)
        if self.runtime.rank == 0:
            if 0 < self.step == self.saved_step:  # it was saved before this figure was known
                Checkpoint(self.folder, self.step).amend(val_bpb=val_bpb, loop_state=self.totals)
            folder.prune_best(self.folder, self.totals["best_step"])
        return standing

    def _keep_as_best(self, val_bpb: float) -> None:
        self.totals["best_step"] = self.step
        self.totals["best_val_bpb"] = val_bpb
        if not self._is_saved_for_good():
            BestCopy(self.folder, self.step).save(self.model, None, self._meta(permanent=False), self.runtime)

    def _is_saved_for_good(self) -> bool:
        """Whether this step's weights are in a permanent checkpoint."""
        saved = Checkpoint(self.folder, self.step)
        return self.runtime.gather(self.runtime.rank == 0 and folder.holds_permanent_weights(saved))[0]

    def _meta(self, permanent: bool) -> CheckpointMeta:
        meta: CheckpointMeta = {"tokenizer_sha256": self.tokenizer.digest, "user_config": self.settings.to_json()}
        meta |= self.stage.checkpoint_meta(self.step, self.data_state, self.totals)
        meta |= CheckpointMeta(
            passing=not permanent,
            finished=self.stage.progress(self.step) >= 1,
            val_bpb=self.val_bpb,
            loop_state=self.totals,
            provenance=provenance.describe(self.runtime),
            kernels=Kernels(attention=self.attention, compiled=self.compiled, fp8=self.fp8),
        )
        return meta

    def _start_meta(self) -> CheckpointMeta:
        """What `models` shows of a run that has no checkpoint yet."""
        return self._meta(permanent=False) | CheckpointMeta(
            step=self.step,
            steps=self.stage.setup.steps,
            model_config=self.model.network.config.to_json(),
            recipe=self.model.objective.recipe.to_json(),
        )

    def _save(self, permanent: bool) -> None:
        """A checkpoint that is not permanent is a rolling one, which later checkpoints replace."""
        runtime = self.runtime
        if self.step == self.saved_step or self._is_saved_for_good():
            return
        meta = self._meta(permanent)
        rank_state = self.optimizer.state_dict()
        rank_state["data"] = self.data_state
        rank_state["loss_scale"] = self.loss_scale.state()
        with timings.measure("save", runtime, amount=1):
            Checkpoint(self.folder, self.step).save(self.model, rank_state, meta, runtime)
        self.saved_step = self.step
        self.saved_at = time.monotonic()
        if runtime.rank == 0:
            folder.prune(self.folder, self.step)
            folder.prune_best(self.folder, self.totals["best_step"])

    def _print_best(self) -> None:
        step = self.totals["best_step"]
        val_bpb = self.totals["best_val_bpb"]
        if step and val_bpb and step != self.step:
            figure = bpb.show(val_bpb, self.model.objective.loss_is_bound)
            name = Checkpoint(self.folder, step).name
            self.runtime.print(f"Validation was best at step {step}, with {figure}. That model is {name}@best.")

    def _print_progress(self, data: StepData, metrics: StepMetrics) -> None:
        """One line every few seconds, and one at the end."""
        done = min(1.0, self.stage.progress(self.step))
        if time.perf_counter() - self.printed_at < PRINT_EVERY and done < 1:
            return
        self.printed_at = time.perf_counter()
        parts = [f"step {self.step} ({done:.0%})"]
        if data.rollouts:
            parts.append(f"reward {data.rollouts['reward']:.3f}")
        else:
            parts.append(f"loss {metrics['train/loss']:.4f}")
        parts.append(f"lr x{metrics['train/lrm']:.2f}")
        if "train/tok_per_sec" in metrics:
            parts.append(f"{metrics['train/tok_per_sec']:,.0f} tokens/s")
        if metrics.get("train/mfu"):
            parts.append(f"MFU {metrics['train/mfu']:.1f}%")
        parts.append(f"epoch {metrics['train/epoch']}")
        parts.append(f"{self._time_left(done)} left")
        self.runtime.print(" | ".join(parts))

    def _time_left(self, done: float) -> str:
        timed_steps = self.step - UNTIMED_STEPS
        if timed_steps <= 0:
            return "?"
        steps_left = self.step * (1 - done) / done
        return units.duration(steps_left * self.totals["total_training_time"] / timed_steps)


def heading(setup: Setup) -> str:
    """Two lines: the model, and the size of the run."""
    runtime = setup.runtime
    network = setup.model.network
    config = network.config
    n_parameters = sum(parameter.numel() for parameter in network.parameters())
    steps = f"{setup.steps} steps" if setup.steps else "One epoch, in steps"
    tokens = f"up to {setup.batch_size}" if setup.on_policy else f"{setup.batch_size}"
    flops = f", {setup.flops:.2e} FLOPs" if setup.flops else ""
    return (
        f"{setup.tag}: {setup.title or setup.model.objective.title}; {config.n_layer} layers x {config.n_embd}, "
        f"{units.count(n_parameters)} parameters, context {config.sequence_len}, vocabulary {config.vocab_size}\n"
        f"{steps} of {tokens} tokens{flops}, on {runtime.world_size} x {runtime.device_name} in {runtime.dtype}"
    )
