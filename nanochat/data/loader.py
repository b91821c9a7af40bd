"""Endless batches of rows, packed from documents with no padding, by the rule that the shards were recorded with.

Each rank reads its own row groups of the shards, and keeps a pool of tokenized documents. Every row starts with BOS.

- Best fit. A row takes the longest document that fits, again and again. When none fits, the shortest is cut to fill
  the row, and its rest is dropped. These rules define nanochat's numbers, so they are kept exactly, costs included:
  packing favours short documents, never reaches text past token T+1 of one, and pools duplicates when a rank has
  under 1000.
- Whole. Documents follow one another in order, and what does not fit opens the next row. An epoch serves each token
  once.

Without a seed, the text is read as it lies, which is nanochat's order. A seed shuffles the row groups of each file and
the documents of each row group, anew in every epoch. The files keep their order, so that more can be added at the end.
"""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from nanochat.common.errors import UserError
from nanochat.data import shards
from nanochat.data.tokenizer import Tokenizer

POOL_SIZE = 1000  # documents
CHUNK_SIZE = 128  # documents that join the pool at once

# These are plain tuples, because checkpoints hold them and are loaded with `weights_only`.
Place = tuple[int, int, int]  # of a row group: (epoch, file, group). Data is read in this order.
# Under a seed, `group` counts in the file's shuffled order.
Unread = tuple[Place, int]  # a row group, and the first of its rows that has not been read
Pooled = tuple[int, int, np.ndarray]  # a document: (its whole length, its number on arrival, the tokens it may serve)


@dataclass(frozen=True)
class Position:
    """Where the last pooled chunk came from. The field names are those in nanochat's checkpoints."""

    pq_idx: int = 0  # the file
    rg_idx: int = 0  # the row group
    epoch: int = 1


@dataclass(frozen=True)
class LoaderState:
    """All that decides one rank's batches to come. A checkpoint holds it as a dict with these keys."""

    taken: Place  # the last row group that the rank has claimed
    arrivals: int  # documents that have joined the pool
    documents_served: int  # and those that have left it
    todo: list[Unread]  # to be read before the rank's groups past `taken`
    pool: list[Pooled]  # sorted for best fit, and otherwise in the order of serving
    position: dict[str, int]  # the fields of a Position
    packing: str = shards.BEST_FIT  # which is that of a checkpoint without this key


def check_shards(split: str, world_size: int) -> None:
    """Fail, on every rank alike, if some rank would wait forever for a document."""
    fed_ranks = set()
    for path in shards.split_paths(split):
        metadata = shards.open_shard(path).metadata
        for group in range(metadata.num_row_groups):
            if metadata.row_group(group).num_rows:
                fed_ranks.add(group % world_size)
        if len(fed_ranks) == world_size:
            return
    raise UserError(
        f"The {split} shards in {shards.read_dir()} have row groups for {len(fed_ranks)} of the {world_size} ranks. "
        "Use fewer ranks, or import more text with data_import, which writes small row groups."
    )


