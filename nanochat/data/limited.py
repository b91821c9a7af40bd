"""Limited data: the first N tokens of the training text, served epoch after epoch.

Which tokens those are depends only on the shards and the tokenizer. Each epoch puts their documents in a new order,
and the epochs together make one endless stream. A row is BOS and the stream's next T tokens. So nothing is dropped or
pooled, the epochs are exactly tokens / N, and a step has the same rows on any number of ranks.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from nanochat.common import units
from nanochat.common.errors import UserError
from nanochat.data import shards
from nanochat.data.tokenizer import Tokenizer, tokenizer_path

MOST_COUNTED_BYTES = 2e9  # of shards, which is about a billion tokens

_token_counts: dict[tuple[str, str], int] = {}  # by the digests of the shards and the tokenizer


def count_training_tokens(tokenizer: Tokenizer | None = None) -> int:
    """Of all the training text, with a BOS for each document. By default with the base directory's tokenizer."""
    advice = "Give --unique-tokens too, to say how much text an epoch has."
    if not shards.all_paths() or not (tokenizer or tokenizer_path().exists()):
        raise UserError(f"--num-epochs counts the training tokens, and there are no shards or no tokenizer. {advice}")
    n_bytes = sum(shards.fingerprint("train").values())
    if n_bytes > MOST_COUNTED_BYTES:
        raise UserError(f"--num-epochs would hold the text of {units.size(n_bytes)} of shards in memory. {advice}")
    tokenizer = tokenizer or Tokenizer.load()
    key = (shards.digest(), tokenizer.digest)
    if key not in _token_counts:  # a command may plan many runs
        _token_counts[key] = sum(len(tokenizer.encode_document(text)) for text in shards.documents("train"))
    return _token_counts[key]


def first_documents(tokenizer: Tokenizer, n_tokens: int) -> list[np.ndarray]:
    """In the order of the shards, each with its BOS. The last is cut, so that they have exactly so many tokens."""
    dtype = np.min_scalar_type(tokenizer.vocab_size)
    documents = []
    missing = n_tokens
    for text in shards.documents("train"):
        document = np.array(tokenizer.encode_document(text)[:missing], dtype)
        documents.append(document)
        missing -= len(document)
        if missing == 0:
            return documents
    present = n_tokens - missing
    raise UserError(
        f"--unique-tokens={n_tokens} is more than the {present} training tokens in {shards.read_dir()}. "
        f"Use --unique-tokens={present} or fewer, or add shards."
    )


class EpochOrder(NamedTuple):
    """Where one epoch's documents lie. The arrays have an entry for each, in the order of serving."""

    epoch: int  # from 0
    ends: np.ndarray  # in the epoch
    shifts: np.ndarray  # from a token's place in the epoch to its place in the stored text


class LimitedLoader(Iterator[torch.Tensor]):
    """Yields (B, T+1) host tensors. Ranks take turns by batch, and each holds all of the text."""

    def __init__(
        self,
        documents: list[np.ndarray],
        batch_size: int,
        seq_len: int,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        tokens_served: int = 0,
    ):
        """`tokens_served` is the place in the stream to go on from."""
        self.text = np.concatenate(documents)  # (N,)
        self.lengths = np.array([len(document) for document in documents])
        self.shape = (batch_size, seq_len)
        self.seed = seed
        self.rank = rank
        self.world_size = world_size
        self.tokens_served = tokens_served  # by all ranks
        self.order = self._shuffle(epoch=0)

    @property
    def epoch(self) -> int:
        """That of the last token served, from 1."""
        return 1 + max(0, self.tokens_served - 1) // len(self.text)

    def state(self) -> dict[str, Any]:
        return {"tokens_served": self.tokens_served}

    def __next__(self) -> torch.Tensor:
        n_rows, length = self.shape
        n_tokens = n_rows * length
        first = self.tokens_served + self.rank * n_tokens
        self.tokens_served += self.world_size * n_tokens
        rows = np.empty((n_rows, 1 + length), dtype=np.int64)
        rows[:, 0] = self.text[0]  # BOS
        rows[:, 1:] = self._read(first, n_tokens).reshape(n_rows, length)
        return torch.from_numpy(rows)

    def _read(self, first: int, n_tokens: int) -> np.ndarray:
        """A part of the stream, which may reach into later epochs."""
        epochs, places = np.divmod(first + np.arange(n_tokens), len(self.text))
        parts = []
        for epoch in range(epochs[0], epochs[-1] + 1):
            if epoch != self.order.epoch:
                self.order = self._shuffle(epoch)
            in_epoch = places[epochs == epoch]
            documents = np.searchsorted(self.order.ends, in_epoch, side="right")
            parts.append(self.text[in_epoch + self.order.shifts[documents]])
        return np.concatenate(parts)

    def _shuffle(self, epoch: int) -> EpochOrder:
        order = shards.shuffled(len(self.lengths), self.seed, epoch)
        ends = np.cumsum(self.lengths[order])
        stored_ends = np.cumsum(self.lengths)[order]
        return EpochOrder(epoch, ends, stored_ends - ends)
