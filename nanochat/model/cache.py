"""Keys and values of the tokens read so far, so that causal decoding feeds each token once.

A caller hands in each row's whole text at every pass. The cache compares it with what it holds, and feeds the rest.
So nothing has to be rolled back: noisy tokens and rejected drafts are simply overwritten.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from nanochat.common.runtime import to_device
from nanochat.model import graphs
from nanochat.model.attention import AttentionMetadata, Mask, any_shape_kernels, per_layer, rotary
from nanochat.model.config import round_up
from nanochat.model.gpt import GPT
from nanochat.model.graphs import Graphs, bucket

# Each shape needs a CUDA graph of its own, so shapes are rounded up to a few.
WIDEST_GRAPH = 128  # tokens a row; a longer pass is a prompt, which is read once
GRAPH_WIDTH_STEP = 16
GRAPH_LENGTH_STEP = 256
CHEAP_PADDING = 48  # tokens in all, which cost less than a further pass would


class Text(Protocol):
    """Causal, but for its last `noisy` tokens, which also see each other. Outputs are wanted at `positions`.

    With `branches`, the noisy tokens are that many blocks. Each follows so many clean tokens, and sees no other.
    """

    @property
    def tokens(self) -> list[int]: ...
    @property
    def positions(self) -> list[int]: ...
    @property
    def noisy(self) -> int: ...
    @property
    def branches(self) -> Sequence[int]: ...


class _Prompt(NamedTuple):
    tokens: list[int]
    positions: list[int]
    noisy: int = 0
    branches: Sequence[int] = ()


class _Fed(NamedTuple):
    """One token of a pass."""

    token: int
    previous: int  # the token before it, or -1
    position: int
    slot: int
    limit: int  # it sees the clean tokens before this position,
    block_start: int = 0  # and the slots from here
    block_end: int = 0  # up to here


class _Extent(NamedTuple):
    """What a pass's operations depend on, apart from its shape."""

    first: int  # every token that is fed has a position and a slot from here
    length: int  # up to here
    has_noisy: bool
    is_aligned: bool  # whether all rows start at `first`. Their keys can then be written by a slice, which is quicker.
    first_row: int = 0


def cache_shape(network: GPT, rows: int, capacity: int) -> tuple[int, int]:
    """The rows and the capacity that a cache gets when it is asked for these."""
    if network.device.type in graphs.GRAPH_DEVICES:
        return bucket(rows), round_up(capacity, GRAPH_LENGTH_STEP)
    return rows, capacity


