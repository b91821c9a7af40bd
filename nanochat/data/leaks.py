"""Validation text that is also in training, inside other documents: chapters beside their book, say.

Copies of a whole document fall on one side by their hash. To find the rest, each validation piece is divided into
passages of whole sentences or lines, and training is searched for those. White space within a line makes no
difference.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nanochat.data.pieces import Piece, Pieces

SENTENCE_BREAK = re.compile(r"(\n\s*|[.!?]\s+|[。！？]\s*)")
PASSAGE_CHARS = 100  # the least, unless the piece is shorter: what is shared in less may be a common phrase
MAX_COPIES = 4  # a passage that training has more often is boilerplate, and stays there
# For `_fragments`: every byte that occurs in any white space but a line break, and what else may end a sentence.
SPACE_BYTES = "".join(filter(str.isspace, map(chr, range(0x3001)))).replace("\n", "").encode()
BREAKS_TO_PERIODS = bytes.maketrans(b"\n!?", b"...")


class Passage(NamedTuple):
    key: int  # the hash of its sentences
    n_chars: int
    sentences: list[str]  # without white space


def _split(text: str) -> tuple[list[str], list[str]]:
    """(sentences, the same without white space). The first list joins up to the text."""
    parts = SENTENCE_BREAK.split(text)
    sentences = [words + ending for words, ending in zip(parts[::2], [*parts[1::2], ""], strict=True)]
    return sentences, ["".join(sentence.split()) for sentence in sentences]


def _fragments(text: str) -> list[bytes]:
    """A coarse `_split` that is several times as fast. It cuts wherever that does, and drops all white space too.

    So a text that has a passage also has each of that passage's fragments, and most texts need no closer look.
    """
    for mark in "。！？":
        text = text.replace(mark, ".")
    return text.encode().translate(BREAKS_TO_PERIODS, delete=SPACE_BYTES).split(b".")


def _passages(text: str) -> list[Passage]:
    _, sentences = _split(text.strip())
    runs: list[list[str]] = [[]]
    n_chars = 0
    for sentence in filter(None, sentences):
        if n_chars >= PASSAGE_CHARS:
            runs.append([])
            n_chars = 0
        runs[-1].append(sentence)
        n_chars += len(sentence)
    if n_chars < PASSAGE_CHARS and len(runs) > 1:
        last = runs.pop()
        runs[-1] += last
    return [Passage(hash(tuple(run)), sum(map(len, run)), run) for run in runs]


class Leaks:
    """Settles what both splits have. Boilerplate goes to training, and the copies of other text are cut out of it."""

    def __init__(self, pieces: Pieces, is_chosen: Callable[[Piece], bool]):
        """`is_chosen` says which pieces are meant for validation."""
        self.is_chosen = is_chosen
        self.copies: dict[int, int] = {}  # for each passage of those, how often training has it
        self.lengths: dict[int, tuple[int, ...]] = {}  # in sentences, of the passages, by the hash of their first
        self.clues: set[int] = set()  # the hash of each passage's longest fragment
        self.suspects: set[int] = set()  # the keys of the pieces that have any such passage
        self.boilerplate: set[int] = set()  # the hashes of the chosen pieces that go to training after all
        self.to_cut: set[int] = set()  # passages

        for piece in filter(is_chosen, pieces.in_order()):
            self._index(piece)
        for piece in itertools.filterfalse(is_chosen, pieces.in_order()):
            self._count_copies(piece)
        self.can_spare_boilerplate = any(
            not self._is_mostly_copied(_passages(piece.text), MAX_COPIES)
            for piece in filter(is_chosen, pieces.in_order())
        )
        for piece in filter(is_chosen, pieces.in_order()):
            self._settle(piece)

    def is_held_out(self, piece: Piece) -> bool:
        return self.is_chosen(piece) and hash(piece.text) not in self.boilerplate

    def without_copies(self, piece: Piece) -> str:
        """The text of a training piece, less the passages that belong to validation."""
        if not self.to_cut or piece.key not in self.suspects:
            return piece.text
        sentences, squeezed = _split(piece.text)
        for key, start, end in self._find(squeezed):
            if key in self.to_cut:
                sentences[start:end] = [""] * (end - start)
        kept = "".join(sentences)
        return kept if kept == piece.text else kept.rstrip()

    def _index(self, piece: Piece) -> None:
        """Note the passages of a chosen piece."""
        self.suspects.add(piece.key)
        for passage in _passages(piece.text):
            self.copies[passage.key] = 0
            first = hash(passage.sentences[0])
            self.lengths[first] = tuple({*self.lengths.get(first, ()), len(passage.sentences)})
            longest = max(_fragments("\n".join(passage.sentences)), key=len)
            self.clues.add(hash(longest))

    def _count_copies(self, piece: Piece) -> None:
        """Search a training piece for them."""
        if self.clues.isdisjoint(map(hash, _fragments(piece.text))):
            return
        _, sentences = _split(piece.text)
        for key, _, _ in self._find(sentences):
            self.copies[key] += 1
            self.suspects.add(piece.key)

    def _settle(self, piece: Piece) -> None:
        """If training has most of a chosen piece, give it the piece, or else take the copies from it."""
        passages = _passages(piece.text)
        if self.can_spare_boilerplate and self._is_mostly_copied(passages, MAX_COPIES):
            self.boilerplate.add(hash(piece.text))
        elif self._is_mostly_copied(passages, 0):
            for passage in passages:
                is_boilerplate = self.can_spare_boilerplate and self.copies[passage.key] > MAX_COPIES
                if not is_boilerplate:
                    self.to_cut.add(passage.key)

    def _is_mostly_copied(self, passages: list[Passage], n_times: int) -> bool:
        """Whether training has over half of a validation piece's passages, by length, more than `n_times`."""
        n_copied = sum(passage.n_chars for passage in passages if self.copies[passage.key] > n_times)
        return 2 * n_copied > sum(passage.n_chars for passage in passages)

    def _find(self, sentences: list[str]) -> Iterator[tuple[int, int, int]]:
        """(key, start, end) of each validation passage among these sentences."""
        for start, sentence in enumerate(sentences):
            for length in self.lengths.get(hash(sentence), ()):
                end = start + length
                key = hash(tuple(sentences[start:end]))
                if end <= len(sentences) and key in self.copies:
                    yield key, start, end
