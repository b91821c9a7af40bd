"""Supervised fine-tuning (SFT): a base model learns to write the assistant's side of conversations."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanochat import units
from nanochat.data.conversation import Conversations
from nanochat.data.tokenizer import Tokenizer
from nanochat.evals import bpb
from nanochat.files import file_digest
from nanochat.objectives.base import Batch
from nanochat.runtime import Runtime
from nanochat.serve.engine import Engine
from nanochat.train.chat_loader import ChatLoader
from nanochat.train.checkpoint import Checkpoint
from nanochat.train.loop import Run, is_due
from nanochat.train.optimizer import LearningRates, Schedule
from nanochat.train.plan import count_micro_batches
from nanochat.train.settings import Settings, SftSettings

INHERITED = ("max_seq_len", "device_batch_size", "total_batch_size", "embedding_lr", "unembedding_lr", "matrix_lr")


def inherit(settings: SftSettings, base_meta: dict[str, Any]) -> dict[str, Any]:
    """The settings that come from the base model unless they are given."""
    known = vars(Settings(total_batch_size=2**19)) | base_meta.get("user_config", {}) | base_meta
    return {name: known[name] if getattr(settings, name) is None else getattr(settings, name) for name in INHERITED}


def lr_factor(settings: SftSettings, progress: float) -> float:
    progress = min(progress, 1.0)  # an epoch's last step overshoots, which would make the factor negative
    if progress < settings.warmup_ratio:
        return progress / settings.warmup_ratio
    if progress <= 1 - settings.warmdown_ratio:
        return 1.0
    left = (1 - progress) / settings.warmdown_ratio
    return left + (1 - left) * settings.final_lr_frac


class FineTuning(Run):
    source = "sft"

    def __init__(
        self, settings: SftSettings, base: Checkpoint, train: Conversations, val: Conversations, runtime: Runtime
    ):
        self.settings, self.base, tokenizer = settings, base, Tokenizer.load()
        values = inherit(settings, base.meta)
        shape, batch_size = (values["device_batch_size"], values["max_seq_len"]), values["total_batch_size"]
        self.micro_batches = count_micro_batches(batch_size, *shape, runtime.world_size)
        objective = base.load(tokenizer, runtime)
        self.loader = ChatLoader(train, objective, tokenizer, shape, settings.seed, runtime)
        validation = ChatLoader(val, objective, tokenizer, shape, bpb.SEED, runtime, validation=True)
        n_batches = bpb.count_batches(settings.eval_tokens, *shape, runtime.world_size, "--eval-tokens")
        steps = settings.num_iterations if settings.num_iterations > 0 else None
        self.batches, val_batches = self.loader.endless(), validation.endless()
        if settings.data:  # it may be small, so every conversation must count, and count once
            steps = steps or math.ceil(max(runtime.gather(sum(1 for _ in self.loader.epoch()))) / self.micro_batches)
            self.loader.used = 0
            self.batches = itertools.chain.from_iterable(map(self.loader.epoch, itertools.count()))
            val_batches = validation.epoch()
        self.validation = list(itertools.islice(val_batches, n_batches))
        self.waiting = list(itertools.islice(self.batches, self.micro_batches + 1))  # a step's batches, and one more
        self.epochs = 0.0

        rates = (values["embedding_lr"], values["unembedding_lr"], values["matrix_lr"], Settings.scalar_lr)
        named = replace(settings, model_tag=base.tag, model_step=base.step, objective=base.objective)
        super().__init__(named, base.tag, objective, tokenizer, LearningRates(*rates), batch_size, steps, runtime)
        self.decay = base.load_optimizer(self.optimizer) if settings.load_optimizer and base.optimizer_paths() else 0.0
        for group in self.optimizer.groups:
            group["initial_lr"] *= settings.init_lr_frac
        runtime.print(f"{len(train)} conversations to train on, {len(val)} to validate on")
        if steps and steps < 10 and settings.num_iterations == -1:
            runtime.print("So few steps teach little. For more, lower --total-batch-size or set --num-iterations.")

    def progress(self, step: int) -> float:
        return step / self.steps if self.steps else self.epochs

    def next_step(self, step: int) -> tuple[Iterator[Batch], Schedule]:
        # As in nanochat, an epoch's progress counts the batch after this step's. All ranks go by the furthest.
        self.epochs = max(self.runtime.gather(self.loader.epochs))
        batches, self.waiting = self.waiting[:-1], self.waiting[-1:]
        factor = lr_factor(self.settings, (step + 0.5) / self.steps if self.steps else self.epochs)
        return iter(batches), Schedule(factor, 0.85 + 0.1 * min(step / 300, 1), self.decay)

    def prefetch(self) -> int:
        self.waiting += itertools.islice(self.batches, self.micro_batches)
        return int(self.epochs) + 1

    def validate(self, step: int, last: bool) -> float | None:
        due = last or is_due(step, self.settings.eval_every)
        return bpb.of_batches(self.objective, self.validation, self.tokenizer, self.runtime) if due else None

    def evaluate(self, step: int, last: bool) -> dict[str, Any]:
        if last and self.runtime.rank == 0:
            print(
                f"Supervised {units.count(self.scored_tokens)} of the {units.count(step * self.batch_size)} tokens "
                f"in about {self.epochs:.1f} epoch(s)"
            )
            engine = Engine(self.base.tag, self.objective, self.tokenizer, is_chat=True)
            for prompt in self.settings.sample_prompts or ():
                job = engine.prompt_job(prompt, 64, engine.sampling(temperature=0))
                print(f"  {prompt!r} -> {engine.text(self.objective.generate([job])[0].tokens)!r}")
        return {"supervised_tokens": self.scored_tokens}

    def meta(self) -> dict[str, Any]:
        return {
            "objective": self.base.objective,
            "supervised_tokens": self.scored_tokens,
            **origin(self.settings, self.base),
        }


def origin(settings: SftSettings, base: Checkpoint) -> dict[str, Any]:
    """What went into a chat model, besides its settings."""
    files = [*(settings.data or ()), *(settings.val_data or ())]
    return {"base_sha256": file_digest(base.model_path), "data_sha256": [file_digest(Path(file)) for file in files]}
