"""The user's conversations as version 1 of the reader made them, for a fine-tuning run that began under it.

It took each row's `messages` as they stood, and heeded only their roles and contents. It skipped nothing, and never
took <<1+1=2>> for a calculator call. A run began only if all rows were valid, and its files cannot have changed since.
"""

from pathlib import Path
from typing import Any

from nanochat.data import readers
from nanochat.data.chat_formats import fields_of
from nanochat.data.conversation import Message, Part
from tasks import holdout
from tasks.standard import Mixture


def sft_mixtures(files: list[str], validation_files: list[str] | None) -> tuple[Mixture, Mixture]:
    """(training, validation). Without validation files, 5% of the opening questions are held out."""
    conversations = _read(files)
    if validation_files:
        return Mixture([conversations]), Mixture([_read(validation_files)])
    held_out = holdout.by_first_question(conversations)
    train = [messages for index, messages in enumerate(conversations) if index not in held_out]
    val = [messages for index, messages in enumerate(conversations) if index in held_out]
    return Mixture([train]), Mixture([val])


def _read(files: list[str]) -> list[list[Message]]:
    conversations = []
    for file in files:
        for _, turns in readers.read_rows(Path(file), "messages", "Restore the file that this run began with."):
            conversations.append([_message(turn) for turn in turns])
    return conversations


def _message(turn: Any) -> Message:
    fields = fields_of(turn)
    content = fields["content"]
    if isinstance(content, list):
        content = [Part(type=part["type"].lower(), text=part["text"]) for part in map(fields_of, content)]
    return {"role": fields["role"].lower(), "content": content}
