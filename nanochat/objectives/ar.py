"""Next-token prediction: nanochat's own objective."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from nanochat.model.cache import KVCache
from nanochat.model.gpt import IGNORE
from nanochat.objectives.base import Batch, Example, Noise, Objective
from nanochat.objectives.decoding import MASK, Draft, Job, Pass, Writing
from nanochat.objectives.scoring import Query, Scoring, Span


def next_token_query(span: Span, first: int) -> Query:
    """Feed the tokens from `first` on. The output at position i - 1 predicts token i."""
    positions = np.arange(span.start, len(span.tokens)) - 1 - first
    return Query(span.tokens[first:-1], positions, span.tokens[span.start :])


class Autoregressive(Objective):
    recipe = "AR"
    causal = True
    extra_tokens = 0
    loss_is_bound = False

    def training_batch(self, rows: Tensor, noise: Noise) -> Batch:
        return Batch(rows[:, :-1], rows[:, 1:], torch.ones(rows[:, 1:].shape))

    def validation_batch(self, rows: Tensor, noise: Noise) -> Batch:
        return self.training_batch(rows, noise)

    def chat_examples(
        self, tokens: np.ndarray, learned: np.ndarray, length: int, rng: np.random.Generator, validation: bool
    ) -> list[Example]:
        targets = np.append(np.where(learned, tokens, IGNORE)[1:], IGNORE)
        return [Example(tokens, targets, targets != IGNORE)] if learned.any() else []

    def queries(self, span: Span, scoring: Scoring) -> Iterator[Query]:
        yield next_token_query(span, self.first_visible(span.start - 1))

    def describe(self, scoring: Scoring) -> str:
        return "exact"

    def fill(self, draft: Draft) -> Writing:
        text = draft.job.prompt + draft.tokens
        logits = yield Pass(text, [len(text) - 1])
        draft.tokens.append(MASK)
        draft.draw([len(draft.tokens) - 1], logits)

    def reader(self, jobs: Sequence[Job]) -> Callable[[dict[int, Pass]], Sequence[Tensor]]:
        cache = KVCache(self.model, len(jobs), max(len(job.prompt) + job.max_tokens for job in jobs))
        rows = list(range(len(jobs)))

        def read(passes: dict[int, Pass]) -> Sequence[Tensor]:
            if len(passes) < len(rows):
                cache.keep([rows.index(row) for row in passes])
                rows[:] = passes
            return self.model.logits(cache.last_hidden([each.tokens for each in passes.values()])).split(1)

        return read
