"""The time, memory and disk that each kind of work is estimated to take.

The names and units of the parts are those under which the commands time them, in `nanochat.timings`.
"""

from dataclasses import dataclass

from nanochat.evals.early_stopping import EXPECTED_FRACTION
from nanochat.inference.batching import MAX_LOGITS
from nanochat.inference.sampling import BLOCK
from nanochat.inference.scoring import Scoring
from nanochat.objectives import OBJECTIVES
from nanochat.pipeline.machine import DISK_BYTES_PER_SECOND, DOWNLOAD_BYTES_PER_SECOND, UNCOMPILED_SPEED, Machine
from nanochat.pipeline.sizes import ChatSize, TaskSize, bytes_per_token
from nanochat.pipeline.stage import Work
from nanochat.train.plan import Plan, row_flops

PASSES_UNTIL_A_MISS = 1.5  # a denoiser's, on a task that wants the very text
USUAL_OPTIONS = 4
ITEM_SECONDS = 0.002  # to build and tokenize an item's prompts
REPLY_TOKENS = 200  # of a written answer
SCORED_LOGIT_BYTES = 12  # the logit cap holds three fp32 copies at once


@dataclass(frozen=True)
class Effort:
    """How a denoiser's answers are scored."""

    scoring: Scoring = Scoring()
    all_losses: bool = False


