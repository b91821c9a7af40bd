"""The parquet shards in the base directory. Sorted by name, the last is validation and the rest are training."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nanochat.common.errors import UserError
from nanochat.common.files import base_dir

INCOMING = ".incoming"  # where downloads wait until they are verified
ORIGIN_FILE = "origin.json"  # written by imports, so that they are known again
DIGESTED_BYTES = 2**18  # at the end of a shard, where parquet lists each row group with its size
# How the loader makes rows of the documents. An import records its rule in ORIGIN_FILE.
BEST_FIT = "best_fit"  # nanochat's, which drops what does not fit
WHOLE = "whole"  # which drops nothing


def shard_name(index: int) -> str:
    return f"shard_{index:05d}.parquet"


def write_dir() -> Path:
    """nanochat's name for the folder, whatever text it holds."""
    return base_dir() / "base_data_climbmix"


def read_dir() -> Path:
    """The same, unless the only shards are in the folder that earlier revisions of nanochat use."""
    older = base_dir() / "base_data"
    if older.is_dir() and not write_dir().is_dir():
        return older
    return write_dir()


def read_origin(folder: Path) -> dict[str, Any] | None:
    """The JSON that an import left beside its shards. None for downloaded ones."""
    path = folder / ORIGIN_FILE
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def packing() -> str:
    """BEST_FIT, unless the shards' import has recorded another rule."""
    stored = read_origin(read_dir()) or {}
    return stored.get("packing", BEST_FIT)


def digest(names: list[str] | None = None) -> str:
    """Identifies the contents of the present shards, or of those among them with these names, from their ends alone."""
    hashed = hashlib.sha256(packing().encode())
    for path in all_paths():
        if names is not None and path.name not in names:
            continue
        size = path.stat().st_size
        hashed.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            file.seek(max(0, size - DIGESTED_BYTES))
            hashed.update(file.read())
    return hashed.hexdigest()


def all_paths() -> list[Path]:
    return sorted(read_dir().glob("*.parquet"))


def split_paths(split: str) -> list[Path]:
    """Of "train" or "val"."""
    paths = all_paths()
    if len(paths) < 2:
        raise UserError(
            f"{read_dir()} has {len(paths)} shard(s), and needs at least 2: the last one is validation. "
            "Download some with `python -m nanochat.dataset -n 8`, import your own text with "
            "`python -m scripts.data_import PATH`, or set NANOCHAT_BASE_DIR."
        )
    return {"train": paths[:-1], "val": paths[-1:]}[split]


def open_shard(path: Path) -> pq.ParquetFile:
    try:
        shard = pq.ParquetFile(path)
    except pa.ArrowInvalid as error:
        raise UserError(f"{path} is damaged ({error}). Delete it, then download or import it again.") from error
    if "text" not in shard.schema_arrow.names:
        raise UserError(f"{path} has no `text` column. Bring it in with `data_import --text-field NAME` instead.")
    return shard


def read_row_group(shard: pq.ParquetFile, index: int) -> list[str]:
    return shard.read_row_group(index, columns=["text"]).column("text").to_pylist()


def documents(split: str) -> Iterator[str]:
    for path in split_paths(split):
        yield from documents_in(path)


def documents_in(path: Path) -> Iterator[str]:
    shard = open_shard(path)
    for index in range(shard.num_row_groups):
        yield from read_row_group(shard, index)


def shuffled(n: int, seed: int, *place: int) -> np.ndarray:
    """The numbers below n, in an order of its own for each seed and place. It shares no draws with the noise."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=place)).permutation(n)


def count_documents(split: str) -> int:
    return sum(open_shard(path).metadata.num_rows for path in split_paths(split))


def fingerprint(split: str) -> dict[str, int]:
    """Each shard's size, by name. A checkpoint keeps it, so that a run does not resume on other text."""
    return {path.name: path.stat().st_size for path in split_paths(split)}


def changes(was: dict[str, int], now: dict[str, int]) -> list[str]:
    """Between two fingerprints. Shards that were added at the end are no change: a place in the others still holds."""
    present = iter(now.items())
    for old_name, old_size in was.items():
        name, size = next(present, ("no file", 0))
        if (name, size) != (old_name, old_size):
            return [f"a training shard was {old_name} ({old_size} bytes) and is now {name} ({size} bytes)"]
    return []
