"""Next-token prediction: nanochat's own objective."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nanochat.objectives.base import Batch, Event, Noise, Objective, Sampling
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

    def queries(self, span: Span, scoring: Scoring) -> Iterator[Query]:
        yield next_token_query(span, self.first_visible(span.start - 1))

    def describe(self, scoring: Scoring) -> str:
        return "exact"

    def decode(self, prompt: list[int], n_tokens: int, sampling: Sampling) -> Iterator[Event]:
        rng = torch.Generator().manual_seed(sampling.seed)
        tokens = list(prompt)
        for position in range(n_tokens):
            [event] = self.choose(tokens, [len(tokens) - 1], sampling, rng)
            tokens.append(event.token)
            yield event._replace(position=position)
