"""Batches of conversations, packed by best fit. Nothing is cut to fill a row: the rest is padding."""

import copy
import math
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from nanochat.common.errors import UserError
from nanochat.common.runtime import Runtime
from nanochat.data.conversation import Conversations, render, span_end_tokens
from nanochat.data.tokenizer import Tokenizer
from nanochat.model.attention import Segments
from nanochat.model.gpt import IGNORE
from nanochat.objectives.batch import Batch, Example
from nanochat.objectives.protocol import Objective

POOL_SIZE = 100  # examples to choose the best fit from
MAX_TOKENS = 2048  # of a conversation, whatever the context


class Pooled(NamedTuple):
    number: int  # of the conversation
    example: Example


class ChatLoaderState(TypedDict):
    """One rank's. It holds only numbers, for in training a conversation's one example follows from its number."""

    unused: list[int]  # the conversations in the pool, and then those in the backlog
    pooled: int  # how many of them are in the pool
    next: int
    used: int
    end: float


class ChatLoader:
    """Conversations are numbered on and on, epoch after epoch. Of W ranks, rank r reads numbers r, r + W, ...

    nanochat tops the pool up across an epoch's end, which skews a set that is not much larger than the pool.
    With `whole_epochs`, an epoch is used up before the next begins.
    """

    def __init__(
        self,
        conversations: Conversations,
        objective: Objective,
        tokenizer: Tokenizer,
        shape: tuple[int, int],
        seed: int,
        runtime: Runtime,
        whole_epochs: bool = False,
        validation: bool = False,
        left_to_right_share: float = 0.0,
    ):
        """`shape` is a batch's (B, T). `left_to_right_share` of the conversations become left-to-right examples."""
        self.conversations = conversations
        self.objective = objective
        self.tokenizer = tokenizer
        self.n_rows, self.length = shape
        self.seed = seed
        self.runtime = runtime
        self.validation = validation
        self.left_to_right_share = left_to_right_share
        # A causal example's last token is only a target, so its row has room for one more.
        self.row_space = self.length + 1 if objective.causal else self.length
        self.max_tokens = min(MAX_TOKENS, self.length + 1)  # a longer conversation would never leave the pool

        self.pool: list[Pooled] = []
        self.backlog: list[int] = []  # numbers that other ranks left unread, before a resume
        self.next_number = runtime.rank
        self.end_number = len(conversations) if whole_epochs else math.inf  # not read until the pool is empty
        self.n_used = 0  # conversations that this rank has packed or skipped
        if not any(self._examples(number) for number in range(len(conversations))):
            raise UserError(
                f"No {'validation' if validation else 'training'} conversation has a reply that starts within its "
                f"first {self.length} tokens. Add shorter ones, or raise --max-seq-len."
            )

    def __next__(self) -> list[Batch]:
        """One batch, unless the objective needs several to validate it."""
        if not self.pool and self._has_read_all():
            self.end_number += len(self.conversations)
        return self._pack()

    def epoch(self) -> Iterator[list[Batch]]:
        """The rest of this epoch. There is at least one batch, if only of padding."""
        yield self._pack()
        while self.pool:
            yield self._pack()

    @property
    def epochs(self) -> float:
        """Done so far, if the other ranks are as far as this one."""
        return (self.runtime.rank + self.runtime.world_size * self.n_used) / len(self.conversations)

    def epochs_after_one_more(self) -> float:
        ahead = self.fork()
        next(ahead)
        return ahead.epochs

    def fork(self) -> "ChatLoader":
        """A loader that reads on from here, and leaves this one where it is."""
        forked = copy.copy(self)
        forked.pool = list(self.pool)
        forked.backlog = list(self.backlog)
        return forked

    def too_long(self) -> tuple[int, int]:
        """How many conversations are skipped, because their reply starts too late, and how many others are cut."""
        skipped = 0
        cut = 0
        for index in range(len(self.conversations)):
            _, loss_mask = render(self.tokenizer, self.conversations[index], None)
            if len(loss_mask) <= self.max_tokens:
                continue
            if any(loss_mask[: self.max_tokens]):
                cut += 1
            else:
                skipped += 1
        return skipped, cut

    # Resuming

    def state(self) -> ChatLoaderState:
        return ChatLoaderState(
            unused=[pooled.number for pooled in self.pool] + self.backlog,
            pooled=len(self.pool),
            next=self.next_number,
            used=self.n_used,
            end=self.end_number,
        )

    def restore(self, states: list[ChatLoaderState]) -> None:
        """From the states of all ranks. If they were more or fewer, what they left unused is dealt out anew."""
        rank = self.runtime.rank
        world_size = self.runtime.world_size
        state = states[rank] if len(states) == world_size else deal_anew(states, rank, world_size)
        in_pool = state["unused"][: state["pooled"]]
        self.pool = [Pooled(number, example) for number in in_pool for example in self._examples(number)]
        self.backlog = state["unused"][state["pooled"] :]
        self.next_number = state["next"]
        self.n_used = state["used"]
        self.end_number = state["end"]

    # Reading

    def _examples(self, number: int) -> list[Example]:
        """None, if there is nothing to learn from the conversation. Its noise depends on its number alone."""
        messages = self.conversations[number % len(self.conversations)]
        token_list, mask_list = render(self.tokenizer, messages, self.max_tokens)
        tokens = np.array(token_list)
        loss_mask = np.array(mask_list, bool)
        rng = np.random.default_rng([self.seed, number])
        # A share of 0 draws nothing, so that a run that began without such examples keeps its noise.
        if self.left_to_right_share and rng.random() < self.left_to_right_share:
            return self.objective.left_to_right_examples(tokens, loss_mask, self.length)
        return self.objective.chat_examples(tokens, loss_mask, self.length, rng, self.validation)

    def _has_read_all(self) -> bool:
        return not self.backlog and self.next_number >= self.end_number

    def _take_number(self) -> int:
        if self.backlog:
            return self.backlog.pop(0)
        number = self.next_number
        self.next_number += self.runtime.world_size
        return number

    def _top_up(self) -> None:
        for _ in range(max(POOL_SIZE, len(self.conversations))):  # one time round, in case nothing is usable
            if len(self.pool) >= POOL_SIZE or self._has_read_all():
                return
            number = self._take_number()
            examples = self._examples(number)
            self.pool += [Pooled(number, example) for example in examples]
            if not examples:
                self.n_used += 1

    # Packing

    def _pack(self) -> list[Batch]:
        packed = self._batch([self._fill_row() for _ in range(self.n_rows)])
        self._top_up()  # so that an empty pool means the end of the epoch
        rng = np.random.default_rng([self.seed, self.runtime.rank, self.n_used, 1])
        return self.objective.chat_batches(packed, span_end_tokens(self.tokenizer), rng, self.validation)

    def _fill_row(self) -> list[Example]:
        """Take the longest example that fits, the earliest on ties, until none does."""
        row = []
        space = self.row_space
        while space:
            self._top_up()
            sizes = [len(pooled.example.inputs) for pooled in self.pool]
            longest = max((size for size in sizes if size <= space), default=None)
            if longest is None:
                break
            row.append(self.pool.pop(sizes.index(longest)).example)
            space -= longest
            self.n_used += 1
        return row

    def _batch(self, rows: list[list[Example]]) -> Batch:
        """Lay each row's examples end to end, and pad it with BOS."""
        shape = (len(rows), self.row_space)
        inputs = np.full(shape, self.tokenizer.bos)
        targets = np.full(shape, IGNORE)
        weights = np.zeros(shape, np.float32)
        for row, examples in enumerate(rows):
            start = 0
            for example in examples:
                end = start + len(example.inputs)
                inputs[row, start:end] = example.inputs
                targets[row, start:end] = example.targets
                weights[row, start:end] = example.weights
                start = end

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array[:, : self.length])  # (B, T)

        # As in nanochat, a causal model may look back at its row's other conversations. Looking ahead would leak.
        causal = self.objective.causal
        segments = None if causal else separate_segments(rows, inputs)
        n_tokens = int((tensor(targets) != IGNORE).sum())
        return Batch(tensor(inputs), tensor(targets), tensor(weights), n_tokens, causal, segments)


