"""Documents in, shards out: cut at paragraphs, shuffled, with a part held out for validation."""

import itertools
import math
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from nanochat.common.errors import UserError
from nanochat.common.files import base_dir, write_json
from nanochat.data import readers, shards
from nanochat.data.leaks import Leaks
from nanochat.data.origin import Origin, Part, describe
from nanochat.data.origin import is_imported as is_imported
from nanochat.data.pieces import Piece, Pieces
from nanochat.data.readers import Source

SHARD_CHARS = 250_000_000
ROW_GROUPS = 256  # to aim for in a split: ranks take turns by row group
MAX_GROUP_ROWS = 1024
MAX_REPEATS = 1000  # of a part of a mixture, whose copies all go to disk
MAX_STRAY_FRACTION = 0.9  # of the bytes. Files without text that make up more were meant to be read.
SCRATCH_PREFIX = ".import-"


@dataclass
class SplitCounts:
    pieces: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class ImportCounts:
    """The fields are the keys of "counts" in origin.json."""

    documents: int
    empty: int  # documents
    whole_documents: bool  # whether validation has whole ones, or pieces of those that are trained on
    train: SplitCounts
    val: SplitCounts
    leaked_bytes: int  # copies of validation's text, which were cut out of training
    repeats: list[float]  # how often training has the text of each part of the mixture


def list_sources(paths: list[str]) -> tuple[list[Source], list[Path]]:
    """(files and data sets to read, files of other kinds that were found in folders)."""
    files, others = readers.list_files(paths)
    data_sets = dict.fromkeys(path for path in paths if path.startswith(readers.HUB))
    return [*files, *data_sets], others


def list_parts(paths: list[str], weights: list[float] | None) -> list[Part]:
    """One for each path, or none without weights. A file that lies in several belongs to the first."""
    if not weights:
        return []
    if len(weights) != len(paths) or not all(0 < weight < math.inf for weight in weights):
        raise UserError(f"--weights needs a number above 0 for each of the {len(paths)} path(s), in their order.")
    parts = []
    taken: set[Source] = set()
    for path, weight in zip(paths, weights, strict=True):
        sources, _ = list_sources([path])
        parts.append(Part(path, [source for source in sources if source not in taken], weight))
        taken.update(sources)
    return parts


def find_strays(sources: list[Source], paths: list[str], field: str) -> dict[Source, str]:
    """The files in folders that turn out to hold no text, such as a metadata.json, each with the reason."""
    named = {Path(path).absolute() for path in paths}
    files = [source for source in sources if isinstance(source, Path)]
    strays = {}
    for path in files:
        if path in named or readers.kind(path) in readers.TEXT:
            continue
        reason = readers.why_stray(path, field)
        if reason:
            strays[path] = reason
    sizes = {path: path.stat().st_size for path in files}
    if sum(sizes[path] for path in strays) > MAX_STRAY_FRACTION * sum(sizes.values()):
        raise UserError(strays[max(strays, key=sizes.__getitem__)])
    return dict(strays.items())


def validation_shard(sources: list[Source]) -> Source | None:
    """The last file, if all are named like nanochat's shards. They are split already, perhaps with more care."""
    are_shards = all(re.fullmatch(r"shard_\d+\.parquet", _file_name(source)) for source in sources)
    if len(sources) < 2 or not are_shards:
        return None
    return sorted(sources, key=_file_name)[-1]


def _file_name(source: Source) -> str:
    return Path(source).name.lower()


def import_sources(
    sources: list[Source],
    field: str,
    max_chars: int,
    limit: int | None,
    mixture: list[Part] | None = None,
    strays: Iterable[Source] = (),
) -> ImportCounts:
    """Import the first `limit` documents: so many of each part of a mixture, or of each split of shards."""
    skipped = set(strays)

    def read(some: list[Source]) -> Iterator[str]:
        wanted = [source for source in some if source not in skipped]
        documents = (text for source in wanted for text in readers.read_documents(source, field))
        return itertools.islice(documents, limit)

    origin = describe(sources, field, max_chars, limit, mixture)
    val_source = None if mixture else validation_shard([source for source in sources if source not in skipped])
    with _scratch_folder() as scratch:
        pieces = Pieces(scratch)
        if val_source:
            held_out = {hash(text) for text in read([val_source])}
            train_sources = sorted((source for source in sources if source != val_source), key=_file_name)
            # A copy of a validation document is blanked, and so counts as empty.
            pieces.add(("" if hash(text) in held_out else text for text in read(train_sources)), max_chars)
            pieces.add(read([val_source]), max_chars, is_validation=True)
            leaks = Leaks(pieces, lambda piece: piece.is_validation)
            whole_documents = True
        else:
            for index, part in enumerate(mixture or [Part("", sources, 1)]):
                pieces.add(read(part.sources), max_chars, part=index)
            split = pieces.choose_validation(SHARD_CHARS)
            leaks = Leaks(pieces, split.is_held_out)
            whole_documents = split.whole_documents
        splits = _Splits(pieces, leaks.is_held_out, leaks.without_copies, whole_documents)
        repeats = splits.mix(mixture) if mixture else []
        return splits.write(origin, shards.WHOLE, repeats)


