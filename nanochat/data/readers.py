"""Documents from the user's files and from Hugging Face data sets, as a stream. Libraries parse and decode."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from nanochat.common.errors import UserError
from nanochat.data import csv_files
from nanochat.data.json_files import WRAPPER_KEYS, Record, read_json
from nanochat.data.text_files import COMPRESSIONS, WrongKind, read_lines

TEXT = (".txt", ".md", ".markdown")  # a file is a document
CODE = re.compile(  # and so is one of source code or markup, which has such an extension or name
    r"\.(adoc|asm|bash|bat|c|cc|cfg|cjs|clj|cmake|cpp|cs|css|cu|cuh|cxx|dart|el|elm|erl|ex|exs|f|f90|fish|fs|glsl|go"
    r"|gradle|graphql|groovy|h|hh|hpp|hs|htm|html|ini|java|jl|js|jsx|kt|kts|lean|less|lisp|lua|m|mdx|mjs|mk|ml|mli|mm"
    r"|nim|nix|org|pas|php|pl|pm|proto|ps1|py|pyi|pyx|r|rb|rkt|rs|rst|s|sass|scala|scm|scss|sh|sol|sql|sv|svelte|swift"
    r"|tcl|tex|tf|toml|ts|tsx|v|vb|vhd|vim|vue|xml|yaml|yml|zig|zsh)|dockerfile|makefile|readme"
)
JSON = (".jsonl", ".ndjson", ".json")
TABLES = (*JSON, ".csv", ".tsv", ".parquet")  # a row is a document
KINDS = f"{', '.join(TEXT + TABLES)} or source code; perhaps followed by {', '.join(COMPRESSIONS)}"
HUB = "hf:"
LONGEST_TEXT = 4_000_000  # characters. A longer text file is read as several documents, so that memory stays level.
END_OF_TEXT = "<|endoftext|>"  # GPT-2's mark between documents
Source = Path | str  # a file, or a data set's name
Rows = Iterator[tuple[str, Any]]  # (where the value stands, for messages; the value)
LONGEST_LABEL = 50  # characters
FIELD_CURE = "Name one with --text-field."


# Finding files


def kind(path: Path) -> str:
    """The extension in lower case, not counting that of a compression: .jsonl for a.JSONL.gz."""
    suffixes = [suffix.lower() for suffix in path.suffixes]
    if len(suffixes) > 1 and suffixes[-1] in COMPRESSIONS:
        return suffixes[-2]
    return suffixes[-1] if suffixes else ""


def is_code(path: Path) -> bool:
    return CODE.fullmatch(kind(path) or path.name.lower()) is not None


def is_readable(path: Path) -> bool:
    return kind(path) in TEXT + TABLES or is_code(path)


def list_files(paths: list[str]) -> tuple[list[Path], list[Path]]:
    """(files to read, files of other kinds found in folders). Hidden files in folders are neither."""
    found: list[Path] = []
    for name in paths:
        if name.startswith(HUB):
            continue
        path = Path(name)
        if path.is_dir():
            found += _files_in(path)
        elif not path.is_file():
            raise UserError(f"{path} does not exist. Check the path, or name a data set as {HUB}OWNER/NAME.")
        elif not is_readable(path):
            raise UserError(f"{path} is not of a kind that can be imported. Convert it to: {KINDS}.")
        else:
            found.append(path)
    distinct = dict.fromkeys(path.absolute() for path in found)
    readable = [path for path in distinct if is_readable(path)]
    others = [path for path in distinct if not is_readable(path)]
    return readable, others


def _files_in(folder: Path) -> list[Path]:
    files = []
    for path in folder.rglob("*"):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        # A link to a folder is listed too, so that it is reported as skipped.
        if not is_hidden and (path.is_file() or path.is_symlink()):
            files.append(path)
    if not any(is_readable(path) for path in files):
        raise UserError(f"There is nothing to import in {folder}. Give files of these kinds: {KINDS}.")
    return sorted(files)


# Reading any source


def read_documents(source: Source, field: str) -> Iterator[str]:
    """From a file, or from a data set's name."""
    if isinstance(source, str):
        rows = _hub_rows(source, field)
    elif kind(source) in TABLES:
        rows = read_rows(source, field, FIELD_CURE)
    else:
        rows = _texts(source)
    for where, text in rows:
        if not isinstance(text, str | None):
            raise WrongKind(f"{where}: {field} holds {type(text).__name__}, not text. Choose another --text-field.")
        if text and "\0" in text:
            raise UserError(f"{where} has NUL characters, which no text has. Remove them.")
        yield text or ""


