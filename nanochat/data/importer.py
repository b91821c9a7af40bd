"""Documents in, shards out: cut at paragraphs, shuffled, with a part held out for validation."""

import hashlib
import itertools
import json
import random
import re
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nanochat.data import readers, shards
from nanochat.errors import UserError
from nanochat.files import base_dir, write_json

BUCKETS = 64  # the text is shuffled on disk, so only one bucket of it is in memory at a time
SHARD_CHARS = 250_000_000
VALIDATION_SHARE = 0.025
MIN_VALIDATION = 64  # documents, so that each rank gets some; but never over a quarter
ROW_GROUPS = 256  # to aim for in a split: ranks take turns by row group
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


def describe_files(files: list[Path], field: str, max_chars: int) -> dict[str, Any]:
    """Enough to tell later whether shards came from these very files."""
    listing = [[str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns] for path in files]
    return {"files": listing, "text_field": field, "max_chars": max_chars}


def is_imported(origin: dict[str, Any]) -> bool:
    """True if the base directory's shards have this origin, False if it has none. Others are never replaced."""
    if not shards.all_paths():
        return False
    if (shards.read_origin(shards.read_dir()) or {}).get("origin") == origin:
        return True
    raise UserError(
        f"{shards.read_dir()} already has shards, from other text or settings, and they are never overwritten. "
        f"Set NANOCHAT_BASE_DIR to a new folder, or delete {base_dir()} if you are done with it."
    )


def import_files(files: list[Path], field: str, max_chars: int) -> dict[str, Any]:
    def documents(paths: list[Path]) -> Iterator[str]:
        return (text for path in paths for text in readers.read_documents(path, field))

    origin = describe_files(files, field, max_chars)
    # Files named like nanochat's shards are already split, perhaps with more care than rows alone allow.
    if len(files) > 1 and all(re.fullmatch(r"shard_\d+\.parquet", path.name) for path in files):
        *train, val = sorted(files, key=lambda path: path.name)
        return import_documents(documents(train), max_chars, origin, documents([val]))
    return import_documents(documents(files), max_chars, origin)


def import_documents(
    documents: Iterable[str], max_chars: int, origin: dict[str, Any], validation: Iterable[str] | None = None
) -> dict[str, Any]:
    """Write the base directory's shards, all or none, and return their counts."""
    base_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=base_dir(), prefix=".import-") as scratch:
        pieces = Pieces(Path(scratch))
        pieces.spill(documents, max_chars)
        n_train = len(pieces.sizes)
        pieces.spill(validation or (), max_chars)
        held_out = pieces.choose_validation() if validation is None else np.arange(len(pieces.sizes)) >= n_train
        if held_out.all() or not held_out.any():
            raise UserError(
                f"There is too little text for a training and a validation split ({len(held_out)} piece(s)). "
                "Add more, or lower --max-chars."
            )
        folder = Path(scratch, "shards")
        folder.mkdir()
        counts: dict[str, Any] = {"documents": pieces.documents, "empty": pieces.empty}
        for split, chosen, shard_chars in (("train", ~held_out, SHARD_CHARS), ("val", held_out, np.inf)):
            _write_shards(folder, pieces.shuffled(chosen), min(1024, max(1, chosen.sum() // ROW_GROUPS)), shard_chars)
            counts[split] = {"pieces": int(chosen.sum()), "chars": int(np.array(pieces.sizes)[chosen].sum())}
        write_json(folder / shards.ORIGIN_FILE, {"origin": origin, "counts": counts})
        folder.rename(shards.write_dir())  # fails, rather than replaces, if that has files
    return counts


def _key(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class Pieces:
    """The text waits in bucket files, and a few numbers about each piece in memory."""

    def __init__(self, folder: Path):
        self.paths = [folder / f"bucket{i}" for i in range(BUCKETS)]
        self.rng = random.Random(0)
        self.sizes, self.keys, self.document_sizes, self.document_keys = (array("Q") for _ in range(4))
        self.documents = self.empty = 0

    def spill(self, documents: Iterable[str], max_chars: int) -> None:
        with ExitStack() as stack:
            buckets = [stack.enter_context(path.open("a")) for path in self.paths]
            for text in documents:
                text = text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair
                self.documents += 1
                self.empty += not text.strip()
                key = _key(text)
                for piece in cut(text, max_chars):
                    print(json.dumps([len(self.sizes), piece]), file=self.rng.choice(buckets))
                    self.sizes.append(len(piece))
                    self.keys.append(_key(piece))
                    self.document_sizes.append(len(text))
                    self.document_keys.append(key)

    def choose_validation(self) -> np.ndarray:
        """Whole documents, by hash, so that copies stay together. Those over 1% of the text go piece by piece."""
        total = sum(self.sizes)
        keys = np.where(np.array(self.document_sizes) > total / 100, self.keys, self.document_keys)
        distinct = np.unique(keys)
        share = min(VALIDATION_SHARE, SHARD_CHARS / max(total, 1))
        n = max(1, round(share * len(distinct)), min(MIN_VALIDATION, len(distinct) // 4))
        return np.isin(keys, distinct[:n])

    def shuffled(self, chosen: np.ndarray) -> Iterator[str]:
        for path in self.paths:
            with path.open() as bucket:
                texts = [text for index, text in map(json.loads, bucket) if chosen[index]]
            self.rng.shuffle(texts)
            yield from texts


def _write_shards(folder: Path, texts: Iterator[str], group_size: int, shard_chars: float) -> None:
    schema = pa.schema({"text": pa.string()})
    groups = iter(lambda: list(itertools.islice(texts, group_size)), [])
    for first in groups:
        path, chars = folder / shards.shard_name(len(list(folder.iterdir()))), 0
        with pq.ParquetWriter(path, schema, compression="zstd") as writer:
            for group in itertools.chain([first], groups):
                writer.write_table(pa.table({"text": group}, schema))
                chars += sum(map(len, group))
                if chars >= shard_chars:
                    break
