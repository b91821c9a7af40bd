"""Endless batches of rows, packed from documents by best fit with no padding.

These rules define nanochat's numbers, so they are kept exactly, costs included: packing favours short
documents, never reaches text past token T+1 of one, and pools duplicates when a rank has under 1000.
"""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from nanochat.data import shards
from nanochat.data.tokenizer import Tokenizer
from nanochat.errors import UserError

POOL_SIZE = 1000
CHUNK_SIZE = 128


@dataclass(frozen=True)
class Position:
    """Where the last pooled chunk came from. The field names are those in nanochat's checkpoints."""

    pq_idx: int = 0
    rg_idx: int = 0
    epoch: int = 1


def check_shards(split: str, world_size: int) -> None:
    """Fail, on every rank alike, if some rank would wait forever for a document."""
    fed: set[int] = set()
    for path in shards.split_paths(split):
        metadata = shards.open_shard(path).metadata
        fed |= {i % world_size for i in range(metadata.num_row_groups) if metadata.row_group(i).num_rows}
        if len(fed) == world_size:
            return
    raise UserError(
        f"The {split} shards in {shards.read_dir()} have row groups for {len(fed)} of the {world_size} ranks. "
        "Use fewer ranks, or import more text with data_import, which writes small row groups."
    )


def read_chunks(
    paths: list[Path], rank: int, world_size: int, after: Position | None
) -> Iterator[tuple[list[str], Position]]:
    """This rank's documents, a chunk at a time, epoch after epoch."""
    first_file, first_group = (after.pq_idx, (after.rg_idx // world_size + 1) * world_size) if after else (0, 0)
    for epoch in itertools.count(after.epoch if after else 1):
        for pq_idx in range(first_file, len(paths)):
            shard = shards.open_shard(paths[pq_idx])
            for rg_idx in range(first_group + rank, shard.num_row_groups, world_size):
                texts = shards.read_row_group(shard, rg_idx)
                for start in range(0, len(texts), CHUNK_SIZE):
                    yield texts[start : start + CHUNK_SIZE], Position(pq_idx, rg_idx, epoch)
            first_group = 0
        first_file = first_group = 0


class Loader(Iterator[torch.Tensor]):
    """Yields (B, T+1) host tensors, each newly allocated."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        split: str,
        batch_size: int,
        seq_len: int,
        rank: int = 0,
        world_size: int = 1,
        after: Position | None = None,
    ):
        check_shards(split, world_size)
        self.tokenizer = tokenizer
        self.shape = (batch_size, seq_len + 1)
        self.chunks = read_chunks(shards.split_paths(split), rank, world_size, after)
        self.position = after or Position()
        self.documents_packed = self.documents_served = 0
        self.ready: torch.Tensor | None = None
        self.pool: list[tuple[int, int, np.ndarray]] = []  # (length, arrival, tokens), sorted
        self.arrivals = itertools.count()

    def __next__(self) -> torch.Tensor:
        rows, self.ready = self._pack() if self.ready is None else self.ready, None
        self.documents_served = self.documents_packed
        return rows

    def prefetch(self) -> None:
        """Pack the next batch now. `position` counts it, as in nanochat's checkpoints."""
        if self.ready is None:
            self.ready = self._pack()

    def _pack(self) -> torch.Tensor:
        rows = np.empty(self.shape, dtype=np.int64)
        for row in rows:
            filled = 0
            while filled < len(row):
                tokens = self._pick(len(row) - filled)
                row[filled : filled + len(tokens)] = tokens
                filled += len(tokens)
        return torch.from_numpy(rows)

    def _pick(self, space: int) -> np.ndarray:
        """The longest document that fits, or else the shortest, cut. Ties go to the earliest."""
        while len(self.pool) < POOL_SIZE:
            texts, self.position = next(self.chunks)
            for text in texts:
                tokens = self.tokenizer.encode_document(text)
                bisect.insort(self.pool, (len(tokens), next(self.arrivals), np.array(tokens[: self.shape[1]])))
        fitting = bisect.bisect_left(self.pool, (space + 1,))
        index = bisect.bisect_left(self.pool, self.pool[fitting - 1][:1]) if fitting else 0
        self.documents_packed += 1
        return self.pool.pop(index)[2][:space]