class KVCache:
    """Room for `rows` texts of `capacity` tokens. It is allocated once, and a clean token's slot is its position."""

    def __init__(self, network: GPT, rows: int, capacity: int):
        config = network.config
        self.network = network
        self.graphs = Graphs(network.device)
        self.rows, self.capacity = cache_shape(network, rows, capacity)
        n_slots = self.capacity + 1  # the last is for padding to be written to
        shape = (config.n_layer, 2, self.rows, config.n_kv_head, n_slots, config.head_dim)
        self.store = torch.zeros(shape, device=network.device, dtype=network.dtype)
        # Views of it: each layer's keys and values, as (rows, slots, K, d).
        self.layers = [layer.unbind() for layer in self.store.transpose(3, 4)]
        # 0, 1, 2, ...: a pass slices this for its row and slot numbers, which is cheaper than making them.
        self.indices = torch.arange(self.capacity + self.rows, device=network.device)
        self.cos, self.sin = rotary(config, self.indices, network.dtype)
        self.cached: list[list[int]] = []  # for each row in use, the clean tokens that the store holds
        self._last_hidden = self.store.new_empty(0)  # (B × T, C) of the tokens that the last pass fed
        self._last_offsets: list[int] = []  # for each row, what turns an index into its text into one into that

    def start(self, prompts: list[list[int]]) -> None:
        """Begin anew, with a row for each prompt. If some are the same, all but their last token is read now, once."""
        distinct = list(dict.fromkeys(tuple(prompt) for prompt in prompts))
        if len(distinct) == len(prompts) or min(map(len, prompts)) <= 1:
            self.cached = [[] for _ in prompts]
            return
        self.cached = [[] for _ in distinct]
        self.hidden([_Prompt(list(prompt[:-1]), positions=[len(prompt) - 2]) for prompt in distinct])
        row_of = {prompt: row for row, prompt in enumerate(distinct)}
        self.keep([row_of[tuple(prompt)] for prompt in prompts])

    def keep(self, rows: list[int]) -> None:
        """These become the first rows, and the others are dropped. A row may be named more than once."""
        targets = [target for target, row in enumerate(rows) if row != target]
        sources = [rows[target] for target in targets]
        if sources:
            length = max(len(self.cached[row]) for row in sources)
            to_rows, from_rows = to_device(torch.tensor([targets, sources]), self.network.device)
            for layer in self.store:  # one at a time, since the rows are copied on the way
                layer[:, to_rows, :, :length] = layer[:, from_rows, :, :length]
        self.cached = [self.cached[row] for row in rows]

    def add_rows(self, prompts: list[list[int]]) -> None:
        """For sequences that join. The next pass would pad every row to their prompts, so long ones are read now."""
        first_row = len(self.cached)
        self.cached += [[] for _ in prompts]
        if prompts and first_row * max(map(len, prompts)) > CHEAP_PADDING:
            self.hidden([_Prompt(prompt, positions=[len(prompt) - 1]) for prompt in prompts], first_row)

    def resized(self, rows: int, capacity: int) -> "KVCache":
        """Another cache with this one's contents, which must fit."""
        other = KVCache(self.network, rows, capacity)
        n_rows = len(self.cached)
        length = max(map(len, self.cached))
        other.store[:, :, :n_rows, :, :length] = self.store[:, :, :n_rows, :, :length]
        other.cached = self.cached
        return other

    def hidden(self, texts: Sequence[Text], first_row: int = 0) -> Tensor:
        """(N, C) at the positions of each row's text. Only what differs from the row's last text is fed."""
        starts = [_first_to_feed(cached, text) for cached, text in zip(self.cached[first_row:], texts, strict=True)]
        self.cached[first_row:] = [text.tokens[: len(text.tokens) - text.noisy] for text in texts]
        n_rows = len(texts)
        length = max(len(text.tokens) for text in texts)
        width = max(len(text.tokens) - start for text, start in zip(texts, starts, strict=True))  # tokens fed a row
        is_graphed = self.graphs.enabled and width <= WIDEST_GRAPH and first_row == 0
        if is_graphed:
            n_rows = bucket(n_rows)
            length = min(bucket(length, GRAPH_LENGTH_STEP), self.capacity)
            width = 1 if width == 1 else bucket(width, GRAPH_WIDTH_STEP)

        packed = self._pack(texts, starts, n_rows, width)
        has_noisy = any(text.noisy for text in texts)
        with any_shape_kernels() if self.network.device.type == "cuda" else nullcontext():
            if is_graphed:
                hidden = self.graphs.call(self._forward, packed, _Extent(0, length, has_noisy, is_aligned=False))
            else:
                is_aligned = min(starts) == max(starts)
                extent = _Extent(min(starts), length, has_noisy, is_aligned, first_row)
                hidden = self._forward(packed.to(self.network.device), extent)
        self._last_hidden = hidden.flatten(0, 1)
        self._last_offsets = [row * width - start for row, start in enumerate(starts)]
        return self.last_outputs([(row, text.positions) for row, text in enumerate(texts)])

    def last_outputs(self, wanted: list[tuple[int, list[int]]]) -> Tensor:
        """(N, C) of tokens that the last pass fed, each pair being a row and indices into its text."""
        indices = [self._last_offsets[row] + index for row, of_row in wanted for index in of_row]
        first = indices[0]
        if indices == list(range(first, first + len(indices))):
            return self._last_hidden[first : first + len(indices)]
        return self._last_hidden.index_select(0, to_device(torch.tensor(indices), self.network.device))

    def _pack(self, texts: Sequence[Text], starts: list[int], n_rows: int, width: int) -> Tensor:
        """(7, B, T) on the host: all that a pass needs, so that it is one copy to the device."""
        padding = _Fed(token=0, previous=-1, position=0, slot=self.capacity, limit=1)
        columns = []
        for text, start in zip(texts, starts, strict=True):
            fed = _fed_tokens(text, start)
            columns += fed + [padding] * (width - len(fed))
        columns += [padding] * ((n_rows - len(texts)) * width)
        return torch.from_numpy(np.array(columns).T.reshape(-1, n_rows, width).copy())

    def _forward(self, packed: Tensor, extent: _Extent) -> Tensor:
        """(B, T, C)."""
        first, length, has_noisy, is_aligned, first_row = extent
        tokens, previous, positions, slots, limits, block_starts, block_ends = packed  # (B, T) each
        config = self.network.config
        windows = config.windows
        rows = slice(first_row, first_row + len(tokens))
        written = (rows, slice(first, length)) if is_aligned else (self.indices[rows, None], slots)

        def mask_for(window: int) -> Mask:
            if length - first == 1:  # one token a row, all at one position
                return None
            keys = self.indices[max(0, first - window) : length]  # the slots that `update_kv` returns

            def between(lowest: Tensor, end: Tensor) -> Tensor:
                return (keys >= lowest[:, None, :, None]) & (keys < end[:, None, :, None])  # (B, 1, T, keys)

            visible = between(positions - window, limits)
            if has_noisy:  # within a block, slots are as far apart as positions
                visible |= between(block_starts.maximum(slots - window), block_ends.minimum(slots + window + 1))
            # SDPA would make this additive form anew in every layer.
            return torch.where(visible, 0.0, -torch.inf).to(self.network.dtype)

        def update_kv(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = self.layers[layer]
            keys[written] = k
            values[written] = v
            visible = slice(max(0, first - windows[layer]), length)
            return keys[rows, visible], values[rows, visible]

        metadata = AttentionMetadata(
            cos=self.cos[positions],
            sin=self.sin[positions],
            causal=False,  # the masks see to that
            masks=per_layer(config, mask_for),
            previous=previous,
            update_kv=update_kv,
        )
        return self.network.hidden(tokens, metadata)


def _fed_tokens(text: Text, start: int) -> list[_Fed]:
    """The text's tokens from index `start` on. Each has the slot of its index."""
    tokens = text.tokens
    n_clean = len(tokens) - text.noisy
    fed = [_Fed(tokens[i], tokens[i - 1] if i else -1, position=i, slot=i, limit=i + 1) for i in range(start, n_clean)]
    branches = text.branches or [n_clean]
    size = text.noisy // len(branches)
    for number, n_before in enumerate(branches):
        block_start = n_clean + number * size
        previous = tokens[n_before - 1]
        for offset in range(size):
            slot = block_start + offset
            fed.append(_Fed(tokens[slot], previous, n_before + offset, slot, n_before, block_start, block_start + size))
            previous = tokens[slot]
    return fed


def _first_to_feed(cached: list[int], text: Text) -> int:
    """The first position that the cache lacks, that is noisy, or whose output is wanted."""
    reusable = min(len(cached), len(text.tokens) - text.noisy, *text.positions)
    if cached[:reusable] == text.tokens[:reusable]:
        return reusable
    return next(position for position in range(reusable) if cached[position] != text.tokens[position])
