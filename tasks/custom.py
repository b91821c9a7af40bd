"""The user's own conversations: JSONL, JSON or parquet files, in any form that data/chat_formats.py reads."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from nanochat.common.errors import UserError
from nanochat.data import chat_formats, readers
from nanochat.data.conversation import Message, OwnConversations, is_learned, parts_of, with_calls
from tasks import holdout
from tasks.standard import Mixture

KINDS = (*readers.JSON, ".parquet")
PLACES_SHOWN = 5  # for each reason to skip

Requirement = Callable[[list[Message]], None]  # raises, with the reason, for a conversation that is of no use
Skipped = dict[str, list[str]]  # for each reason, where those conversations stand


class Entry(NamedTuple):
    messages: list[Message]  # with calculator calls as they were written: as parts, or spelled
    fields: chat_formats.Fields  # of its whole row


class Reading(NamedTuple):
    entries: list[Entry]
    notes: list[str]  # on what was skipped, for the command to print


def require_reply(messages: list[Message]) -> None:
    if not any(is_learned(message) for message in messages):
        raise UserError("The conversation has no reply to learn from. Add one, with a weight of 1 if it has any.")


def read(files: list[str], require: Requirement = require_reply) -> Reading:
    """The conversations that can be used. The others are skipped and counted, unless they are most of a file."""
    entries = []
    notes = []
    for file in files:
        usable, skipped = _read_file(Path(file), require)
        entries += usable
        n_skipped = sum(len(places) for places in skipped.values())
        count = f"{n_skipped} of the {n_skipped + len(usable)} conversations in {file}"
        if n_skipped > len(usable):
            raise UserError(f"{count} cannot be used:\n{_list_reasons(skipped, file)}")
        if n_skipped:
            notes.append(f"Skipped {count}:\n{_list_reasons(skipped, file)}")
    if not entries:
        raise UserError(f"There are no conversations in {', '.join(files)}. Add some.")
    return Reading(entries, notes)


def _rows(path: Path) -> Iterator[tuple[str, object]]:
    """Each conversation, after where it stands."""
    for _, group in itertools.groupby(readers.read_records(path), key=lambda record: record.top_index):
        records = list(group)  # one value, or the items of one array
        values = [record.value for record in records]
        if records[0].item and chat_formats.is_message_list(values):
            yield records[0].line, values
            continue
        for record in records:
            rows = chat_formats.rows_in(record.value)
            for number, row in enumerate(rows, start=1):
                yield f"{record.where} (item {number})" if len(rows) > 1 else record.where, row


def _read_file(path: Path, require: Requirement) -> tuple[list[Entry], Skipped]:
    if not path.is_file() or readers.kind(path) not in KINDS:
        raise UserError(f"{path} is not a .jsonl, .json or .parquet file. Check the path.")
    entries = []
    skipped: Skipped = defaultdict(list)
    for where, record in _rows(path):
        try:
            messages = chat_formats.read_record(record)
            require(messages)
        except UserError as reason:
            skipped[str(reason)].append(where)
        else:
            entries.append(Entry(messages, chat_formats.fields_of(record)))
    return entries, skipped


def _list_reasons(skipped: Skipped, file: str) -> str:
    lines = []
    for reason, places in skipped.items():
        shown = ", ".join(place.removeprefix(f"{Path(file)}, ") for place in places[:PLACES_SHOWN])
        if len(places) > PLACES_SHOWN:
            shown += f" and {len(places) - PLACES_SHOWN} more"
        lines.append(f"  {shown}: {reason}")
    return "\n".join(lines)


def sft_mixtures(files: list[str], validation_files: list[str] | None) -> tuple[OwnConversations, OwnConversations]:
    """(training, validation). Without validation files, some of the conversations are held out."""
    train = read(files)
    if validation_files:
        val = read(validation_files)
    else:
        conversations = [entry.messages for entry in train.entries]
        held_out = holdout.choose(conversations)
        val = Reading([entry for index, entry in enumerate(train.entries) if index in held_out], notes=[])
        train = Reading([entry for index, entry in enumerate(train.entries) if index not in held_out], train.notes)
    return _mixture(train), _mixture(val)


def _mixture(reading: Reading) -> OwnConversations:
    conversations = []
    for entry in reading.entries:
        conversations.append([with_calls(each) if _spells_a_call(each) else each for each in entry.messages])
    return OwnConversations(Mixture([conversations]), reading.notes)


def _spells_a_call(message: Message) -> bool:
    return parts_of(with_calls(message)) != parts_of(message)
