"""Where shards came from, so that the same text is known again and other text never replaces it."""

import functools
import itertools
from pathlib import Path
from typing import Any, NamedTuple

from nanochat.common.errors import UserError
from nanochat.common.files import base_dir, file_digest
from nanochat.data import readers, shards
from nanochat.data.pieces import cut
from nanochat.data.readers import Source

Origin = dict[str, Any]  # any JSON that tells one import's text and settings from another's


class Part(NamedTuple):
    """Of a mixture."""

    name: str
    sources: list[Source]
    weight: float


def describe(
    sources: list[Source], field: str, max_chars: int, limit: int | None, mixture: list[Part] | None = None
) -> Origin:
    """Enough to tell later whether shards came from this very text. "contents" decides, wherever "files" now lie."""
    listing: list[str | list[str | int]] = []
    contents = []
    for source in sources:
        if isinstance(source, Path):
            status = source.stat()
            listing.append([str(source.resolve()), status.st_size, status.st_mtime_ns])
            contents.append(_digest(source, status.st_size, status.st_ctime_ns))
        else:
            listing.append(source)
            contents.append(source)
    parts = mixture or []
    part_of = {source: index for index, part in enumerate(parts) for source in part.sources}
    return {
        "files": listing,
        "contents": contents,
        "text_field": field,
        "max_chars": max_chars,
        "max_documents": limit,
        "weights": [part.weight for part in parts] or None,
        "parts": [part_of[source] for source in sources] if parts else None,  # which weight each source has
    }


@functools.cache
def _digest(path: Path, size: int, changed_ns: int) -> str:
    """The other arguments are the cache's key: a command may ask several times, and the files may be large."""
    return file_digest(path)


def is_imported(origin: Origin) -> bool:
    """True if the base directory's shards have this origin, False if it has none. Others are never replaced."""
    if not shards.all_paths():
        return False
    stored = shards.read_origin(shards.read_dir())
    if stored and _is_same(stored["origin"], origin):
        return True
    raise UserError(
        f"{shards.read_dir()} already has shards, from other text or settings, and they are never overwritten. "
        f"Set NANOCHAT_BASE_DIR to a new folder, or delete {base_dir()} if you are done with it."
    )


def _is_same(stored: Origin, origin: Origin) -> bool:
    if "files" not in stored or "files" not in origin:  # generated text
        return stored == origin
    if any(stored.get(key) != origin[key] for key in ("text_field", "max_chars", "max_documents")):
        return False
    if stored.get("weights") and "parts" not in stored:  # only the order says which source has which weight
        return stored["contents"] == origin["contents"] and _relative_weights(stored) == _relative_weights(origin)
    if "contents" in stored:
        return _weighted_contents(stored) == _weighted_contents(origin)
    if len(_relative_weights(origin)) > 1:
        return False
    # An import that recorded no contents read no source code either.
    files = [entry for entry in origin["files"] if isinstance(entry, str) or not readers.is_code(Path(entry[0]))]
    return files == stored["files"] or _gives_present_pieces(files, origin)


def _relative_weights(origin: Origin) -> list[str]:
    """1 3, 25 75 and 0.1 0.3 are the same. Sources with no weights are one part."""
    weights = origin.get("weights") or [1]
    return [f"{weight / max(weights):.9g}" for weight in weights]


def _weighted_contents(origin: Origin) -> list[tuple[str, list[str]]]:
    """Each part's weight and contents. Their order counts only where --max-documents takes the first documents."""
    parts = origin.get("parts") or [0] * len(origin["contents"])
    weighted = []
    for index, weight in enumerate(_relative_weights(origin)):
        contents = [digest for digest, part in zip(origin["contents"], parts, strict=True) if part == index]
        weighted.append((weight, contents if origin["max_documents"] else sorted(contents)))
    return sorted(weighted)


def _gives_present_pieces(files: list[Any], origin: Origin) -> bool:
    """Whether the files, once cut, are the pieces in the shards. Sums of hashes compare them in any order."""
    if any(isinstance(entry, str) for entry in files):  # a data set, which is known by its name alone
        return False
    documents = (text for path, _, _ in files for text in readers.read_documents(Path(path), origin["text_field"]))
    wanted = itertools.islice(documents, origin["max_documents"])
    pieces = (piece for document in wanted for piece in cut(document, origin["max_chars"]))
    present = (piece for path in shards.all_paths() for piece in shards.documents_in(path))
    return sum(map(hash, pieces)) == sum(map(hash, present))
