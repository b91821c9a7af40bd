"""The backends of scoring: they put requests into batches, and run the network on them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from nanochat.common.runtime import to_device
from nanochat.inference import prefix_tree
from nanochat.inference.prefix_tree import PrefixTree
from nanochat.inference.scoring import ScoringRequest
from nanochat.model.attention import any_shape_kernels, prune_metadata
from nanochat.model.gpt import GPT

Row = TypeVar("Row")
# Texts, the (N,) rows and positions whose outputs are wanted, and any (B, C) conditions -> (N, V) logits
LogitsOfTexts = Callable[[list[np.ndarray], np.ndarray, np.ndarray, Tensor | None], Tensor]
MAX_NODES = 1024  # of a tree's branches, whose mask is dense; up to twice as many on a long trunk
MAX_LOGITS = 2**29  # of a batch of trees, in which nearly every token may be read


def tokens_a_batch(device_type: str) -> int:
    return 4096 if device_type == "cpu" else 16384


def batch_by_length(rows: list[Row], length_of: Callable[[Row], int], max_tokens: int) -> list[list[Row]]:
    """Rows of similar length together, longest first, so that little of a batch is padding."""
    batches: list[list[Row]] = []
    for row in sorted(rows, key=length_of, reverse=True):
        if batches and (len(batches[-1]) + 1) * length_of(batches[-1][0]) <= max_tokens:
            batches[-1].append(row)
        else:
            batches.append([row])
    return batches


def group_by_input(requests: Sequence[ScoringRequest]) -> list[list[int]]:
    """The indices of requests that one row can answer, such as those for the options A, B, C and D."""
    groups = defaultdict(list)
    for index, request in enumerate(requests):
        condition = b"" if request.condition is None else request.condition.numpy().tobytes()
        groups[request.tokens.astype(np.int32).tobytes(), condition].append(index)
    return list(groups.values())


def pad_right(texts: list[np.ndarray]) -> Tensor:
    """(B, T) tokens on the host, with 0 after each text's end."""
    tokens = np.zeros((len(texts), max(map(len, texts))), np.int64)
    for row, text in enumerate(texts):
        tokens[row, : len(text)] = text
    return torch.from_numpy(tokens)


def stack_conditions(conditions: list[Tensor | None]) -> Tensor | None:
    """(B, C), or None unless every row has one."""
    given = [condition for condition in conditions if condition is not None]
    return torch.stack(given) if len(given) == len(conditions) else None


def logits_of_padded_rows(
    network: GPT, texts: list[np.ndarray], rows: np.ndarray, positions: np.ndarray, condition: Tensor | None = None
) -> Tensor:
    """(N, V) logits of a bidirectional network at N places of these texts. No token sees the padding."""
    device = network.device
    tokens = to_device(pad_right(texts), device)  # (B, T)
    length = tokens.size(1)
    lengths = None
    if any(len(text) < length for text in texts):
        lengths = to_device(torch.tensor([len(text) for text in texts]), device)
    first_read = int(positions.min())
    metadata = network.attention_metadata(length, causal=False, lengths=lengths)
    metadata = prune_metadata(network.config, metadata, length, first_read)
    if condition is not None:
        condition = to_device(condition, device)
    with any_shape_kernels():
        hidden = network.hidden(tokens, metadata, condition)  # (B, T - first_read, C)
    row_index = to_device(torch.from_numpy(rows), device)
    column_index = to_device(torch.from_numpy(positions - first_read), device)
    return network.logits(hidden[row_index, column_index])


class PaddedRows:
    """Each distinct input is a row of its own. This works for any model."""

    def __init__(self, logits_of_texts: LogitsOfTexts, device: torch.device):
        self.logits_of_texts = logits_of_texts
        self.device = device
        self.tokens_at_once = tokens_a_batch(device.type)
        self.tokens_fed = 0

    def _batched_rows(self, requests: Sequence[ScoringRequest]) -> list[list[list[int]]]:
        """For each batch, for each of its rows, the indices of the requests that it answers."""
        return batch_by_length(group_by_input(requests), lambda row: len(requests[row[0]].tokens), self.tokens_at_once)

    def batches(self, requests: Sequence[ScoringRequest]) -> list[list[int]]:
        return [[index for row in batch for index in row] for batch in self._batched_rows(requests)]

    def input_tokens(self, requests: Sequence[ScoringRequest]) -> int:
        return sum(len(requests[row[0]].tokens) for row in group_by_input(requests))

    def logits(self, requests: Sequence[ScoringRequest]) -> Iterator[tuple[list[int], Tensor]]:
        for batch in self._batched_rows(requests):
            texts = [requests[row[0]].tokens for row in batch]
            indices = [index for row in batch for index in row]
            outputs_a_row = [sum(len(requests[index].positions) for index in row) for row in batch]
            rows = np.repeat(np.arange(len(batch)), outputs_a_row)  # (N,)
            positions = np.concatenate([requests[index].positions for index in indices])  # (N,)
            self.tokens_fed += sum(map(len, texts))
            conditions = stack_conditions([requests[row[0]].condition for row in batch])
            yield indices, self.logits_of_texts(texts, rows, positions, conditions)


class PrefixTrees:
    """For a causal model: the requests of a prefix group are one tree, in which each shared token is fed once."""

    def __init__(self, network: GPT):
        self.network = network
        self.device = network.device
        self.tokens_at_once = min(tokens_a_batch(network.device.type), MAX_LOGITS // network.config.vocab_size)
        self.tokens_fed = 0

    def _batched_trees(self, requests: Sequence[ScoringRequest]) -> list[list[tuple[list[int], PrefixTree]]]:
        return batch_by_length(_grow_trees(requests), lambda pair: len(pair[1]), self.tokens_at_once)

    def batches(self, requests: Sequence[ScoringRequest]) -> list[list[int]]:
        return [[index for indices, _ in batch for index in indices] for batch in self._batched_trees(requests)]

    def input_tokens(self, requests: Sequence[ScoringRequest]) -> int:
        return sum(len(tree) for _, tree in _grow_trees(requests))

    def logits(self, requests: Sequence[ScoringRequest]) -> Iterator[tuple[list[int], Tensor]]:
        for batch in self._batched_trees(requests):
            trees = [tree for _, tree in batch]
            self.tokens_fed += sum(map(len, trees))
            hidden = prefix_tree.hidden(self.network, trees)  # (N, C)
            yield [index for indices, _ in batch for index in indices], self.network.logits(hidden)


def _grow_trees(requests: Sequence[ScoringRequest]) -> list[tuple[list[int], PrefixTree]]:
    """A tree for each prefix group, or several if it is large, with the indices of its requests."""
    groups = defaultdict(list)
    for index, request in enumerate(requests):
        groups[request.prefix_group].append(index)
    pending = list(groups.values())
    trees = []
    while pending:
        indices = pending.pop()
        tree = PrefixTree([requests[index] for index in indices])
        # Each part of a split tree feeds the trunk again, which for a long trunk costs more than the larger mask.
        max_nodes = min(max(MAX_NODES, 2 * len(tree.trunk)), 2 * MAX_NODES)
        n_parts = min(len(indices), math.ceil(len(tree.nodes) / max_nodes))
        if n_parts > 1:
            pending += [part.tolist() for part in np.array_split(indices, n_parts)]
        else:
            trees.append((indices, tree))
    return trees