def import_documents(documents: Iterable[str], max_chars: int, origin: Origin) -> ImportCounts:
    """For generated text, such as the demo's. It repeats its sentences on purpose, and is packed as nanochat packs."""
    with _scratch_folder() as scratch:
        pieces = Pieces(scratch)
        pieces.add(documents, max_chars)
        split = pieces.choose_validation(SHARD_CHARS)
        splits = _Splits(pieces, split.is_held_out, lambda piece: piece.text, split.whole_documents)
        return splits.write(origin, shards.BEST_FIT, repeats=[])


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """One import runs at a time, so any folder that is there already was left by one that was killed."""
    base_dir().mkdir(parents=True, exist_ok=True)
    lock = FileLock(base_dir() / ".import.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise UserError(f"Another import into {base_dir()} is running. Wait for it to end, or stop it.") from error
    folder = base_dir() / f"{SCRATCH_PREFIX}scratch"
    try:
        for stale in base_dir().glob(f"{SCRATCH_PREFIX}*"):
            shutil.rmtree(stale)
        folder.mkdir()
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


@dataclass(frozen=True)
class _Splits:
    """Pieces, and the rules that divide them between training and validation."""

    pieces: Pieces
    is_held_out: Callable[[Piece], bool]
    without_copies: Callable[[Piece], str]  # what remains of a training piece
    whole_documents: bool

    def mix(self, mixture: list[Part]) -> list[float]:
        """Repeat the parts until their training bytes stand as their weights do. Returns how often each now occurs."""
        sizes = [0] * len(mixture)
        for piece in self.pieces.in_order():
            if not self.is_held_out(piece):
                sizes[piece.part] += len(self.without_copies(piece).encode())
        wanted = []
        for part, size in zip(mixture, sizes, strict=True):
            if not size:
                raise UserError(f"{part.name} has no text of its own to train on. Leave it and its weight out.")
            wanted.append(part.weight / size)
        if max(wanted) > MAX_REPEATS * min(wanted):
            raise UserError(f"These --weights would repeat some text over {MAX_REPEATS} times. Bring them closer.")
        repeats = [times / min(wanted) for times in wanted]  # the least is 1, so that no text is dropped
        owed = [0.5] * len(mixture)  # the fraction of a copy that is carried from piece to piece

        def n_copies(piece: Piece) -> int:
            if self.is_held_out(piece):
                return 0
            whole, owed[piece.part] = divmod(owed[piece.part] + repeats[piece.part] - 1, 1)
            return int(whole)

        self.pieces.repeat(n_copies)
        return repeats

    def write(self, origin: Origin, packing: str, repeats: list[float]) -> ImportCounts:
        """Write the base directory's shards, all or none."""
        pieces = self.pieces
        train, val, leaked_bytes = self._count()
        counts = ImportCounts(
            pieces.n_documents, pieces.n_empty_documents, self.whole_documents, train, val, leaked_bytes, repeats
        )
        folder = pieces.folder / "shards"
        folder.mkdir()
        train_texts = (self.without_copies(piece) for piece in pieces.shuffled() if not self.is_held_out(piece))
        _write_shards(folder, filter(None, train_texts), train.pieces, shard_chars=SHARD_CHARS)
        val_texts = (piece.text for piece in pieces.shuffled() if self.is_held_out(piece))
        _write_shards(folder, val_texts, val.pieces, shard_chars=math.inf)  # validation is one shard, the last
        write_json(folder / shards.ORIGIN_FILE, {"origin": origin, "packing": packing, "counts": asdict(counts)})

        shutil.rmtree(shards.write_dir() / shards.INCOMING, ignore_errors=True)  # of a download that failed
        folder.rename(shards.write_dir())  # fails, rather than replaces, if that has files
        return counts

    def _count(self) -> tuple[SplitCounts, SplitCounts, int]:
        """(training, validation, bytes cut out of training). Raises if a split is empty."""
        train = SplitCounts()
        val = SplitCounts()
        all_bytes = 0
        for piece in self.pieces.shuffled():
            is_held_out = self.is_held_out(piece)
            text = piece.text if is_held_out else self.without_copies(piece)
            counts = val if is_held_out else train
            counts.pieces += bool(text)
            counts.bytes += len(text.encode())
            all_bytes += len(piece.text.encode())
        if not train.pieces or not val.pieces:
            raise UserError(
                f"There is too little text for a training and a validation split ({self.pieces.n_pieces} piece(s)). "
                "Add more, or lower --max-chars."
            )
        return train, val, all_bytes - train.bytes - val.bytes


def _write_shards(folder: Path, texts: Iterator[str], n_texts: int, shard_chars: float) -> None:
    """Add shards to the folder. Each ends with the row group that brings it to `shard_chars`."""
    schema = pa.schema({"text": pa.string()})
    group_size = min(MAX_GROUP_ROWS, max(1, n_texts // ROW_GROUPS))
    group = list(itertools.islice(texts, group_size))
    while group:
        n_shards = len(list(folder.iterdir()))
        n_chars = 0
        with pq.ParquetWriter(folder / shards.shard_name(n_shards), schema, compression="zstd") as writer:
            while group and n_chars < shard_chars:
                writer.write_table(pa.table({"text": group}, schema))
                n_chars += sum(len(text) for text in group)
                group = list(itertools.islice(texts, group_size))
