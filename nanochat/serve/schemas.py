"""What the bodies of all the POST endpoints have in common, and their limits."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, model_validator

from nanochat.data import chat_formats
from nanochat.data.conversation import Message, spelled
from nanochat.serve.fields import MESSAGE_BOOKKEEPING, check_fields
from nanochat.serve.refusals import Refusal, blaming

MAX_MESSAGES = 10_000
MAX_CHARS = 32000  # of the page's text to continue, or on one side of its gap
MAX_TOKENS = 4096  # of a response, whatever the context
MAX_STEPS_A_MASK = 8  # of a block. With refinement, each step may be a pass.
NO_LIMIT = -1  # as llama.cpp's and vLLM's clients write it, for max_tokens and top_k
Length = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Text = Annotated[str, Field(max_length=MAX_CHARS)]
Turn = dict[str, Any]  # a message in any form that data/chat_formats.py reads
Turns = Annotated[list[Turn], Field(fail_fast=True)]
MESSAGE_FIELDS = ("role", "content", "from", "value")
PART_FIELDS = ("type", "text")


class Body(BaseModel):
    """A JSON object that applies the fields which it declares. `fields.py` judges any other."""

    path: ClassVar[str] = ""  # to it, from the request's body

    @model_validator(mode="before")
    @classmethod
    def _check_other_fields(cls, given: object) -> object:
        if isinstance(given, dict):
            check_fields(given, cls.model_fields, path=cls.path)
        return given


class GenerationBody(Body):
    """None is the server's or the model's default. `Service` checks the fields that have no limit here."""

    model: str | None = None
    max_tokens: int | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=NO_LIMIT, le=200)] | None = None
    top_p: float | None = None
    seed: int | None = None  # by default a random one
    mode: str | None = None
    order: str | None = None
    block: int | None = None
    steps: Annotated[int, Field(ge=1)] | None = None
    refine: float | None = None
    threshold: float | None = None


SAMPLING_FIELDS = set(GenerationBody.model_fields) - {"model", "max_tokens", "min_tokens"}


def checked_messages(turns: list[Turn]) -> list[Message]:
    """Read as the trainer reads them. An empty system message, which front ends send for none, is left out."""
    if not 1 <= len(turns) <= MAX_MESSAGES:
        raise Refusal(f"There are {len(turns)} messages. Send from 1 to {MAX_MESSAGES}.", "messages", "invalid_value")
    messages = [_checked_message(turn, f"messages[{index}]") for index, turn in enumerate(turns)]
    if not any(spelled(message) for message in messages):
        raise Refusal("No message has any text. Send some.", "messages", "invalid_value")
    return [message for message in messages if message["role"] != "system" or message["content"]]


def _checked_message(turn: Turn, path: str) -> Message:
    """The role is read first and alone, so that a refusal can name the field at fault."""
    fields = chat_formats.fields_of(turn)
    with blaming(f"{path}.role"):
        chat_formats.read_turn({name: fields.get(name) for name in ("role", "from")})
    check_fields(fields, MESSAGE_FIELDS, MESSAGE_BOOKKEEPING, f"{path}.")
    with blaming(f"{path}.content"):
        message = chat_formats.read_turn(fields)
    if isinstance(fields.get("content"), list):
        for index, part in enumerate(fields["content"]):
            check_fields(chat_formats.fields_of(part), PART_FIELDS, MESSAGE_BOOKKEEPING, f"{path}.content[{index}].")
    return message