class Loader(Iterator[torch.Tensor]):
    """Yields (B, T+1) host tensors, each newly allocated.

    With `after`, it starts with an empty pool at the row groups that follow that position, as nanochat resumes.
    `restore` resumes exactly.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        split: str,
        batch_size: int,
        seq_len: int,
        rank: int = 0,
        world_size: int = 1,
        after: Position | None = None,
        seed: int | None = None,
    ):
        """With `after`, reading goes on behind that place in the shards."""
        check_shards(split, world_size)
        self.tokenizer = tokenizer
        self.shape = (batch_size, seq_len + 1)
        self.rank = rank
        self.world_size = world_size
        self.split = split
        self.seed = seed
        self.paths = shards.split_paths(split)

        # Ranks read row groups in rounds of one each, and the whole round that holds `after` counts as read.
        last_group = (after.rg_idx // world_size + 1) * world_size - 1 if after else -1
        self.position = after or Position()
        # LoaderState says what each of these is.
        self.taken: Place = (self.position.epoch, self.position.pq_idx, last_group)
        self.arrivals = 0
        self.documents_served = 0
        self.todo: list[Unread] = []
        self.pool: list[Pooled] = []
        self.packing = shards.packing()

        # What has been read from the files already.
        self.groups_by_file: dict[int, int] = {}
        self.open_place: Place | None = None
        self.open_texts: list[str] = []

    @cached_property
    def n_documents(self) -> int:
        return shards.count_documents(self.split)

    @property
    def epoch(self) -> int:
        """That which is being served, from 1, if all ranks are as far as this one. `position` runs a pool ahead."""
        return 1 + self.documents_served * self.world_size // self.n_documents

    # Packing

    def __next__(self) -> torch.Tensor:
        rows = np.empty(self.shape, dtype=np.int64)
        take = self._take_in_order if self.packing == shards.WHOLE else self._take_best_fit
        for row in rows:
            filled = 0
            while filled < len(row):
                tokens = take(len(row) - filled)
                row[filled : filled + len(tokens)] = tokens
                filled += len(tokens)
        return torch.from_numpy(rows)

    def _take_in_order(self, space: int) -> np.ndarray:
        """As much of the next document as fits. Its rest stays first in the pool, behind a BOS of its own."""
        while not self.pool:
            for text in self._read_chunk():
                document = np.array(self.tokenizer.encode_document(text), np.int32)
                self.arrivals += 1
                self.pool.append((len(document), self.arrivals, document))
        length, arrival, tokens = self.pool[0]
        if len(tokens) > space:
            self.pool[0] = (length, arrival, np.concatenate([tokens[:1], tokens[space:]]))
        else:
            del self.pool[0]
            self.documents_served += 1
        return tokens[:space]

    def _take_best_fit(self, space: int) -> np.ndarray:
        """The longest document that fits, or else the shortest, cut. Ties go to the earliest."""
        while len(self.pool) < POOL_SIZE:
            self._pool_chunk()
        # The pool is sorted by length, and the tuple (n,) sorts just before all documents of length n.
        n_fitting = bisect.bisect_left(self.pool, (space + 1,))
        if n_fitting:
            best_length = self.pool[n_fitting - 1][0]
            index = bisect.bisect_left(self.pool, (best_length,))
        else:
            index = 0
        _, _, tokens = self.pool.pop(index)
        self.documents_served += 1
        return tokens[:space]

    def _pool_chunk(self) -> None:
        row_length = self.shape[1]
        for text in self._read_chunk():
            tokens = self.tokenizer.encode_document(text)
            self.arrivals += 1
            bisect.insort(self.pool, (len(tokens), self.arrivals, np.array(tokens[:row_length], np.int32)))

    # Reading

    def _read_chunk(self) -> list[str]:
        """The next documents, all from one row group."""
        if not self.todo:
            self.taken = next(self._places_after(self.taken, self.rank, self.world_size))
            self.todo.append((self.taken, 0))
        place, start = self.todo[0]
        epoch, file, group = place
        if place != self.open_place:
            self.open_texts = self._read_group(place)
            self.open_place = place
        self.position = Position(file, group, epoch)
        end = start + CHUNK_SIZE
        if end < len(self.open_texts):
            self.todo[0] = (place, end)
        else:
            del self.todo[0]
        return self.open_texts[start:end]

    def _read_group(self, place: Place) -> list[str]:
        epoch, file, group = place
        shard = shards.open_shard(self.paths[file])
        if self.seed is None:
            return shards.read_row_group(shard, group)
        groups = shards.shuffled(shard.num_row_groups, self.seed, epoch, file)
        texts = shards.read_row_group(shard, int(groups[group]))
        return [texts[index] for index in shards.shuffled(len(texts), self.seed, *place)]

    def _places_after(self, after: Place, rank: int, world_size: int) -> Iterator[Place]:
        """A rank's row groups, without end. Ranks take turns by row group within each file, epoch after epoch."""
        first_epoch, first_file, _ = after
        for epoch in itertools.count(first_epoch):
            for file in range(first_file, len(self.paths)):
                for group in range(rank, self._count_groups(file), world_size):
                    if (epoch, file, group) > after:
                        yield epoch, file, group
            first_file = 0

    def _count_groups(self, file: int) -> int:
        if file not in self.groups_by_file:
            self.groups_by_file[file] = shards.open_shard(self.paths[file]).num_row_groups
        return self.groups_by_file[file]

    # Saving and resuming

    def state(self) -> dict[str, Any]:
        """The fields of a LoaderState. Cheap enough to take at every step, since no tokens are copied."""
        state = LoaderState(
            taken=self.taken,
            arrivals=self.arrivals,
            documents_served=self.documents_served,
            todo=list(self.todo),
            pool=list(self.pool),
            position=dict(vars(self.position)),
            packing=self.packing,
        )
        return dict(vars(state))

    def restore(self, states: list[dict[str, Any]]) -> None:
        """From the states of all ranks. If they were more or fewer, what they left unread is dealt out anew."""
        saved = [LoaderState(**state) for state in states]
        state = saved[self.rank] if len(saved) == self.world_size else self._reshard(saved)
        self.taken = state.taken
        self.arrivals = state.arrivals
        self.documents_served = state.documents_served
        self.todo = list(state.todo)
        self.pool = [(length, arrival, np.asarray(tokens)) for length, arrival, tokens in state.pool]
        self.position = Position(**state.position)
        self.packing = state.packing

    def _reshard(self, saved: list[LoaderState]) -> LoaderState:
        """This rank's state, such that all ranks together skip no document and repeat none.

        All go on from where the furthest of the old ranks stood. What the others had not reached by then is dealt out
        in turn, and so are the pooled documents.
        """
        furthest = max(saved, key=lambda state: state.taken)
        unread: list[Unread] = []
        pooled: list[Pooled] = []
        for old_rank, state in enumerate(saved):
            pooled += state.pool
            unread += state.todo
            for place in self._places_after(state.taken, old_rank, len(saved)):
                if place > furthest.taken:
                    break
                unread.append((place, 0))

        mine = slice(self.rank, None, self.world_size)
        n_served = sum(state.documents_served for state in saved)
        pool = sorted((length, arrival, tokens) for arrival, (length, _, tokens) in enumerate(pooled[mine]))
        return LoaderState(
            taken=furthest.taken,
            arrivals=len(pool),
            documents_served=len(range(n_served)[mine]),
            todo=sorted(unread)[mine],
            pool=pool,
            position=furthest.position,
            packing=furthest.packing,
        )
