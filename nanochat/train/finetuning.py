"""Supervised fine-tuning (SFT): a base or chat model learns to write the assistant's side of conversations."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nanochat.checkpoint.checkpoint import Checkpoint, tag_dir
from nanochat.checkpoint.meta import CheckpointMeta, DataState, LoopState
from nanochat.common import units
from nanochat.common.errors import UserError
from nanochat.common.files import file_digest
from nanochat.common.runtime import Runtime
from nanochat.data.conversation import READER_VERSION, Conversations
from nanochat.data.tokenizer import Tokenizer
from nanochat.engine import Engine
from nanochat.evals import bpb
from nanochat.objectives.protocol import Objective
from nanochat.train import resume
from nanochat.train.chat_loader import ChatLoader
from nanochat.train.chat_settings import RlSettings, SftSettings
from nanochat.train.chat_validation import reply_bpb, sample_reply_tokens
from nanochat.train.inheritance import handed_down, inherit, step_flops
from nanochat.train.loop import is_due
from nanochat.train.metrics import Evaluations
from nanochat.train.optimizer import LearningRates, Schedule
from nanochat.train.plan import REFERENCE_BATCH, count_micro_batches
from nanochat.train.settings import Settings
from nanochat.train.stage import Setup, StepData

REFERENCE_LR_FRAC = 0.8  # nanochat's --init-lr-frac, which suits a batch of REFERENCE_BATCH tokens or more
MOMENTUM_WARMUP_STEPS = 300
SAMPLE_TOKENS = 64  # the most of a reply to one of --sample-prompts

ChatCore = Callable[[Engine], Evaluations]
Reader = Callable[[int], tuple[Conversations, Conversations]]  # the reader's version -> (training, validation)


class FineTuning:
    """A stage for the Trainer.

    Its length is --num-iterations, or else one epoch. The steps of an epoch of --data are counted beforehand. The
    usual tasks are too large for that, so there `steps` is None, and the schedule follows the loader, as in nanochat.
    """

    def __init__(
        self,
        settings: SftSettings,
        base: Checkpoint,
        read: Reader,
        runtime: Runtime,
        chatcore: ChatCore | None = None,
    ):
        """Make all checks, and load the model and the data. All ranks call it together."""
        self.settings = settings
        self.base = base
        self.tag = out_tag(settings, base)
        self.chatcore = chatcore
        self.origin = origin(base, settings.data, settings.val_data)
        tokenizer, saved = start_from(base, "sft", settings, self.origin, runtime)
        runtime = runtime.for_training((saved or base).trained_in)
        self.runtime = runtime
        self.reader_version = saved.meta.get("reader_version", 1) if saved else READER_VERSION
        train, val = read(self.reader_version)

        values = inherit(settings, handed_down(base))
        if saved and "sft_settings" in saved.meta:
            values = inherit(settings, saved.meta["sft_settings"])
        self.inherited = values
        n_rows = values["device_batch_size"]
        length = values["max_seq_len"]
        batch_size = values["total_batch_size"]
        self.n_micro_batches = count_micro_batches(batch_size, n_rows, length, runtime.world_size)
        lr_frac = init_lr_frac(settings, batch_size, saved)
        model = (saved or base).load(runtime)
        self.step_flops = step_flops(model.objective, batch_size // length, length)

        # The user's own data may be small, so there every conversation must count, and count once.
        whole_epochs = bool(settings.data)
        shape = (n_rows, length)
        share = left_to_right_share(settings, model.objective, saved)
        self.loader = ChatLoader(
            train, model.objective, tokenizer, shape, settings.seed, runtime, whole_epochs, left_to_right_share=share
        )
        val_loader = ChatLoader(
            val, model.objective, tokenizer, shape, bpb.SEED, runtime, whole_epochs, validation=True
        )
        n_packs = bpb.count_batches(settings.eval_tokens, n_rows, length, runtime.world_size, "--eval-tokens")
        self.val_batches = [batch for pack in itertools.islice(val_loader.epoch(), n_packs) for batch in pack]
        self.val_spans = []
        if model.objective.supports("scoring"):
            self.val_spans = sample_reply_tokens(val, tokenizer, length, settings.eval_tokens)

        optimizer_from = None
        if saved:
            self.steps = saved.meta["steps"]
            self.muon_decay = saved.meta["muon_decay"]
            self.epochs_at = {saved.step: saved.meta["epochs"] or 0.0}  # for each step, the epochs done before it
            states = resume.data_states(saved, settings)
            if states:
                self.loader.restore(states)
        else:
            # RL's moments are those of another loss, whose gradients have another size.
            if settings.load_optimizer and base.source != "rl" and base.optimizer_paths():
                optimizer_from = base
            self.steps = self._count_steps()
            self.muon_decay = last_muon_decay(base) if optimizer_from else 0.0
            self.epochs_at = {0: 0.0}

        stored_settings = replace(
            settings,
            model_tag=base.name,
            model_step=base.step,
            objective=base.objective,
            init_lr_frac=lr_frac,
            left_to_right_share=share,
        )
        self.setup = Setup(
            source="sft",
            tag=self.tag,
            settings=stored_settings,
            runtime=runtime,
            model=model,
            tokenizer=tokenizer,
            learning_rates=LearningRates(
                values["embedding_lr"], values["unembedding_lr"], values["matrix_lr"], Settings.scalar_lr
            ),
            batch_size=batch_size,
            steps=self.steps,
            flops=self.steps * self.step_flops.total if self.steps else 0,
            resume_from=saved,
            data_state=self.loader.state(),
            lr_scale=lr_frac,
            optimizer_from=optimizer_from,
            notes=self._notes(len(train), len(val), length),
        )

    def _count_steps(self) -> int | None:
        if self.settings.num_iterations > 0:
            return self.settings.num_iterations
        if not self.settings.data:
            return None
        n_packs = sum(1 for _ in self.loader.fork().epoch())
        return math.ceil(max(self.runtime.gather(n_packs)) / self.n_micro_batches)

    def _notes(self, n_train: int, n_val: int, length: int) -> list[str]:
        notes = [f"{n_train} conversations to train on, {n_val} to validate on"]
        if self.settings.data and self.reader_version != READER_VERSION:
            notes.append("This run began under an earlier release, and reads its files as that did.")
        if self.settings.data and self.runtime.rank == 0:
            skipped, cut = self.loader.too_long()
            if skipped or cut:
                notes.append(
                    f"For rows of {length} tokens, {skipped} of them are skipped, "
                    f"their reply starting too late, and {cut} are cut."
                )
        if self.steps and self.steps < 10 and self.settings.num_iterations == -1:
            notes.append("So few steps teach little. For more, lower --total-batch-size or set --num-iterations.")
        return notes

    def step_data(self, step: int) -> StepData:
        micro_batches = []
        for _ in range(self.n_micro_batches):
            micro_batches += next(self.loader)
        # Where the schedule follows the loader, nanochat counts the batch after this step's too.
        epochs = self.loader.epochs if self.steps else self.loader.epochs_after_one_more()
        return StepData(micro_batches, self.loader.state(), self.step_flops, epoch=1 + epochs)

    def schedule(self, step: int, data: StepData) -> Schedule:
        """It also notes how far the data goes, for this is the one place where the ranks can compare that."""
        epochs = max(self.runtime.gather(data.epoch)) - 1  # all ranks go by the furthest
        self.epochs_at[step + 1] = epochs
        progress = (step + 0.5) / self.steps if self.steps else epochs
        momentum = 0.85 + 0.1 * min(step / MOMENTUM_WARMUP_STEPS, 1)
        return Schedule(lr_factor(self.settings, progress), momentum, self.muon_decay)

    def progress(self, step: int) -> float:
        return step / self.steps if self.steps else self.epochs_at[step]

    def validate(self, step: int, is_last: bool) -> float | None:
        if self._validates(step, is_last):
            return bpb.of_batches(self.setup.model, self.val_batches, self.setup.tokenizer, self.runtime)
        return None

    def _validates(self, step: int, is_last: bool) -> bool:
        return is_last or is_due(step, self.settings.eval_every)

    def evaluate(self, step: int, is_last: bool, totals: LoopState) -> Evaluations:
        """Left-to-right bpb and ChatCORE if due, and at the end a summary and the replies to --sample-prompts."""
        evaluations: Evaluations = {"supervised_tokens": totals["scored_tokens"]}
        if self.val_spans and self._validates(step, is_last):
            evaluations |= self._left_to_right(step)
        if self.chatcore and step > 0 and (is_last or is_due(step, self.settings.chatcore_interval)):
            evaluations |= self.chatcore(self._engine())
            if "chatcore_metric" in evaluations:
                self.runtime.print(f"step {step} | ChatCORE {evaluations['chatcore_metric']:.4f}")
        if is_last and self.runtime.rank == 0:
            print(
                f"Supervised {units.count(totals['scored_tokens'])} of the "
                f"{units.count(step * self.setup.batch_size)} tokens in about {self.epochs_at[step]:.1f} epoch(s)"
            )
            for prompt in self.settings.sample_prompts or ():
                print(f"  {prompt!r} -> {self._reply(prompt)!r}")
        return evaluations

    def _left_to_right(self, step: int) -> Evaluations:
        value, standard_error = reply_bpb(self.setup.model, self.val_spans, self.setup.tokenizer, self.runtime)
        margin = "" if standard_error is None else f" ± {standard_error:.4f}"
        self.runtime.print(
            f"step {step} | left-to-right bpb {value:.4f}{margin}, on {len(self.val_spans)} reply tokens"
        )
        return {"val/chain_bpb": value, "val/chain_standard_error": standard_error}

    def _engine(self) -> Engine:
        return Engine(self.tag, self.setup.model, self.setup.tokenizer, is_chat=True)

    def _reply(self, prompt: str) -> str:
        engine = self._engine()
        request = engine.prompt_request(prompt, SAMPLE_TOKENS, engine.sampling(temperature=0))
        [reply] = engine.model.generate([request])
        return engine.text(reply.tokens)

    def checkpoint_meta(self, step: int, data_state: DataState, totals: LoopState) -> CheckpointMeta:
        own: CheckpointMeta = {
            "objective": self.base.objective,
            "sft_settings": self.inherited,
            "reader_version": self.reader_version,
            "muon_decay": self.muon_decay,
            "steps": self.steps,
            "epochs": self.epochs_at[step],
            "supervised_tokens": totals["scored_tokens"],
        }
        return own | self.origin


def init_lr_frac(settings: SftSettings, batch_size: int, saved: Checkpoint | None) -> float:
    """The fraction of the inherited learning rates that the run peaks at. `saved` is the run, if it is resumed.

    Those rates are the base run's flags, which pretraining scaled by the square root of its batch. Unscaled, they would
    be 13 times pretraining's at a batch of 2,048 tokens. Above the reference batch they stay unscaled, as in nanochat.
    """
    if settings.init_lr_frac is not None:
        return settings.init_lr_frac
    if saved:
        return saved.meta["user_config"]["init_lr_frac"]
    batch_scale = math.sqrt(batch_size / REFERENCE_BATCH)
    return REFERENCE_LR_FRAC * min(batch_scale, 1.0)


def left_to_right_share(settings: SftSettings, objective: Objective, saved: Checkpoint | None) -> float:
    """The flag's value, or else that of the run so far, or else the objective's default."""
    if settings.left_to_right_share and not objective.left_to_right_share:
        raise UserError(f"--left-to-right-share is for masked diffusion, and not {objective.title}. Drop that flag.")
    if settings.left_to_right_share is not None:
        return settings.left_to_right_share
    if saved:
        return saved.meta["user_config"].get("left_to_right_share", 0.0)
    return objective.left_to_right_share


def lr_factor(settings: SftSettings, progress: float) -> float:
    """It rises from 0, stays at 1, and falls to --final-lr-frac."""
    progress = min(progress, 1.0)  # an epoch's last step overshoots, which would make the factor negative
    if progress < settings.warmup_ratio:
        return progress / settings.warmup_ratio
    if progress <= 1 - settings.warmdown_ratio:
        return 1.0
    warmdown_left = (1 - progress) / settings.warmdown_ratio
    return warmdown_left + (1 - warmdown_left) * settings.final_lr_frac


def last_muon_decay(base: Checkpoint) -> float:
    """In nanochat the weight decay of pretraining's last step comes along with the optimizer's state, and stays."""
    with resume.reading_optimizer_files(base):
        return base.rank_states()[0]["param_groups"][-1]["weight_decay"]


# Building on another stage's model. RL does so too.


def require(parent: Checkpoint, *parts: str) -> None:
    """Raise unless the model's objective has these of the optional parts in objectives/protocol.py."""
    objective = parent.make_objective()
    for part in parts:
        if not objective.supports(part):
            raise objective.unsupported(part)


