"""The two ways to run a decoding pass: with a KV cache for a causal model, and on whole texts for any other."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nanochat.inference.batching import logits_of_padded_rows, stack_conditions
from nanochat.inference.drafting import Drafter
from nanochat.inference.sampling import SampledToken
from nanochat.inference.sequence import MOST_BRANCHES, DraftInput, ForwardInput, GenerationRequest, SequenceState
from nanochat.model import graphs
from nanochat.model.attention import any_shape_kernels
from nanochat.model.cache import KVCache, cache_shape
from nanochat.model.config import round_up
from nanochat.model.gpt import GPT
from nanochat.model.graphs import Graphs, bucket

LARGEST_GRAPH = 2048  # tokens; a larger pass keeps the device busy without a CUDA graph
GRAPH_LENGTH_STEP = 128  # a graphed pass's rows are padded to a multiple of this, so that there are few shapes
SPARE_SLOTS = 2**15  # rows times capacity, beyond which a new KV cache has no room that is not needed
SMALL_NETWORK = 10_000_000  # weights. Up to here, a CPU spends a pass on calls more than on arithmetic.


def cheap_tokens(network: GPT) -> int:
    """About how many tokens a pass can feed in little more than the time of one."""
    if network.device.type in graphs.GRAPH_DEVICES:
        return 256
    return 10 if network.config.scaling_params <= SMALL_NETWORK else 1


def slots_needed(request: GenerationRequest, lookahead: int) -> int:
    """In its row of a KV cache."""
    return len(request.prompt) + request.max_tokens + MOST_BRANCHES * lookahead


class CachedForward:
    """Each live sequence has a row of the cache, in the order of the sequences."""

    def __init__(self, network: GPT, lookahead: int):
        """`lookahead` is how many masks each branch of a pass may put past the response's limit."""
        self.network = network
        self.lookahead = lookahead
        self.cache: KVCache | None = None
        self.max_slots: float = SPARE_SLOTS  # a server sets it from its budget
        self.owners: list[SequenceState] = []  # of the cache's rows
        self.drafter = Drafter(network)

    def __call__(self, states: Sequence[SequenceState], inputs: Sequence[ForwardInput]) -> Tensor:
        if states != self.owners:
            self._assign_rows(states)
        assert self.cache
        return self.network.logits(self.cache.hidden(inputs))

    def draft(self, states: Sequence[SequenceState], drafts: dict[int, DraftInput]) -> dict[int, list[SampledToken]]:
        """The draft head's tokens, for some rows of the last pass."""
        assert self.cache
        return self.drafter(self.cache, states, drafts)

    def _assign_rows(self, states: Sequence[SequenceState]) -> None:
        """Drop the rows of sequences that have left, and add rows for those that have joined, which come last."""
        capacity = max(slots_needed(state.request, self.lookahead) for state in states)
        fits = self.cache is not None and self.cache.rows >= len(states) and self.cache.capacity >= capacity
        row_of = {state: row for row, state in enumerate(self.owners)}
        staying = [row_of[state] for state in states if state in row_of]
        self.owners = []  # so that if the memory runs out below, the next pass starts afresh
        if self.cache is not None and staying:
            self.cache.keep(staying)
            if not fits:
                self.cache = self.cache.resized(*self._next_shape(len(states), capacity))
            self.cache.add_rows([state.request.prompt for state in states[len(staying) :]])
        else:
            if self.cache is None or not fits:
                shape = self._next_shape(len(states), capacity)
                self.cache = None  # freed before the next is allocated
                self.cache = KVCache(self.network, *shape)
            self.cache.start([state.request.prompt for state in states])
        self.owners = list(states)

    def _next_shape(self, rows: int, capacity: int) -> tuple[int, int]:
        """A new cache loses the CUDA graphs of the old one. So it gives up none of that one's room, if it may."""
        if self.cache is not None:
            larger = cache_shape(self.network, max(rows, self.cache.rows), max(capacity, self.cache.capacity))
            if math.prod(larger) <= self.max_slots:
                return larger
        return rows, capacity


class WholeTextForward:
    """Under bidirectional attention a new token changes every activation, so there is nothing to cache."""

    def __init__(self, network: GPT):
        self.network = network
        self.graphs = Graphs(network.device)

    def __call__(self, states: Sequence[SequenceState], inputs: Sequence[ForwardInput]) -> Tensor:
        """A pass runs as a CUDA graph if it is small, and has no extra input."""
        texts = [np.array(each.tokens) for each in inputs]
        rows = np.repeat(range(len(texts)), [len(each.positions) for each in inputs])  # (N,)
        positions = np.concatenate([each.positions for each in inputs])  # (N,)
        conditions = stack_conditions([each.condition for each in inputs])
        if conditions is not None:
            return logits_of_padded_rows(self.network, texts, rows, positions, conditions)
        n_rows = bucket(len(texts))
        length = round_up(max(map(len, texts)), GRAPH_LENGTH_STEP)
        if not self.graphs.enabled or n_rows * length > LARGEST_GRAPH:
            return logits_of_padded_rows(self.network, texts, rows, positions)

        # A graph has one input tensor, so each row holds its length and then its tokens.
        packed = np.ones((n_rows, 1 + length), np.int64)
        for row, text in enumerate(texts):
            packed[row, 0] = len(text)
            packed[row, 1 : 1 + len(text)] = text
        with any_shape_kernels():
            hidden = self.graphs.call(self._hidden, torch.from_numpy(packed))  # (B, T, C)
            return self.network.logits(hidden[rows, positions])

    def _hidden(self, packed: Tensor) -> Tensor:
        lengths = packed[:, 0]
        tokens = packed[:, 1:]
        metadata = self.network.attention_metadata(tokens.size(1), causal=False, lengths=lengths)
        return self.network.hidden(tokens, metadata)