def read_rows(path: Path, field: str, cure: str) -> Rows:
    """One field of each row of a table. `cure` is the advice to give if the field is missing."""
    if kind(path) == ".parquet":
        return _parquet_rows(path, field, cure)
    if kind(path) in (".csv", ".tsv"):
        return _separated_rows(path, field, cure)
    return _json_rows(path, field, cure)


def read_records(path: Path) -> Iterator[Record]:
    """Each whole row of a JSONL, JSON or parquet file."""
    if kind(path) != ".parquet":
        return read_json(path)
    return (Record(where, row, index) for index, (where, row) in enumerate(_parquet_records(path)))


def why_stray(path: Path, field: str) -> str | None:
    """Why a file in a folder has no text to import, or None if it has some. A damaged file of text raises."""
    documents = read_documents(path, field)
    try:
        if kind(path) not in JSON or _mentions_key(path, field):
            next(documents, None)
        elif all(len(text) <= LONGEST_LABEL for text in documents):
            return f"{path} has no text but short strings, like labels. To import those, give its own path too."
    except WrongKind as error:
        if _mentions_key(path, field):
            raise
        return str(error)
    return None


def _mentions_key(path: Path, field: str) -> bool:
    if kind(path) == ".parquet" or is_code(path):
        return False
    key = re.compile(rf'"{re.escape(field)}"\s*:', re.IGNORECASE)
    return any(key.search(line) for line in read_lines(path))  # which raises if the encoding hides what is there


def _field_of(record: Any, field: str, where: str, cure: str) -> Any:
    if not isinstance(record, dict):
        raise WrongKind(f'{where} is not an object. Write each as {{"{field}": ...}}.')
    return record[_find_field(field, record, where, cure)]


def _find_field(wanted: str, names: Iterable[str], where: str, cure: str) -> str:
    """The name that is `wanted`, or failing that the one that differs from it only in letter case."""
    names = list(names)
    matches = [name for name in names if name == wanted]
    if not matches:
        matches = [name for name in names if name.lower() == wanted.lower()]
    if len(matches) != 1:
        how_many = "more than one" if matches else "no"
        raise WrongKind(f"{where} has {how_many} field {wanted}. It has: {', '.join(names)[:300]}. {cure}")
    return matches[0]


# One reader for each format


def _texts(path: Path) -> Rows:
    """The file, or the parts of it between marks. Outside .txt files, a mark within a line is only being mentioned."""
    is_plain = kind(path) == ".txt"
    lines: list[str] = []
    n_chars = 0
    has_marks = False
    for line in read_lines(path, LONGEST_TEXT):
        parts = line.split(END_OF_TEXT) if is_plain or line.strip() == END_OF_TEXT else [line]
        for part in parts[:-1]:
            yield str(path), "".join([*lines, part]).strip("\n")
            lines = []
            n_chars = 0
            has_marks = True
        lines.append(parts[-1])
        n_chars += len(parts[-1])
        # A long text ends at the next blank line, or at twice the length if none comes.
        limit = 2 * LONGEST_TEXT if line.strip() else LONGEST_TEXT
        if n_chars >= limit:
            yield str(path), "".join(lines).strip("\n")
            lines = []
            n_chars = 0
    last = "".join(lines).strip("\n")
    if last.strip() or not has_marks:
        yield str(path), last


