"""One column of a CSV or TSV file. Python's strict reader parses, so a row that does not fit is never dropped.

Nothing is inferred from statistics of the rows, which prose misleads. The header is the line that names the wanted
field, and the separator is the one that makes it do so.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from nanochat.common.errors import UserError
from nanochat.data.text_files import read_lines

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
NO_SEPARATOR = "\0"  # for a single column: no text has this character
MAX_TITLE_LINES = 20
MAX_HEADER_CHARS = 2**16
CODE_FENCE = "```"  # which ends a table that was copied from Markdown


@dataclass(frozen=True)
class Table:
    path: Path
    header_line: int  # counted from 1
    names: list[str]
    separator: str
    is_padded: bool  # whether a space follows each separator
    is_quoted: bool = True

    @property
    def width(self) -> int:
        return sum(1 for name in self.names if name)

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        """Each row below the header, after where it stands. One that does not fit the header is an error."""
        lines = itertools.islice(read_lines(self.path), self.header_line, None)
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self.is_padded,
            strict=True,
        )
        separators = SEPARATORS.get(self.separator, "separators")
        advice = f"Quote any text that has {separators}, quotes or line breaks, and double the quotes in it."
        n_columns = len(self.names)
        try:
            for row in reader:
                where = f"{self.path}, line {self.header_line + reader.line_num}"
                cells = [cell.strip() for cell in row]
                is_header_again = n_columns > 1 and cells == self.names
                if not any(cells) or is_header_again or cells == [CODE_FENCE]:
                    continue
                if n_columns > 1 and sorted(cells) == sorted(self.names):
                    raise UserError(f"{where} is the header again, in another order. Split the file there.")
                if len(cells) < n_columns or any(cells[n_columns:]):
                    raise UserError(f"{where} has {len(row)} column(s), and the header {n_columns}. {advice}")
                yield where, row
        except csv.Error as error:
            raise UserError(f"{self.path}, line {self.header_line + reader.line_num}: {error}. {advice}") from error


def find_header(path: Path, field: str) -> Table:
    """The first that names `field`, below any titles. If none does, the likeliest, for a message to list."""
    csv.field_size_limit(2**31 - 1)
    tables = list(_possible_headers(path))
    named = []
    for table in tables:
        above = (line for line in tables if line.header_line < table.header_line)
        if field.lower() in map(str.lower, table.names) and all(_is_title(line, table) for line in above):
            named.append(table)
    if named:
        return max(named, key=lambda table: any(table.names[1:]))  # a lone "Text" above several columns is their title
    blank = Table(path, 1, [], NO_SEPARATOR, is_padded=False)
    return max(tables, key=lambda table: table.width > 1 and not table.is_padded, default=blank)


def _possible_headers(path: Path) -> Iterator[Table]:
    """Each of the first lines that has text, split at each separator that it has, and then whole."""
    lines = [line[:MAX_HEADER_CHARS] for line in itertools.islice(read_lines(path), MAX_TITLE_LINES)]
    for n_titles, separator in itertools.product(range(len(lines)), [*SEPARATORS, NO_SEPARATOR]):
        as_typed = next(csv.reader(lines[n_titles:], delimiter=separator))
        is_padded = len(as_typed) > 1 and all(cell.startswith(" ") for cell in as_typed[1:] if cell)
        reader = csv.reader(lines[n_titles:], delimiter=separator, skipinitialspace=True)
        names = [cell.strip() for cell in next(reader)]  # a quoted name may span lines
        if any(names) and (len(names) > 1 or separator == NO_SEPARATOR):
            yield Table(path, n_titles + reader.line_num, names, separator, is_padded)


def _is_title(line: Table, header: Table) -> bool:
    """If it is not, `line` is the real header, and `header` is a row that happens to hold the field's name."""
    is_prose = line.is_padded and not header.is_padded  # as in "Stories, January 2024"
    return line.width == 1 or line.width < header.width or is_prose


def read_column(table: Table, column: int) -> Iterator[tuple[str, str]]:
    """Each cell, after where it stands."""
    padded_quote = re.compile(re.escape(table.separator) + ' +"(?!")')  # as in `1, "a"`. Within a cell it is doubled.
    if any(padded_quote.search(line) for line in read_lines(table.path)):
        table = replace(table, is_padded=True)
    if not _is_quoted(table, column):
        table = replace(table, is_quoted=False)
    return ((where, row[column]) for where, row in table.rows())


def _is_quoted(table: Table, column: int) -> bool:
    """CSV always is. Spreadsheets quote TSV too, but most programs do not, so its rows must show which it is."""
    is_single_tsv_column = table.separator == NO_SEPARATOR and ".tsv" in table.path.name.lower()
    if is_single_tsv_column:  # any text fits one column unquoted, so that would show nothing
        return _count_rows(table) > 0
    if table.separator != "\t":
        return True
    n_quoted_rows = _count_rows(table)
    if _count_rows(replace(table, is_quoted=False)) <= n_quoted_rows:
        return True
    if not n_quoted_rows:
        return False
    # Both readings fit. Quotes in another column must not swallow texts, but those around a text are ambiguous.
    for where, row in table.rows():
        if "\n" in row[column]:
            raise UserError(f"{where} ends a quoted text that may also be several rows. Save the file as CSV or JSONL.")
    return False


def _count_rows(table: Table) -> int:
    """0 if any does not fit."""
    try:
        return sum(1 for _ in table.rows())
    except UserError:
        return 0
