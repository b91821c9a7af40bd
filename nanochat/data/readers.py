"""Documents from the user's files: parquet and JSONL give one a row, a text file is one."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from nanochat.errors import UserError

SUFFIXES = (".parquet", ".jsonl", ".txt", ".md")


def list_files(paths: list[str]) -> tuple[list[Path], list[Path]]:
    """(files to read, files of other kinds found in folders). Hidden files in folders are neither."""
    found: list[Path] = []
    for path in map(Path, paths):
        if path.is_dir():
            visible = (
                p for p in path.rglob("*") if not any(part.startswith(".") for part in p.relative_to(path).parts)
            )
            found += sorted(p for p in visible if p.is_file())
        elif not path.is_file():
            raise UserError(f"{path} does not exist. Check the path.")
        elif path.suffix.lower() not in SUFFIXES:
            raise UserError(f"{path} is not of a kind that can be imported. Convert it to: {', '.join(SUFFIXES)}.")
        else:
            found.append(path)
    found = list(dict.fromkeys(path.absolute() for path in found))
    files = [path for path in found if path.suffix.lower() in SUFFIXES]
    if not files:
        raise UserError(
            f"There is nothing to import in {', '.join(paths)}. Give files ending in {', '.join(SUFFIXES)}."
        )
    return files, [path for path in found if path.suffix.lower() not in SUFFIXES]


def read_rows(path: Path, field: str, cure: str) -> Iterator[tuple[str, Any]]:
    """(where it stands, value) for one field of each row of a parquet or JSONL file. `cure` is for a missing field."""
    if path.suffix.lower() == ".parquet":
        try:
            file = pq.ParquetFile(path)
            column = _find_field(field, file.schema_arrow.names, str(path), cure)
            values = (value for batch in file.iter_batches(1024, columns=[column]) for value in batch[0].to_pylist())
            yield from ((f"{path}, row {number}", value) for number, value in enumerate(values, 1))
        except pa.ArrowInvalid as error:
            raise UserError(f"{path} is not a whole parquet file ({error}). Write it again.") from error
        return
    for number, line in enumerate(_lines(path), 1):
        where = f"{path}, line {number}"
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{where} is not JSON ({error.msg}). Put one whole object on each line.") from error
        if not isinstance(record, dict):
            raise UserError(f'{where} is not an object. Write each line as {{"{field}": ...}}.')
        yield where, record[_find_field(field, record, where, cure)]


def read_documents(path: Path, field: str) -> Iterator[str]:
    if path.suffix.lower() in (".txt", ".md"):
        rows: Iterable[tuple[str, Any]] = [(str(path), "".join(_lines(path)))]
    else:
        rows = read_rows(path, field, "Name one with --text-field.")
    for where, text in rows:
        if not isinstance(text, str | None):
            raise UserError(f"{where}: {field} holds {type(text).__name__}, not text. Choose another --text-field.")
        if text and "\0" in text:  # UTF-16 without a byte-order mark passes as UTF-8
            raise UserError(f"{where} has NUL characters, so it is not UTF-8 text. Save it as UTF-8.")
        yield text or ""


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from file
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error


def _find_field(wanted: str, names: Iterable[str], where: str, cure: str) -> str:
    names = list(names)
    matches = [wanted] if wanted in names else [name for name in names if name.lower() == wanted.lower()]
    if len(matches) != 1:
        raise UserError(f"{where} has no field {wanted}. It has: {', '.join(names)}. {cure}")
    return matches[0]
