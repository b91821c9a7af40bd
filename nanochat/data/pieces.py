"""Text on its way into shards. It waits on disk, where it is shuffled and split, so memory does not grow with it."""

import hashlib
import itertools
import json
import random
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

BUCKETS = 64
BUCKET_BYTES = 2**24  # the most that is shuffled in memory; a larger bucket is dealt into buckets again
KEYS = 2**20
VALIDATION_SHARE = 0.025
MIN_VALIDATION = 64  # pieces, so that each rank gets some; but never over a quarter
MIN_DOCUMENTS = 8  # for whole ones to be held out
BREAKS = [re.compile(pattern) for pattern in (r"\n\s*\n", r"\n", r"(?<=[.!?])\s|(?<=[。！？])", r"\s")]


def cut(text: str, max_chars: int) -> Iterator[str]:
    """Pieces of at most `max_chars` that end at a paragraph, or failing that a line, a sentence or a word."""
    start = 0
    while len(text) - start > max_chars:
        window = text[start : start + max_chars + 2]
        found = (
            m for pattern in BREAKS for m in reversed(list(pattern.finditer(window))) if 0 < m.start() <= max_chars
        )
        end, resume = match.span() if (match := next(found, None)) else (max_chars, max_chars)
        if window[:end].strip():
            yield window[:end]
        start += resume
    if text[start:].strip():
        yield text[start:]


def _key(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) % KEYS


class Piece(NamedTuple):
    text: str
    key: int
    document_key: int
    document_chars: int
    is_validation: bool  # if the input came split


class Pieces:
    def __init__(self, folder: Path):
        self.folder, self.rng = folder, random.Random(0)
        self.documents = self.empty = self.chars = self.count = 0

    def spill(self, documents: Iterable[str], max_chars: int, is_validation: bool = False) -> None:
        def lines() -> Iterator[str]:
            for text in documents:
                text = text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair
                self.documents, self.empty, key = self.documents + 1, self.empty + (not text.strip()), _key(text)
                for piece in cut(text, max_chars):
                    self.chars, self.count = self.chars + len(piece), self.count + 1
                    yield json.dumps(Piece(piece, _key(piece), key, len(text), is_validation)) + "\n"

        self._deal(lines(), self.folder / "bucket")

    def _deal(self, lines: Iterable[str], stem: Path) -> None:
        with ExitStack() as stack:
            buckets = [stack.enter_context(open(f"{stem}-{i:02d}", "a")) for i in range(BUCKETS)]
            for line in lines:
                self.rng.choice(buckets).write(line)

    def shuffled(self) -> Iterator[Piece]:
        pending = sorted(self.folder.glob("bucket-*"))
        while pending:
            path = pending.pop()
            with path.open() as bucket:
                lines = bucket.readlines(BUCKET_BYTES)
                if len(lines) < 2 or not (more := bucket.readline()):
                    lines += bucket
                    self.rng.shuffle(lines)
                    yield from (Piece(*json.loads(line)) for line in lines)
                    continue
                self._deal(itertools.chain(lines, [more], bucket), path)
            path.unlink()
            pending += sorted(self.folder.glob(f"{path.name}-*"))

    def choose_validation(self, most_chars: int) -> tuple[Callable[[Piece], bool], bool]:
        """By hash, so that copies stay together. Also says whether whole documents are held out, and not pieces.

        A document of over a tenth of the text is too much to give up, and stays in training.
        """
        by_document, by_piece = np.zeros((2, KEYS), np.int64)  # pieces with each key
        for piece in self.shuffled():
            by_piece[piece.key] += 1
            by_document[piece.document_key] += piece.document_chars <= self.chars / 10
        share = min(VALIDATION_SHARE, most_chars / max(self.chars, 1))
        wanted = max(1, round(share * self.count), min(MIN_VALIDATION, self.count // 4))
        if np.count_nonzero(by_document) >= MIN_DOCUMENTS and by_document.sum() >= min(wanted, MIN_VALIDATION):
            last = np.searchsorted(by_document.cumsum(), wanted)
            return lambda piece: piece.document_key <= last and piece.document_chars <= self.chars / 10, True
        last = np.searchsorted(by_piece.cumsum(), wanted)
        return lambda piece: piece.key <= last, False
