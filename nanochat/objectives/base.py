"""What the trainer, the evaluations and the samplers may ask of an objective: loss, score and decode."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanochat.model.attention import Layout
from nanochat.model.gpt import GPT, IGNORE
from nanochat.objectives.scoring import Scorer
from nanochat.runtime import to_device


class Batch(NamedTuple):
    """Three (B, T) host tensors. The loss is the sum of weight × cross-entropy."""

    inputs: Tensor
    targets: Tensor  # IGNORE where no draw could have scored a token
    weights: Tensor


@dataclass(frozen=True)
class Noise:
    """The randomness of rows first_row, first_row + 1, ... among the `total_rows` of one step.

    It depends on nothing else, so the same rows get the same noise on any device and any number of ranks.
    """

    seed: int
    step: int
    first_row: int
    total_rows: int

    def levels(self, n_rows: int) -> np.ndarray:
        """Each is uniform on [0, 1), and the step's rows together have one in each of `total_rows` equal strata."""
        rng = np.random.default_rng([self.seed, self.step, 0])
        strata = rng.permutation(self.total_rows)  # so that no rank or micro-batch gets all the hard ones
        return (strata[self.first_row : self.first_row + n_rows] + rng.random()) / self.total_rows

    def uniform(self, n_rows: int, length: int) -> np.ndarray:
        rows = range(self.first_row, self.first_row + n_rows)
        return np.stack([np.random.default_rng([self.seed, self.step, 1, row]).random(length) for row in rows])


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is argmax
    top_k: int = 0  # 0 is off
    steps: int | None = None  # for a model that can reveal several tokens a pass; None is one step a token
    seed: int = 42


class Event(NamedTuple):
    """New token number `position` is now `token`. `confidence` is the largest probability at that position."""

    position: int
    token: int
    confidence: float


class Objective(Scorer):
    recipe: ClassVar[str]  # heads the model's column in a table
    causal: ClassVar[bool]
    extra_tokens: ClassVar[int]  # input-only ids that it needs
    loss_is_bound: ClassVar[bool]

    def __init__(self, model: GPT):
        self.model = model
        self.device = model.device
        self._layouts: dict[int, Layout] = {}

    @abstractmethod
    def training_batch(self, rows: Tensor, noise: Noise) -> Batch:
        """From (B, T+1) rows of text."""

    @abstractmethod
    def validation_batch(self, rows: Tensor, noise: Noise) -> Batch:
        """The same, such that the loss estimates the rows' negative log-likelihood or a bound on it."""

    @abstractmethod
    def decode(self, prompt: list[int], n_tokens: int, sampling: Sampling) -> Iterator[Event]:
        """Fill `n_tokens` positions after the prompt."""

    def token_losses(self, batch: Batch) -> Tensor:
        """(B, T) weighted cross-entropies on the device."""
        length = batch.inputs.size(1)
        if length not in self._layouts:
            self._layouts[length] = self.model.layout(length, self.causal, sparse=self.model.sparse_windows)
        inputs, targets, weights = (to_device(tensor.contiguous(), self.device) for tensor in batch)
        return weights * self.model(inputs, targets, self._layouts[length])

    def loss(self, rows: Tensor, noise: Noise) -> tuple[Tensor, int]:
        """The summed training loss, and how many tokens could have been scored."""
        batch = self.training_batch(rows, noise)
        return self.token_losses(batch).sum(), int((batch.targets != IGNORE).sum())

    def logits_at(self, tokens: Tensor, lengths: Tensor | None, rows: Tensor, positions: Tensor) -> Tensor:
        hidden = self.model.hidden(tokens, self.model.layout(tokens.size(1), self.causal, lengths))
        return self.model.logits(hidden[rows, positions])

    def first_visible(self, position: int) -> int:
        """Tokens before this index cannot affect the output at `position`, so they need not be fed."""
        return max(0, position - self.model.config.reach)

    @torch.no_grad()
    def choose(self, tokens: list[int], positions: list[int], sampling: Sampling, rng: torch.Generator) -> list[Event]:
        """One forward pass, and a token drawn from the output at each of `positions`."""
        at = torch.tensor(positions, device=self.device)
        logits = self.logits_at(torch.tensor([tokens], device=self.device), None, torch.zeros_like(at), at)
        logits = logits.cpu().double()  # float32 noise has short tails, which lowers the temperature unseen
        confidence, chosen = logits.softmax(-1).max(-1)
        if sampling.temperature > 0:
            if 0 < sampling.top_k < logits.size(-1):
                logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
            chosen = torch.multinomial((logits / sampling.temperature).softmax(-1), 1, generator=rng)[:, 0]
        return list(map(Event, positions, chosen.tolist(), confidence.tolist()))

    def generate(self, prompt: list[int], n_tokens: int, sampling: Sampling, stop: Collection[int] = ()) -> list[int]:
        """The new tokens, up to the first of `stop`."""
        revealed: dict[int, int] = {}
        text: list[int] = []
        for event in self.decode(prompt, n_tokens, sampling):
            revealed[event.position] = event.token
            while len(text) in revealed:
                if revealed[len(text)] in stop:
                    return text
                text.append(revealed[len(text)])
        return text
