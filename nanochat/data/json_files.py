"""The records of a JSON or JSONL file, as a stream: values that follow one another, and the items of arrays."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from nanochat.common.errors import UserError
from nanochat.data.text_files import WrongKind, read_lines

READ_CHARS = 2**16
LONGEST_INTEGER = 640  # digits. Python may refuse to convert more.
# An object with an array under one of these wraps rows, and is not one itself.
WRAPPER_KEYS = {"data", "rows", "records", "items", "documents", "examples", "texts", "train", "validation", "test"}
NOT_BLANK = re.compile(r"\S")


class Record(NamedTuple):
    line: str  # the file and the line, for messages
    value: object
    top_index: int  # which of the file's top-level values it is, or is an item of
    item: int = 0  # its place in that array, counted from 1. 0 if it is in none.

    @property
    def where(self) -> str:
        return f"{self.line} (item {self.item})" if self.item else self.line


def read_json(path: Path) -> Iterator[Record]:
    """Neither the file's extension nor its line breaks matter. An array comes item by item, since it may be huge."""
    source = _Source(path)
    top_index = 0
    while source.peek():
        if source.peek() == "[":
            yield from _items(source, top_index)
        else:
            yield Record(source.where(), source.value(), top_index)
        top_index += 1


def _items(source: "_Source", top_index: int) -> Iterator[Record]:
    """Of the array that starts here. An empty one is a record itself, so that it can be counted."""
    start = source.where()
    source.advance(source.position + 1)
    n_items = 0
    while source.peek() != "]":
        n_items += 1
        yield Record(source.where(), source.value(), top_index, n_items)
        if source.peek() == ",":
            source.advance(source.position + 1)
        elif source.peek() != "]":
            raise source.error("Expecting ',' or ']'")
    source.advance(source.position + 1)
    if not n_items:
        yield Record(start, [], top_index)


def _integer(digits: str) -> int | Decimal:
    return int(digits) if len(digits) <= LONGEST_INTEGER else Decimal(digits)


class _Source:
    """A window on a file's text. It grows until it holds the next value, and forgets what has been read."""

    def __init__(self, path: Path):
        self.path = path
        self.lines = read_lines(path, READ_CHARS)
        self.decoder = json.JSONDecoder(parse_int=_integer)
        self.text = ""
        self.position = 0
        self.line_number = 1  # at `position`

    def where(self) -> str:
        return f"{self.path}, line {self.line_number}"

    def error(self, cause: str) -> UserError:
        return WrongKind(
            f"{self.where()} is not JSON ({cause}). "
            "Write one object a line, or an array of objects, with no comments, code fences or spare commas."
        )

    def advance(self, position: int) -> None:
        self.line_number += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """Skip white space, and return the next character. It is "" at the end of the file."""
        while True:
            match = NOT_BLANK.search(self.text, self.position)
            if match:
                self.advance(match.start())
                return match.group()
            if not self._read_more():
                return ""

    def value(self) -> object:
        """The value that starts here."""
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
            except RecursionError as error:
                raise WrongKind(f"{self.where()} is nested too deeply to read. Flatten it, or remove it.") from error
            except json.JSONDecodeError as error:
                # No token spans lines, so only a fault on the window's last line can be due to the window's end.
                may_be_cut_off = "\n" not in self.text[error.pos :]
                n_lines = self.text.count("\n", self.position, error.pos)
                cause = f"{error.msg}, on line {self.line_number + n_lines}" if n_lines else error.msg
                if not may_be_cut_off or not self._read_more():
                    raise self.error(cause) from error
            else:
                self.advance(end)
                return value

    def _read_more(self) -> bool:
        """At least double the window, so that a long value is parsed only a few times. False at the file's end."""
        unread = self.text[self.position :]
        added = []
        n_added = 0
        for line in self.lines:
            added.append(line)
            n_added += len(line)
            if n_added > len(unread):
                break
        self.text = unread + "".join(added)
        self.position = 0
        return n_added > 0