@dataclass(frozen=True)
class Estimator:
    """For one model, on some of a machine's ranks."""

    plan: Plan
    machine: Machine
    ranks: int

    # Time

    def steps(self, flops: float, compiled: bool, fp8: bool = False) -> Work:
        assumptions = self.machine.assumptions
        mfu = assumptions.fp8_training_mfu if fp8 else assumptions.training_mfu
        if not compiled:  # and so not in fp8 either
            mfu = assumptions.training_mfu * UNCOMPILED_SPEED[self.machine.kind]
        return Work("step", flops, flops / (mfu * self.machine.peak_flops_of(self.ranks)), repeats=True)

    def saves(self, count: float) -> Work:
        return Work("save", count, count * self.checkpoint_bytes / DISK_BYTES_PER_SECOND)

    def bpb(self, tokens: float, length: int, repeats: bool = False) -> Work:
        """The loss on rows of `length` tokens."""
        ar_flops, own_flops = row_flops(self.plan.settings, self.plan.config, self.plan.recipe)
        fed = tokens * own_flops / ar_flops  # with any noisy stream
        return Work("bpb", tokens / length, self._scoring_seconds(fed), repeats)

    def left_to_right(self, positions: int, rows: float, denoiser: bool) -> Work:
        """The likelihood of single tokens, spread over some rows. A causal model reads each row once."""
        length = self.plan.config.sequence_len
        if not denoiser:
            return Work("chain", positions, self._scoring_seconds(min(positions, rows) * length))
        fed = min(positions, rows) * length + positions * BLOCK if self._is_causal else positions * length / 2
        return Work("chain", 2 * positions, self._scoring_seconds(2 * fed))  # at two strides

    def core(self, tasks: dict[str, TaskSize], max_per_task: int, denoiser: bool, effort: Effort) -> list[Work]:
        work = []
        for label, size in tasks.items():
            items = size.items if max_per_task == -1 else min(max_per_task, size.items)
            seconds = self._scoring_seconds(self._item_tokens(size, denoiser, effort)) + ITEM_SECONDS / self.ranks
            work.append(Work(f"core/{label}", items, items * seconds))
        return work

    def _item_tokens(self, size: TaskSize, denoiser: bool, effort: Effort) -> float:
        """How many tokens the network is fed for one item."""
        prompt = min(self.tokens(size.prompt_bytes), self.plan.config.reach)
        answer = max(1.0, self.tokens(size.answer_bytes))
        if not denoiser:
            return prompt + answer
        if not size.has_options:
            passes = min(answer, PASSES_UNTIL_A_MISS)
        elif effort.scoring.method == "bound":  # each draw is a pass over an option, or over each of its blocks
            windows = answer / self.plan.objective.lookahead if self._is_causal else min(answer, USUAL_OPTIONS)
            passes = effort.scoring.draws * windows
        elif effort.all_losses or self._is_causal:
            passes = answer
        else:  # an item stops once its verdict is known
            passes = answer * EXPECTED_FRACTION
        if self._is_causal:  # the prompt is read once
            return prompt + answer + passes * self.plan.objective.lookahead
        return max(1.0, passes) * (prompt + BLOCK)

    def chat_task(self, name: str, size: ChatSize, problems: int, reply_tokens: int, batch_size: int) -> Work:
        """A reply of one token is a choice among letters."""
        prompt_tokens = self.tokens(size.row_bytes)
        if reply_tokens == 1:
            return Work(f"chat/{name}", problems, problems * self._scoring_seconds(prompt_tokens))
        seconds = self.decoding_seconds(problems, prompt_tokens, reply_tokens, batch_size)
        return Work(f"chat/{name}", problems * reply_tokens, seconds)

    def decoding_seconds(self, texts: int, prompt_tokens: float, new_tokens: int, batch_size: int) -> float:
        """At one token a pass. A bidirectional model has no cache, and reads the whole text in every pass."""
        machine = self.machine
        devices = self.ranks if machine.kind == "cuda" else 1
        batches = max(1.0, texts / (batch_size * devices))
        waiting = self.plan.config.n_layer * machine.assumptions.layer_seconds + self.weight_bytes / machine.bandwidth
        fed = prompt_tokens + new_tokens if self._is_causal else new_tokens * (prompt_tokens + new_tokens / 2 + BLOCK)
        return batches * new_tokens * waiting + self._scoring_seconds(texts * fed)

    def _scoring_seconds(self, tokens: float) -> float:
        flops = tokens * self.plan.config.flops_per_token() / 3  # forward is a third of forward and backward
        return flops / (self.machine.assumptions.scoring_mfu * self.machine.peak_flops_of(self.ranks))

    # Memory and disk

    @property
    def weight_bytes(self) -> float:
        """The matrices are stored in fp32, and the embeddings in the compute dtype."""
        config = self.plan.config
        return 4 * config.scaling_params + self.machine.dtype.itemsize * config.embedding_params

    @property
    def checkpoint_bytes(self) -> float:
        """Muon keeps one moment of each matrix. AdamW keeps two, of the embeddings and the output layer."""
        config = self.plan.config
        adamw_bytes = self.machine.dtype.itemsize * config.embedding_params + 4 * config.output_rows * config.n_embd
        return 2 * self.weight_bytes + adamw_bytes

    def forward_bytes(self, tokens: float) -> float:
        """What a pass without gradients needs beside the weights: one layer's activations, and the logits."""
        config = self.plan.config
        activations = 16 * tokens * config.n_embd * self.machine.dtype.itemsize
        loss_chunk = 14 * min(2**28, tokens / 4 * config.output_rows)
        scored_logits = SCORED_LOGIT_BYTES * min(MAX_LOGITS, self.machine.scoring_tokens * config.vocab_size)
        return activations + max(loss_chunk, scored_logits)

    # Helpers

    def tokens(self, text_bytes: float) -> float:
        return text_bytes / bytes_per_token(self.plan.config.vocab_size)

    @property
    def _is_causal(self) -> bool:
        return OBJECTIVES[self.plan.settings.objective].causal


def starting(machine: Machine, compiles: bool = False) -> Work:
    """A rehearsal pays this in full, so it is not scaled up."""
    assumptions = machine.assumptions
    seconds = assumptions.start_seconds + assumptions.compile_seconds if compiles else assumptions.start_seconds
    return Work("start", 1, seconds)


def downloading(size: float) -> Work:
    return Work("download", size, size / DOWNLOAD_BYTES_PER_SECOND)


def times_due(every: int, steps_done: int, steps: int) -> int:
    """How often something that is due every so many steps, and at the end, is still to come."""
    if every <= 0:
        return 0
    return (steps - 1) // every - steps_done // every + 1
