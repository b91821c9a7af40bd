"""Fill in the middle (Bavarian et al., 2022, arxiv.org/abs/2207.14255): a causal model learns to write into a gap.

A document is cut at a random token, and its end, the suffix, is moved in front of its start:

    BOS a b c d e f BOS   ->   BOS <suffix> d e f <text> a b c BOS

So the model reads the suffix, and then writes the document from its start until the suffix fits, where it ends with
BOS. To fill a gap, the prefix is given as the part of that text which is written already. This is the paper's joined
suffix-prefix-middle order. Nothing stands between the prefix and the middle, so one cut teaches every gap that ends
there. The two markers are ids past the vocabulary, which are read and never predicted.
"""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Markers(NamedTuple):
    suffix: int
    text: int


def prompt(bos: int, markers: Markers, prefix: list[int], suffix: list[int]) -> list[int]:
    """What the model continues with the middle. Without a suffix, that is an ordinary document."""
    if not suffix:
        return [bos, *prefix]
    return [bos, markers.suffix, *suffix, markers.text, *prefix]


def rearrange(rows: Tensor, markers: Markers, share: float, seed: list[int]) -> Tensor:
    """(B, T+1) rows of packed documents, with the fraction `share` of those in the order above."""
    return torch.tensor([_rearrange_row(row, markers, share, seed) for row in rows.numpy()], dtype=rows.dtype)


def _rearrange_row(row: np.ndarray, markers: Markers, share: float, seed: list[int]) -> list[int]:
    """The markers push as many tokens off the row's end. So a suffix can end with its document's last token."""
    # A row's draws follow from its text, so they are the same on whichever rank it lands.
    rng = np.random.default_rng([*seed, zlib.crc32(row.tobytes())])
    bos = int(row[0])
    rearranged: list[int] = []
    for document in np.split(row, np.flatnonzero(row == bos)[1:]):
        room = len(row) - len(rearranged) - len(markers) - 2  # for text between this BOS and the one that closes it
        text = document[1:][: max(0, room)].tolist()
        if text and rng.random() < share:
            cut = rng.integers(len(text))
            rearranged += prompt(bos, markers, text[:cut], text[cut:])
        else:
            rearranged += document.tolist()
    return [*rearranged, bos][: len(row)]
