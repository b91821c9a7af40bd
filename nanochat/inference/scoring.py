"""The log-probability of a span of text, for every objective.

An objective turns a span into scoring requests: inputs, and the targets to read at some of their positions. AR needs
one request a span, and a diffusion model one a token. A backend batches the requests and runs the network. The
`Scorer` joins the two, and adds up the results.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from nanochat.common.runtime import to_device

# As the flag --scoring names them: the left-to-right (chain-rule) likelihood, and the ELBO.
SCORING_METHODS = ("chain", "bound")


@dataclass(frozen=True)
class Scoring:
    """How a model without an exact likelihood is scored."""

    method: str = "chain"
    draws: int = 16  # maskings that estimate the ELBO
    seed: int = 0  # of those
    stride: int = 1  # left to right, this many tokens are predicted a pass, none seeing the others


class Span(NamedTuple):
    """Score tokens[start:], given the tokens before them."""

    tokens: np.ndarray
    start: int
    prefix_group: int = 0  # spans of one group begin alike, as an item's options do, and share their random draws
    origin: int | None = None  # where a decoder would have begun, and so its blocks; by default at `start`


class ScoringRequest(NamedTuple):
    """One row of input, and the targets whose log-probabilities are read at some of its positions."""

    tokens: np.ndarray
    positions: np.ndarray
    targets: np.ndarray
    weight: float = 1.0  # in its span's sum
    prefix_group: int = 0
    noisy: int = 0  # for a causal model: how many of the last tokens see each other
    condition: Tensor | None = None  # (C,): an extra input of the network. See GPT.hidden.


class LogProbs(NamedTuple):
    """One value for each of a request's positions."""

    target: np.ndarray  # the log-probability of the target
    best: np.ndarray  # that of the argmax
    is_best: np.ndarray  # whether the target is the argmax

    @property
    def total(self) -> float:
        return float(self.target.sum(dtype=np.float64))


class Backend(Protocol):
    """Runs requests through a network. `nanochat.inference.batching` has the two that there are."""

    device: torch.device
    tokens_at_once: int  # in a batch
    tokens_fed: int  # through the network so far, without padding

    def logits(self, requests: Sequence[ScoringRequest]) -> Iterator[tuple[list[int], Tensor]]:
        """A batch at a time: the indices of some requests, and the (N, V) logits at their positions, in that order."""

    def batches(self, requests: Sequence[ScoringRequest]) -> list[list[int]]:
        """The indices that `logits` would give, without running anything."""

    def input_tokens(self, requests: Sequence[ScoringRequest]) -> int:
        """How many tokens `logits` would feed the network."""


class ScoringRules(Protocol):
    """An objective's part. The last four methods have defaults that suit a model with an exact likelihood."""

    def scoring_requests(self, span: Span, scoring: Scoring) -> Iterator[ScoringRequest]:
        """Requests whose weighted log-probabilities add up to the span's."""

    def describe_scoring(self, scoring: Scoring) -> str:
        """The method, as it is named beside a score."""

    def is_greedy(self, scorer: "Scorer", spans: Sequence[Span], scoring: Scoring) -> list[bool]:
        """Whether greedy decoding would write each span."""
        return scorer.all_targets_are_best(spans, scoring)

    def needs_pass_per_token(self, scoring: Scoring) -> bool:
        """Whether each of a span's tokens costs a forward pass over the whole prompt. Then it pays to stop early."""
        return False

    def prompt_passes(self, span: Span, scoring: Scoring) -> int:
        """About how many times scoring the span feeds its prompt."""
        return 1

    def causal_tokens(self, span: Span) -> int:
        """For a denoiser: how many of the span's tokens it leaves to a causal stream."""
        return 0


@dataclass(frozen=True)
class Scorer:
    rules: ScoringRules
    backend: Backend

    def log_probs(self, spans: Sequence[Span], scoring: Scoring) -> list[float]:
        """The total log-probability of each span."""
        requests = [list(self.rules.scoring_requests(span, scoring)) for span in spans]
        totals = []
        for span_requests, results in zip(requests, self.run_groups(requests), strict=True):
            total = 0.0
            for request, result in zip(span_requests, results, strict=True):
                total += request.weight * result.total
            totals.append(total)
        return totals

    def is_greedy(self, spans: Sequence[Span], scoring: Scoring) -> list[bool]:
        return self.rules.is_greedy(self, spans, scoring)

    def prompt_passes(self, span: Span, scoring: Scoring) -> int:
        return self.rules.prompt_passes(span, scoring)

    def all_targets_are_best(self, spans: Sequence[Span], scoring: Scoring) -> list[bool]:
        """For each span, whether every target of its requests is the argmax."""
        requests = [self.rules.scoring_requests(span, scoring) for span in spans]
        if self.rules.needs_pass_per_token(scoring):
            return self._until_first_miss(requests)
        results = self.run_groups([list(span_requests) for span_requests in requests])
        return [all(result.is_best.all() for result in span_results) for span_results in results]

    def _until_first_miss(self, requests: list[Iterator[ScoringRequest]]) -> list[bool]:
        """Each round runs the next request of every span that has had no miss yet."""
        is_right = [True] * len(requests)
        while True:
            upcoming = {index: next(requests[index], None) for index in range(len(requests)) if is_right[index]}
            pending = {index: request for index, request in upcoming.items() if request is not None}
            if not pending:
                return is_right
            for index, result in zip(pending, self.run(list(pending.values())), strict=True):
                is_right[index] = bool(result.is_best.all())

    def run_groups(self, groups: Sequence[Sequence[ScoringRequest]]) -> list[list[LogProbs]]:
        """`run` for all groups together, so that they fill large batches."""
        results = iter(self.run([request for group in groups for request in group]))
        return [[next(results) for _ in group] for group in groups]

    @torch.no_grad()
    def run(self, requests: Sequence[ScoringRequest]) -> list[LogProbs]:
        """The host waits for the device once, after the last batch."""
        if not requests:
            return []
        order: list[int] = []
        batches = []
        for indices, logits in self.backend.logits(requests):
            targets = torch.from_numpy(np.concatenate([requests[index].targets for index in indices])).long()
            targets = to_device(targets, self.backend.device)  # (N,)
            log_probs = logits.float().log_softmax(-1)  # (N, V)
            of_best, best = log_probs.max(-1)
            of_target = log_probs.gather(-1, targets[:, None])[:, 0]
            batches.append(torch.stack([of_target, of_best, (best == targets).float()]))  # (3, N)
            order += indices
            del logits, log_probs  # or they would stay beside the next batch's
        values = torch.cat(batches, dim=1).cpu().numpy()
        edges = np.cumsum([len(requests[index].targets) for index in order])[:-1]
        results = {}
        for index, piece in zip(order, np.split(values, edges, axis=1), strict=True):
            results[index] = LogProbs(target=piece[0], best=piece[1], is_best=piece[2] > 0)
        return [results[index] for index in range(len(requests))]
