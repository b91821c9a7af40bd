"""Conversations as tokens, with a loss mask that is 1 on what the assistant must learn to write."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypedDict

from nanochat.common.errors import UserError
from nanochat.data.tokenizer import Tokenizer

Message = dict[str, Any]  # as in JSON: a role, and a content that is text or, for the assistant, a list of Parts
ANY_CALL = re.compile(r"<<([^<>]+=[^<>=]*)>>")  # for a text in which << means nothing else
# In any other text a call is arithmetic or a count, with a number for its result. So `a << 1 == b >> 1` is not one.
# The lookahead keeps the time linear, however many times a text says ".count(".
CALCULATOR_CALL = re.compile(r"<<((?:[0-9 *+\-/%.,()]+|(?=[^<>=\n]*\.count\()[^<>=\n]*)=[0-9.,/e+\-]+)>>")
READER_VERSION = 2  # of how the user's files become conversations. A run must end under the rules that it began with.


class Part(TypedDict):
    """A piece of a reply."""

    type: str  # one of PART_FORMATS
    text: str


class Format(NamedTuple):
    """How a piece of text becomes tokens."""

    start: str | None  # the special token before it
    end: str | None  # and the one after it
    loss_mask: int  # of the text and both of those


USER_FORMAT = Format("user_start", "user_end", loss_mask=0)
PART_FORMATS = {
    "text": Format(None, None, loss_mask=1),
    "python": Format("python_start", "python_end", loss_mask=1),
    "python_output": Format("output_start", "output_end", loss_mask=0),  # the calculator writes it, not the model
}


class Conversations(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> list[Message]: ...


@dataclass(frozen=True)
class OwnConversations:
    """Those from the user's files, with what there is to say about how they were read."""

    conversations: Conversations
    notes: list[str]  # on what was skipped, for the command to print

    def __len__(self) -> int:
        return len(self.conversations)

    def __getitem__(self, index: int) -> list[Message]:
        return self.conversations[index]


def is_learned(message: Message) -> bool:
    """A reply of weight 0 is context only, like the user's messages."""
    return message["role"] == "assistant" and message.get("weight") != 0


def render(tokenizer: Tokenizer, messages: list[Message], max_tokens: int | None = 2048) -> tuple[list[int], list[int]]:
    """Return (tokens, loss mask), cut to `max_tokens`."""
    check(messages)
    tokens: list[int] = []
    loss_mask: list[int] = []

    def add(new_tokens: list[int], mask_value: int) -> None:
        tokens.extend(new_tokens)
        loss_mask.extend([mask_value] * len(new_tokens))

    add([tokenizer.bos], 0)
    for message in _without_system(messages):
        if message["role"] == "user":
            add(_encode(tokenizer, message["content"], USER_FORMAT), USER_FORMAT.loss_mask)
            continue
        add([tokenizer.special["assistant_start"]], 0)  # it ends the prompt, so the model never writes it
        weight = int(is_learned(message))
        for part in parts_of(message):
            part_format = PART_FORMATS[part["type"]]
            add(_encode(tokenizer, part["text"], part_format), weight * part_format.loss_mask)
        add([tokenizer.special["assistant_end"]], weight)
    return tokens[:max_tokens], loss_mask[:max_tokens]


def span_end_tokens(tokenizer: Tokenizer) -> list[int]:
    """Those after which the assistant stops writing: at the end of its reply, or to wait for the calculator."""
    return [tokenizer.special["assistant_end"], tokenizer.special["python_end"]]


def reply_prompt(tokenizer: Tokenizer, messages: list[Message]) -> list[int]:
    """The conversation, and the token that starts a reply. Never cut: its end is the question.

    If the last message is the assistant's, it is left open instead, so that the model goes on with it (a prefill).
    """
    tokens, _ = render(tokenizer, messages, max_tokens=None)
    if messages[-1]["role"] == "assistant":
        return tokens[:-1]
    return [*tokens, tokenizer.special["assistant_start"]]


def _without_system(messages: list[Message]) -> list[Message]:
    """A system message has no special tokens of its own, so it joins the first user message."""
    if messages[0]["role"] != "system":
        return messages
    system, user, *rest = messages
    return [{"role": "user", "content": f"{system['content']}\n\n{user['content']}"}, *rest]


def parts_of(message: Message) -> list[Part]:
    content = message["content"]
    return [Part(type="text", text=content)] if isinstance(content, str) else content


def _encode(tokenizer: Tokenizer, text: str, text_format: Format) -> list[int]:
    start = [tokenizer.special[text_format.start]] if text_format.start else []
    end = [tokenizer.special[text_format.end]] if text_format.end else []
    return start + tokenizer.encode(text) + end


def check(messages: Any) -> None:
    """Raise unless this is a conversation: perhaps a system message, and then the user and the assistant in turn."""
    if not isinstance(messages, list) or not all(_is_message(message) for message in messages):
        raise UserError("A conversation must be a list of messages, each with a role and a content.")
    has_system = bool(messages) and messages[0]["role"] == "system"
    turns = messages[1:] if has_system else messages
    if not turns:
        raise UserError("The conversation has no user message. Add one.")
    for index, message in enumerate(turns):
        expected = "user" if index % 2 == 0 else "assistant"
        if message["role"] != expected:
            raise UserError(
                f"Turn {index + 1} has role {message['role']!r}. Turns alternate, so it must be {expected}."
            )
    for message in messages:
        if not _has_valid_content(message):
            raise UserError(
                f"A {message['role']} message's content is not text. Give a string or, for the assistant, "
                f"a list of parts, each with a text and one of the types {', '.join(PART_FORMATS)}."
            )


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and "role" in message and "content" in message


def _has_valid_content(message: Message) -> bool:
    content = message["content"]
    if isinstance(content, list):
        return message["role"] == "assistant" and all(_is_part(part) for part in content)
    return isinstance(content, str)


def _is_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return isinstance(part.get("type"), str) and part["type"] in PART_FORMATS and isinstance(part.get("text"), str)


def split_calls(text: str, call: re.Pattern[str] = ANY_CALL) -> list[Part]:
    """Text in which each calculator call is written <<expression=result>>, as parts."""
    parts = []
    for index, piece in enumerate(call.split(text)):
        if index % 2 == 0:  # the pattern has one group, so text and calls alternate
            parts.append(Part(type="text", text=piece))
        else:
            expression, _, result = piece.rpartition("=")
            parts.append(Part(type="python", text=expression))
            parts.append(Part(type="python_output", text=result))
    return parts


def with_calls(message: Message) -> Message:
    """The message, with a reply's text split into parts at its calculator calls."""
    if message["role"] != "assistant":
        return message
    parts = []
    for part in parts_of(message):
        parts += split_calls(part["text"], CALCULATOR_CALL) if part["type"] == "text" else [part]
    return {**message, "content": parts}


def spelled(message: Message) -> str:
    """The content as one text, as a model's reply is shown: a call is <<expression=result>>, or <<expression>>."""
    text = ""
    for part in parts_of(message):
        if part["type"] == "python":
            text += f"<<{part['text']}>>"
        elif part["type"] == "python_output":
            text = f"{text.removesuffix('>>')}={part['text']}>>"
        else:
            text += part["text"]
    return text
