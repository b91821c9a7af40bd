"""Batches of conversations, packed by best fit. Nothing is cut to fill a row: the rest is padding."""

import itertools
from collections.abc import Iterable, Iterator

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


class ChatLoader:
    """Rank r reads conversations r, r + W, ..."""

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
        self.used = 0
        if not any(map(self._examples, range(len(conversations)))):
            raise UserError(
                f"No {'validation' if validation else 'training'} conversation has a reply that starts within its "
                f"first {shape[1]} tokens. Add shorter ones, or raise --max-seq-len."
            )

    @property
    def epochs(self) -> float:
        return (self.runtime.rank + self.runtime.world_size * self.used) / len(self.conversations)

    def epoch(self, number: int = 0) -> Iterator[Batch]:
        """Each of this rank's conversations once. There is at least one batch, if only of padding."""
        size = len(self.conversations)
        return self._pack(range(number * size + self.runtime.rank, (number + 1) * size, self.runtime.world_size))

    def endless(self) -> Iterator[Batch]:
        """nanochat's way: the pool is topped up across the epoch's end. That skews a set that is not much larger."""
        return self._pack(itertools.count(self.runtime.rank, self.runtime.world_size))

    def _examples(self, index: int) -> list[Example]:
        messages, length = self.conversations[index % len(self.conversations)], self.shape[1]
        # Cut to the row, or it would never leave the pool.
        tokens, learned = render(self.tokenizer, messages, min(MAX_TOKENS, length + 1))
        rng = np.random.default_rng([self.seed, index])
        return self.objective.chat_examples(np.array(tokens), np.array(learned, bool), length, rng, self.validation)

    def _pack(self, indices: Iterable[int]) -> Iterator[Batch]:
        pool: list[Example] = []
        unread = iter(indices)

        def top_up() -> None:
            # At most one time round, in case this rank's share has nothing usable.
            for index in itertools.islice(unread, max(POOL_SIZE, len(self.conversations)) * (len(pool) < POOL_SIZE)):
                examples = self._examples(index)
                pool.extend(examples)
                self.used += not examples
                if len(pool) >= POOL_SIZE:
                    return

        def fill(space: int) -> Iterator[Example]:
            """The longest example that fits, the earliest on ties, until none does."""
            while space:
                top_up()
                fitting = [(len(each.inputs), -i) for i, each in enumerate(pool) if len(each.inputs) <= space]
                if not fitting:
                    return
                size, earliest = max(fitting)
                space -= size
                self.used += 1
                yield pool.pop(-earliest)

        while True:
            yield self._batch([list(fill(self.shape[1] + self.objective.causal)) for _ in range(self.shape[0])])
            top_up()
            if not pool and isinstance(indices, range):
                return

    def _batch(self, rows: list[list[Example]]) -> Batch:
        causal, length = self.objective.causal, self.shape[1]
        # A causal example's last token is only a target, so a row has room for one more.
        inputs = np.full((len(rows), length + causal), self.tokenizer.bos)
        targets, texts = np.full_like(inputs, IGNORE), np.full_like(inputs, -1)
        weights = np.zeros(inputs.shape, np.float32)
        for row, examples in enumerate(rows):
            start = 0
            for example in examples:
                place = row, slice(start, start + len(example.inputs))
                inputs[place], targets[place], weights[place], texts[place] = *example, start
                start += len(example.inputs)
        batch = Batch(*(torch.from_numpy(array[:, :length]) for array in (inputs, targets, weights, texts)))
        # As in nanochat, a causal model may look back at the row's other conversations. Looking ahead would leak.
        return batch._replace(texts=None) if causal else batch