def plain_segments(tokens: np.ndarray) -> Segments:
    """Of one text whose tokens all see each other."""
    positions = torch.arange(len(tokens))
    previous = torch.from_numpy(np.append(-1, tokens)[:-1])  # no token comes before the first
    return Segments(positions, torch.ones_like(positions), torch.zeros_like(positions), previous)


def separate_segments(rows: list[list[Example]], inputs: np.ndarray) -> Segments:
    """Keep each row's examples apart, and apart from its padding. `inputs` are the (B, T) tokens of those rows."""
    pieces = []
    for examples, row in zip(rows, inputs, strict=True):
        texts = [example.segments or plain_segments(example.inputs) for example in examples]
        n_used = sum(len(example.inputs) for example in examples)
        start = 0
        for text in [*texts, plain_segments(row[n_used:])]:
            # A text has no more groups than tokens, so their numbers stay distinct. Group 0 is shared, from `start` on.
            groups = torch.where(text.groups > 0, start + text.groups, 0)
            starts = torch.full_like(groups, start)
            pieces.append((start + text.positions, groups, start + text.limits, text.previous, starts))
            start += len(groups)
    return Segments(*(torch.cat(field).view(inputs.shape) for field in zip(*pieces, strict=True)))


def deal_anew(states: list[ChatLoaderState], rank: int, world_size: int) -> ChatLoaderState:
    """This rank's state, from those of another number of ranks, such that no conversation is lost or read twice."""
    furthest = max(state["next"] for state in states)
    unused = []
    for state in states:
        unused += state["unused"]
        unused += range(state["next"], furthest, len(states))  # what it had yet to read to catch up
    return ChatLoaderState(
        unused=sorted(unused)[rank::world_size],
        pooled=0,
        next=furthest + (rank - furthest) % world_size,  # the first number from there on that is this rank's
        used=sum(state["used"] for state in states) // world_size,
        end=max(state["end"] for state in states),
    )
