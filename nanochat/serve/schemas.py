"""What the bodies of all the POST endpoints have in common, and their limits."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from nanochat.common.errors import UserError
from nanochat.data.chat_formats import read_message
from nanochat.data.conversation import Message, spelled

MAX_MESSAGES = 500
MAX_MESSAGE_CHARS = 8000
MAX_CHARS = 32000
MAX_TOKENS = 4096
Length = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Text = Annotated[str, Field(max_length=MAX_CHARS)]
Turn = dict[str, Any]  # a message in any form that data/chat_formats.py reads


class GenerationBody(BaseModel):
    """None is the server's or the model's default. `SamplingParams` checks the fields that have no limit here."""

    model: str | None = None
    max_tokens: Length | None = None
    min_tokens: Annotated[int, Field(ge=0, le=MAX_TOKENS)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=0, le=200)] | None = None
    top_p: float | None = None
    seed: int | None = None  # by default a random one
    mode: str | None = None
    order: str | None = None
    block: int | None = None
    steps: int | None = None
    refine: float | None = None


SAMPLING_FIELDS = set(GenerationBody.model_fields) - {"model", "max_tokens", "min_tokens"}


def checked_messages(turns: list[Turn]) -> list[Message]:
    """Read as the trainer reads them, and within the limits."""
    if not 1 <= len(turns) <= MAX_MESSAGES:
        raise UserError(f"There are {len(turns)} messages. Send from 1 to {MAX_MESSAGES}.")
    messages = [read_message(turn) for turn in turns]
    lengths = [len(spelled(message)) for message in messages]
    if sum(lengths) > MAX_CHARS:
        raise UserError(f"The messages have {sum(lengths)} characters in all. The limit is {MAX_CHARS}.")
    for number, length in enumerate(lengths, 1):
        if not 1 <= length <= MAX_MESSAGE_CHARS:
            raise UserError(f"Message {number} has {length} characters. Send from 1 to {MAX_MESSAGE_CHARS}.")
    return messages
