"""What the trainer, the evaluations and the samplers may ask of an objective: loss, score and decode."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanochat.model.attention import Layout
from nanochat.model.gpt import GPT, IGNORE
from nanochat.objectives import decoding
from nanochat.objectives.decoding import Draft, Job, Pass, Update, Writing
from nanochat.objectives.scoring import Scorer
from nanochat.runtime import to_device


class Batch(NamedTuple):
    """(B, T) host tensors. The loss is the sum of weight × cross-entropy."""

    inputs: Tensor
    targets: Tensor  # IGNORE where no draw could have scored a token
    weights: Tensor
    texts: Tensor | None = None  # if given, tokens see only those with the same number


class Example(NamedTuple):
    """The same for one text, as arrays of one length, to be packed into a row with others."""

    inputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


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


class Objective(Scorer):
    recipe: ClassVar[str]  # heads the model's column in a table
    causal: ClassVar[bool]
    extra_tokens: ClassVar[int]  # input-only ids that it needs
    loss_is_bound: ClassVar[bool]
    controls: ClassVar[tuple[str, ...]] = ()  # what its decoding offers beyond temperature, top-k and seed
    base_defaults: ClassVar[dict[str, Any]] = {}  # of Sampling, before fine-tuning
    chat_defaults: ClassVar[dict[str, Any]] = {}  # and after

    def __init__(self, model: GPT):
        self.model = model
        self.device = model.device
        self._layouts: dict[tuple[int, bool], Layout] = {}

    @abstractmethod
    def training_batch(self, rows: Tensor, noise: Noise) -> Batch:
        """From (B, T+1) rows of text."""

    @abstractmethod
    def validation_batch(self, rows: Tensor, noise: Noise) -> Batch:
        """The same, such that the loss estimates the rows' negative log-likelihood or a bound on it."""

    @abstractmethod
    def chat_examples(
        self, tokens: np.ndarray, learned: np.ndarray, length: int, rng: np.random.Generator, validation: bool
    ) -> list[Example]:
        """From a conversation of up to `length` + 1 tokens, of which the assistant wrote those that are `learned`."""

    @abstractmethod
    def fill(self, draft: Draft) -> Writing:
        """Write more of the draft, and return once that part will not be revised."""

    def token_losses(self, batch: Batch) -> Tensor:
        """(B, T) weighted cross-entropies on the device."""
        length, sparse = key = batch.inputs.size(1), self.model.sparse_windows and batch.texts is None
        if key not in self._layouts:
            self._layouts[key] = self.model.layout(length, self.causal, sparse=sparse)
        layout = self._layouts[key]
        if batch.texts is not None:
            layout = layout.separated(to_device(batch.texts, self.device))
        inputs, targets, weights = (to_device(tensor.contiguous(), self.device) for tensor in batch[:3])
        return weights * self.model(inputs, targets, layout)

    def loss(self, batch: Batch) -> tuple[Tensor, int]:
        """The summed loss, and how many tokens could have been scored."""
        return self.token_losses(batch).sum(), int((batch.targets != IGNORE).sum())

    def logits_at(self, tokens: Tensor, lengths: Tensor | None, rows: Tensor, positions: Tensor) -> Tensor:
        hidden = self.model.hidden(tokens, self.model.layout(tokens.size(1), self.causal, lengths))
        return self.model.logits(hidden[rows, positions])

    def first_visible(self, position: int) -> int:
        """Tokens before this index cannot affect the output at `position`, so they need not be fed."""
        return max(0, position - self.model.config.reach)

    def reader(self, jobs: Sequence[Job]) -> Callable[[dict[int, Pass]], Sequence[Tensor]]:
        """A function from the passes that some of these jobs need to their logits. This one keeps no cache."""

        def read(passes: dict[int, Pass]) -> Sequence[Tensor]:
            texts, wanted = zip(*passes.values(), strict=True)
            rows = np.repeat(range(len(texts)), [len(positions) for positions in wanted])
            logits = self.padded_logits([np.array(text) for text in texts], rows, np.concatenate(wanted))
            return logits.split([len(positions) for positions in wanted])

        return read

    @torch.no_grad()
    def decode(self, jobs: Sequence[Job]) -> Iterator[Update]:
        yield from decoding.run(jobs, self.fill, self.reader(jobs))

    def generate(self, jobs: Sequence[Job]) -> list[Update]:
        """Each job's last update."""
        return sorted(update for update in self.decode(jobs) if update.finish)
