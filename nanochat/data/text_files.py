"""A file's text, whatever its compression and line breaks. It is UTF-8 unless a byte-order mark says otherwise."""

import io
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa

from nanochat.common.errors import UserError

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz"}
BYTE_ORDER_MARK = "\ufeff"


class WrongKind(UserError):
    """The file is not what its name suggests, or has no field of the name that is wanted."""


@contextmanager
def _open(path: Path) -> Iterator[IO[str]]:
    """Bytes that are not UTF-8 come through as surrogates, so that `read_lines` can say where they are."""
    import webencodings

    compression = COMPRESSIONS.get(path.suffix.lower())
    try:
        # pyarrow has no xz
        raw = lzma.open(path) if compression == "xz" else pa.input_stream(path, compression=compression)  # noqa: SIM115
        with io.BufferedReader(raw) as stream:
            _, encoding = webencodings.decode(stream.peek(), "utf-8")
            yield io.TextIOWrapper(stream, encoding.codec_info.name, errors="surrogateescape")
    except (OSError, EOFError, lzma.LZMAError, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read ({error}). Restore it, or give it the right extension.") from error


def read_lines(path: Path, max_chars: int = -1) -> Iterator[str]:
    """With their line breaks. A line of over `max_chars` comes in several parts."""
    with _open(path) as file:
        line_number = 1
        starts_line = True
        for line in iter(lambda: file.readline(max_chars), ""):
            if "\0" in line:  # as in UTF-16 with no byte-order mark
                raise WrongKind(f"{path}, line {line_number} has NUL characters. Save it as UTF-8, without them.")
            if not _is_text(line):
                raise WrongKind(f"{path}, line {line_number} is not UTF-8 text. Save it as UTF-8.")
            # Files that were joined with `cat` have marks further down too.
            yield line.removeprefix(BYTE_ORDER_MARK) if starts_line else line
            starts_line = line.endswith("\n")
            line_number += starts_line


def _is_text(line: str) -> bool:
    return line.isascii() or line.encode(errors="ignore").decode() == line  # which drops the surrogates
