"""Endless batches of conversations, packed by best fit. Nothing is cut to fill a row: the rest is padding."""

from collections.abc import Iterator

import numpy as np
import torch

from nanochat.data.conversation import Conversations, render
from nanochat.data.tokenizer import Tokenizer
from nanochat.errors import UserError
from nanochat.model.gpt import IGNORE
from nanochat.objectives.base import Batch, Example, Objective
from nanochat.runtime import Runtime

POOL_SIZE = 100
MAX_TOKENS = 2048  # of a conversation, whatever the context


class ChatLoader(Iterator[Batch]):
    """Rank r reads conversations r, r + W, ..., and wraps around."""

    def __init__(
        self,
        conversations: Conversations,
        objective: Objective,
        tokenizer: Tokenizer,
        shape: tuple[int, int],
        seed: int,
        runtime: Runtime,
        validation: bool = False,
    ):
        self.conversations, self.objective, self.tokenizer = conversations, objective, tokenizer
        self.shape, self.seed, self.runtime, self.validation = shape, seed, runtime, validation
        self.pool: list[Example] = []
        self.read = self.used = self.unusable_in_a_row = 0

    @property
    def epochs(self) -> float:
        return (self.runtime.rank + self.runtime.world_size * self.used) / len(self.conversations)

    def __next__(self) -> Batch:
        rows, length = self.shape
        causal = self.objective.causal
        # A causal example's last token is only a target, so a row has room for one more.
        inputs = np.full((rows, length + causal), self.tokenizer.bos)
        targets, weights, texts = (
            np.full_like(inputs, IGNORE),
            np.zeros(inputs.shape, np.float32),
            np.full_like(inputs, -1),
        )
        for row in range(rows):
            start = 0
            while example := self._pick(length + causal - start):
                place = row, slice(start, start + len(example.inputs))
                inputs[place], targets[place], weights[place], texts[place] = *example, start
                start += len(example.inputs)
        batch = Batch(*(torch.from_numpy(array[:, :length]) for array in (inputs, targets, weights, texts)))
        # As in nanochat, a causal model may look back at the row's other conversations. Looking ahead would leak.
        return batch._replace(texts=None) if causal else batch

    def _pick(self, space: int) -> Example | None:
        """The longest example that fits, the earliest on ties."""
        while len(self.pool) < POOL_SIZE and space:
            self._read_one()
        fitting = [(len(example.inputs), -i) for i, example in enumerate(self.pool) if len(example.inputs) <= space]
        if not fitting:
            return None
        self.used += 1
        return self.pool.pop(-max(fitting)[1])

    def _read_one(self) -> None:
        index, length = self.runtime.rank + self.runtime.world_size * self.read, self.shape[1]
        self.read += 1
        messages = self.conversations[index % len(self.conversations)]
        # Cut to the row, or it would never leave the pool.
        tokens, learned = render(self.tokenizer, messages, min(MAX_TOKENS, length + 1))
        rng = np.random.default_rng([self.seed, index])
        examples = self.objective.chat_examples(np.array(tokens), np.array(learned, bool), length, rng, self.validation)
        self.pool += examples
        self.used += not examples
        self.unusable_in_a_row = 0 if examples else self.unusable_in_a_row + 1
        if self.unusable_in_a_row >= len(self.conversations):
            raise UserError(
                f"No reply starts within a conversation's first {length} tokens, so there is nothing to learn. "
                "Use shorter conversations, or raise --max-seq-len."
            )
