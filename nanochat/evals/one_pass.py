"""The rows that bpb is measured on by default, in which no text comes twice.

The training loader goes round a small split again and again, and pools several copies of each document.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nanochat.common.runtime import Runtime
from nanochat.data import shards
from nanochat.data.loader import Loader
from nanochat.data.tokenizer import Tokenizer
from nanochat.evals import bpb

SAMPLED_DOCUMENTS = 256  # whose tokens are counted for an estimate


def read_rows(
    tokenizer: Tokenizer, split: str, n_batches: int, batch_size: int, seq_len: int, runtime: Runtime
) -> Tensor:
    """(batches, B, T+1): the loader's rows if the split is large enough, and otherwise fewer, from a single pass.

    After a single pass the batches may be smaller too, so that few rows are left over. All ranks get one shape.
    """
    rows = bpb.empty_rows(tokenizer, n_batches, batch_size, seq_len)
    loader = Loader(tokenizer, split, batch_size, seq_len, runtime.rank, runtime.world_size)
    for batch in rows:
        batch[:] = next(loader).numpy()
        if loader.position.epoch > 1:
            break
    if not any(runtime.gather(loader.position.epoch > 1)):
        return torch.from_numpy(rows)

    flat_rows = rows.reshape(-1, seq_len + 1)
    all_rows = rows_in_order(tokenizer, split, seq_len, fewest=runtime.world_size)
    own_rows = itertools.islice(all_rows, runtime.rank, None, runtime.world_size)
    n_rows = 0
    for row in itertools.islice(own_rows, len(flat_rows)):
        flat_rows[n_rows] = row
        n_rows += 1

    n_rows = min(runtime.gather(n_rows))
    n_batches = -(-n_rows // batch_size)  # rounded up
    batch_size = n_rows // n_batches
    return torch.from_numpy(flat_rows[: n_batches * batch_size].reshape(n_batches, batch_size, -1))


def rows_in_order(tokenizer: Tokenizer, split: str, seq_len: int, fewest: int) -> Iterator[np.ndarray]:
    """The full (T+1,) rows of one pass. Where the text is too short for `fewest` of them, BOS pads it."""
    loader = Loader(tokenizer, split, batch_size=1, seq_len=seq_len)
    loader.packing = shards.WHOLE
    for index in itertools.count():
        n_unserved = max(0, loader.n_documents - loader.documents_served)
        [row] = next(loader).numpy()
        if loader.epoch > 1:
            if index >= fewest:
                return
            repeat_starts = np.flatnonzero(row == tokenizer.bos)[n_unserved:]
            if len(repeat_starts):
                row[repeat_starts[0] :] = tokenizer.bos
        yield row


def estimate_tokens(tokenizer: Tokenizer, split: str) -> int:
    """In the whole split, going by its first documents."""
    texts = itertools.islice(shards.documents(split), SAMPLED_DOCUMENTS)
    mean_length = np.mean([len(tokenizer.encode_document(text)) for text in texts])
    return round(mean_length * shards.count_documents(split))