def out_tag(settings: SftSettings | RlSettings, parent: Checkpoint) -> str:
    return parent.tag if settings.out_tag is None else settings.out_tag


def origin(parent: Checkpoint, data: list[str] | None, val_data: list[str] | None) -> CheckpointMeta:
    """What went into a chat model, besides its settings."""
    files = [*(data or ()), *(val_data or ())]
    inputs: CheckpointMeta = {"base_sha256": parent.digest, "data_sha256": [file_digest(Path(file)) for file in files]}
    if "short_share" in parent.meta:  # for the model's title
        inputs["short_share"] = parent.meta["short_share"]
    return inputs


def origin_changes(saved: Checkpoint, now: CheckpointMeta) -> list[str]:
    changes = []
    for key, name in [("base_sha256", "the model that it starts from"), ("data_sha256", "its data")]:
        if key in saved.meta and saved.meta.get(key) != now.get(key):
            changes.append(f"{name} had SHA-256 {saved.meta.get(key)} and now has {now.get(key)}")
    return changes


def start_from(
    parent: Checkpoint, source: str, settings: SftSettings | RlSettings, inputs: CheckpointMeta, runtime: Runtime
) -> tuple[Tokenizer, Checkpoint | None]:
    """The tokenizer, and the stage's own checkpoint if that is to be resumed. `inputs` is the stage's `origin`."""
    tokenizer = parent.tokenizer()
    parent.check(tokenizer)
    tokenizer.keep()  # the parent may have brought its own, and what comes of it will need that
    folder = tag_dir(out_tag(settings, parent), source)
    saved = resume.starting_point(folder, settings, runtime, "--out-tag")
    if saved:
        resume.refuse_changes(saved, origin_changes(saved, inputs))
    return tokenizer, saved
