"""Next-token prediction: nanochat's own objective. The output at position i - 1 predicts token i."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from nanochat.inference.sampling import SampledToken
from nanochat.inference.scoring import Scoring, ScoringRequest, Span
from nanochat.inference.sequence import ForwardInput, SequenceState
from nanochat.model.gpt import GPT, IGNORE
from nanochat.model.loss import weighted_cross_entropy
from nanochat.objectives.batch import Batch, Example, hidden_states
from nanochat.objectives.noise import Noise
from nanochat.objectives.protocol import Objective, RowFlops


def next_token_request(span: Span, first: int) -> ScoringRequest:
    """One pass scores the whole span. It feeds the tokens from `first` on."""
    positions = np.arange(span.start, len(span.tokens)) - 1 - first
    return ScoringRequest(span.tokens[first:-1], positions, span.tokens[span.start :], prefix_group=span.prefix_group)


class Autoregressive(Objective):
    causal = True
    loss_is_bound = False

    @property
    def title(self) -> str:
        return "AR"

    def row_flops(self) -> RowFlops:
        return RowFlops(next_token=self.config.sequence_len * self.config.flops_per_token(), denoising=0)

    def training_batch(self, rows: Tensor, noise: Noise) -> Batch:
        inputs = rows[:, :-1]  # (B, T)
        targets = rows[:, 1:]  # (B, T)
        is_text = targets < self.config.vocab_size  # a marker of `fim.py` is only read
        targets = targets.where(is_text, IGNORE)
        return Batch(inputs, targets, weights=is_text.float(), n_tokens=int(is_text.sum()), causal=True)

    def validation_batch(self, rows: Tensor, noise: Noise) -> Batch:
        return self.training_batch(rows, noise)

    def loss(self, network: GPT, batch: Batch) -> Tensor:
        return weighted_cross_entropy(network, hidden_states(network, batch), batch.targets, batch.weights)

    validation_loss = loss  # this very function, whatever a subclass adds to its own `loss`

    def scoring_requests(self, span: Span, scoring: Scoring) -> Iterator[ScoringRequest]:
        yield next_token_request(span, self.config.first_visible(span.start - 1))

    def describe_scoring(self, scoring: Scoring) -> str:
        return "exact"

    def next_input(self, state: SequenceState) -> ForwardInput:
        text = state.request.prompt + state.tokens
        return ForwardInput(text, positions=[len(text) - 1], predicts=[len(state.tokens)])

    def commit(self, state: SequenceState, sampled: list[SampledToken]) -> None:
        state.append(sampled[0].token, sampled[0].confidence)

    def chat_examples(
        self, tokens: np.ndarray, loss_mask: np.ndarray, length: int, rng: np.random.Generator, validation: bool
    ) -> list[Example]:
        if not loss_mask.any():
            return []
        next_tokens = np.where(loss_mask, tokens, IGNORE)[1:]
        targets = np.append(next_tokens, IGNORE)  # the last token has no next one
        return [Example(tokens, targets, weights=targets != IGNORE)]