def _json_rows(path: Path, field: str, cure: str) -> Rows:
    records = read_json(path)
    first_two = list(itertools.islice(records, 2))
    if len(first_two) == 1:
        _refuse_titled_wrapper(first_two[0], field)
    for record in itertools.chain(first_two, records):
        # Only a file's one array is a list of texts. Where there are several, they may be rows, as in ["id", "text"].
        is_in_later_array = record.item > 0 and record.top_index > 0
        may_be_cells = is_in_later_array or isinstance(record.value, list)
        for row in _unwrapped(record.value, field):
            is_text = isinstance(row, str) and not may_be_cells
            yield record.where, row if is_text else _field_of(row, field, record.where, cure)


def _arrays(record: object) -> dict[str, list[object]]:
    fields = record.items() if isinstance(record, dict) else ()
    return {name.lower(): value for name, value in fields if isinstance(value, list)}


def _unwrapped(record: object, field: str) -> list[object]:
    """The rows in an array, or in a wrapper such as {"data": [...]}. Any other record is itself the one row.

    A wrapper is known by its keys, because a row may have an array too, as in {"body": ..., "tags": [{"text": ...}]}.
    """
    if isinstance(record, list):
        return record
    if _has_field(record, field) or not WRAPPER_KEYS & _arrays(record).keys():
        return [record]
    rows = []
    for name, array in _arrays(record).items():
        if name in WRAPPER_KEYS or any(_has_field(row, field) for row in array):
            rows += array
    return rows


def _refuse_titled_wrapper(record: Record, field: str) -> None:
    """A file that is just {"text": ..., "data": [...]} may be one document with its details, or many with a title."""
    if not _has_field(record.value, field):
        return
    for name, array in _arrays(record.value).items():
        if name in WRAPPER_KEYS and any(isinstance(row, str) or _has_field(row, field) for row in array):
            raise UserError(
                f"{record.where} has a field {field} of its own, and more texts under {name}. "
                "Remove or rename the one that is not to be imported."
            )


def _has_field(record: object, field: str) -> bool:
    return isinstance(record, dict) and any(name.lower() == field.lower() for name in record)


def _separated_rows(path: Path, field: str, cure: str) -> Rows:
    if not any(line.strip() for line in read_lines(path)):
        return
    table = csv_files.find_header(path, field)
    cure += " If that line is not the header, make the first line name the columns."
    name = _find_field(field, table.names, f"{path}, line {table.header_line}", cure)
    yield from csv_files.read_column(table, table.names.index(name))


def _parquet_rows(path: Path, field: str, cure: str) -> Rows:
    for where, record in _parquet_records(path, field, cure):
        yield where, next(iter(record.values()))


def _parquet_records(path: Path, field: str | None = None, cure: str = "") -> Rows:
    """Whole rows, or rows of the one `field`."""
    try:
        file = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)  # so that memory stays level
        columns = [_find_field(field, file.schema_arrow.names, str(path), cure)] if field else None
        row_number = 0
        for batch in file.iter_batches(batch_size=256, columns=columns):
            for record in batch.to_pylist():
                row_number += 1
                yield f"{path}, row {row_number}", record
    except (pa.ArrowInvalid, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not a whole parquet file ({error}). Write it again, with no outer zip.") from error


def _hub_rows(name: str, field: str) -> Rows:
    """Stream the data set hf:OWNER/NAME[:CONFIG[:SPLIT]]."""
    import datasets

    repository, _, rest = name.removeprefix(HUB).partition(":")
    config, _, rest = rest.partition(":")
    split, _, _ = rest.partition(":")
    try:
        rows = datasets.load_dataset(repository, config or None, split=split or "train", streaming=True)
        for row_number, row in enumerate(rows, start=1):
            where = f"{name}, row {row_number}"
            yield where, _field_of(row, field, where, FIELD_CURE)
    except UserError:
        raise
    except Exception as error:  # which types it raises depends on the client's HTTP library
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"Could not read {name}: {cause}\nCheck the connection, and {HUB}OWNER/NAME:CONFIG:SPLIT."
        ) from error
