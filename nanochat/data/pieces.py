"""Text on its way into shards. It waits on disk, where it is shuffled and split, so memory does not grow with it.

Documents are cut into pieces, and each piece is written as one line to a bucket file that is chosen at random.
Reading the buckets one by one, each shuffled in memory, then gives all pieces in a random order.
"""

import hashlib
import itertools
import random
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

BUCKETS = 64
BUCKET_BYTES = 2**24  # the most that is shuffled in memory; a larger bucket is dealt into buckets again
KEYS = 2**20  # texts are hashed to this many values
VALIDATION_FRACTION = 0.025
MIN_VALIDATION = 64  # pieces, so that each rank gets some; but never over a quarter
MIN_DOCUMENTS = 8  # for whole ones to be held out
# Where a piece may end, the best first. The group is the white space that is dropped there.
BREAKS = (
    re.compile(r"(\n\s*\n)"),  # a paragraph
    re.compile(r"(\n)"),  # a line
    re.compile(r"[.!?。！？]((?<=[.!?])\s|(?<=[。！？]))"),  # a sentence. Leading with the mark makes the search fast.
    re.compile(r"(\s)"),  # a word
)
LINE_BREAK = b"\xff"  # stands for one within a piece on disk. UTF-8 never has this byte.


def cut(text: str, max_chars: int) -> Iterator[str]:
    """Pieces of at most `max_chars` that end at a paragraph, or failing that a line, a sentence or a word."""
    start = 0
    while len(text) - start > max_chars:
        window = text[start : start + max_chars + 2]  # with room for a blank line after a piece of full length
        break_start, break_end = _last_break(window, max_chars)
        if window[:break_start].strip():
            yield window[:break_start]
        start += break_end
    if text[start:].strip():
        yield text[start:]


def _last_break(window: str, max_chars: int) -> tuple[int, int]:
    """The start and the end of the white space at which to cut."""
    for pattern in BREAKS:
        spans = [match.span(1) for match in pattern.finditer(window) if 0 < match.start(1) <= max_chars]
        if spans:
            return spans[-1]
    return max_chars, max_chars


def _key(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) % KEYS


class Piece(NamedTuple):
    text: str
    key: int  # the hash of the text
    document_key: int  # and that of the document that it was cut from
    document_chars: int
    is_validation: bool  # if the input came split
    part: int  # of a mixture


def _line(piece: Piece) -> bytes:
    """Its numbers, and then its text. Every piece is read several times, and JSON would be slower and larger."""
    numbers = b"%d %d %d %d %d " % piece[1:]
    return numbers + piece.text.encode().replace(b"\n", LINE_BREAK) + b"\n"


def _parse(line: bytes) -> Piece:
    key, document_key, document_chars, is_validation, part, escaped = line.split(b" ", maxsplit=5)
    text = escaped[:-1].replace(LINE_BREAK, b"\n").decode()
    return Piece(text, int(key), int(document_key), int(document_chars), is_validation == b"1", int(part))


@dataclass(frozen=True)
class HashSplit:
    """Holds out the text whose hash is `last_key` or less, so that copies of a text stay on one side."""

    last_key: int
    whole_documents: bool  # whether the hash is that of the document, or that of the piece
    max_document_chars: float  # a longer document is never held out whole

    def is_held_out(self, piece: Piece) -> bool:
        if self.whole_documents:
            return piece.document_key <= self.last_key and piece.document_chars <= self.max_document_chars
        return piece.key <= self.last_key


class Pieces:
    """The pieces of one import, in bucket files in `folder`. The same text always gives the same orders."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.rng = random.Random(0)
        self.n_documents = 0
        self.n_empty_documents = 0
        self.n_pieces = 0
        self.n_chars = 0

    def add(self, documents: Iterable[str], max_chars: int, is_validation: bool = False, part: int = 0) -> None:
        self._deal(self._cut_into_lines(documents, max_chars, is_validation, part), self.folder / "bucket")

    def _cut_into_lines(
        self, documents: Iterable[str], max_chars: int, is_validation: bool, part: int
    ) -> Iterator[bytes]:
        for raw in documents:
            document = raw.encode(errors="replace").decode()  # JSON can spell half a surrogate pair
            document_key = _key(document)
            self.n_documents += 1
            if not document.strip():
                self.n_empty_documents += 1
            for text in cut(document, max_chars):
                self.n_pieces += 1
                self.n_chars += len(text)
                key = document_key if text == document else _key(text)
                yield _line(Piece(text, key, document_key, len(document), is_validation, part))

    def _deal(self, lines: Iterable[bytes], stem: Path) -> None:
        """Append each line to a random one of the files STEM-00, STEM-01 and so on."""
        with ExitStack() as stack:
            buckets = [stack.enter_context(open(f"{stem}-{index:02d}", "ab")) for index in range(BUCKETS)]
            for line in lines:
                self.rng.choice(buckets).write(line)

    def repeat(self, n_copies: Callable[[Piece], int]) -> None:
        """Add so many more of each piece."""
        with tempfile.TemporaryFile(dir=self.folder) as copies:
            for piece in self.in_order():
                copies.writelines(itertools.repeat(_line(piece), n_copies(piece)))
            copies.seek(0)
            self._deal(copies, self.folder / "bucket")

    def in_order(self) -> Iterator[Piece]:
        """Every piece once, as they lie on disk."""
        for path in sorted(self.folder.glob("bucket-*")):
            with path.open("rb") as bucket:
                yield from map(_parse, bucket)

    def shuffled(self) -> Iterator[Piece]:
        """Every piece once, in a new order at each call."""
        pending = sorted(self.folder.glob("bucket-*"))
        while pending:
            path = pending.pop()
            lines = self._read_or_split(path)
            if lines is None:
                path.unlink()
                pending += sorted(self.folder.glob(f"{path.name}-*"))
                continue
            self.rng.shuffle(lines)
            yield from map(_parse, lines)

    def _read_or_split(self, path: Path) -> list[bytes] | None:
        """A bucket's lines. If they are too many for memory, deal them into smaller buckets and return None."""
        with path.open("rb") as bucket:
            lines = bucket.readlines(BUCKET_BYTES)
            if len(lines) < 2:  # no dealing makes one huge line smaller
                return lines + bucket.readlines()
            next_line = bucket.readline()
            if not next_line:
                return lines
            self._deal(itertools.chain(lines, [next_line], bucket), path)
        return None

    def choose_validation(self, max_validation_chars: int) -> HashSplit:
        """Hold out whole documents if there are enough of them, and otherwise pieces."""
        max_document_chars = self.n_chars / 10  # a longer one is too much to give up, and stays in training
        pieces_by_key = np.zeros(KEYS, np.int64)
        pieces_by_document_key = np.zeros(KEYS, np.int64)
        for piece in self.shuffled():
            pieces_by_key[piece.key] += 1
            if piece.document_chars <= max_document_chars:
                pieces_by_document_key[piece.document_key] += 1

        fraction = min(VALIDATION_FRACTION, max_validation_chars / max(self.n_chars, 1))
        n_wanted = max(1, round(fraction * self.n_pieces), min(MIN_VALIDATION, self.n_pieces // 4))
        enough_documents = np.count_nonzero(pieces_by_document_key) >= MIN_DOCUMENTS
        enough_pieces = pieces_by_document_key.sum() >= min(n_wanted, MIN_VALIDATION)
        whole_documents = bool(enough_documents and enough_pieces)

        histogram = pieces_by_document_key if whole_documents else pieces_by_key
        last_key = int(np.searchsorted(histogram.cumsum(), n_wanted))
        return HashSplit(last_key, whole_documents, max_document_chars)
