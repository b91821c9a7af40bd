"""Conversations as tokens, with a mask that is 1 on what the assistant must learn to write."""

from typing import Any

from nanochat.data.tokenizer import Tokenizer
from nanochat.errors import UserError

Message = dict[str, Any]  # role, and content: text, or for the assistant a list of {type, text}

# Part type -> the special tokens around it, and its mask. The calculator writes outputs, not the model.
PARTS = {
    "text": ((), (), 1),
    "python": (("python_start",), ("python_end",), 1),
    "python_output": (("output_start",), ("output_end",), 0),
}


def render(tokenizer: Tokenizer, messages: list[Message], max_tokens: int | None = 2048) -> tuple[list[int], list[int]]:
    """Return (tokens, mask), cut to `max_tokens`."""
    tokens, mask = [tokenizer.bos], [0]

    def add(before: tuple[str, ...], text: str, after: tuple[str, ...], learned: int) -> None:
        piece = [*map(tokenizer.special.__getitem__, before), *tokenizer.encode(text)]
        piece += map(tokenizer.special.__getitem__, after)
        tokens.extend(piece)
        mask.extend([learned] * len(piece))

    for message in _turns(messages):
        content = message["content"]
        if message["role"] == "user":
            add(("user_start",), content, ("user_end",), 0)
            continue
        add(("assistant_start",), "", (), 0)
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if part["type"] not in PARTS:
                raise UserError(f"A reply has a part of type {part['type']!r}. Use one of: {', '.join(PARTS)}.")
            before, after, learned = PARTS[part["type"]]
            add(before, part["text"], after, learned)
        add((), "", ("assistant_end",), 1)
    return tokens[:max_tokens], mask[:max_tokens]


def completion_prompt(tokenizer: Tokenizer, messages: list[Message]) -> list[int]:
    """The conversation up to where its last reply starts. Never cut: its end is the question."""
    if not messages or messages[-1]["role"] != "assistant":
        raise UserError("A conversation to complete must end with the assistant's reply. Add one.")
    tokens, _ = render(tokenizer, messages[:-1], max_tokens=None)
    return [*tokens, tokenizer.special["assistant_start"]]


def _turns(messages: list[Message]) -> list[Message]:
    """Check that turns alternate, and fold a leading system text into the first one."""
    system = messages[:1] if messages and messages[0]["role"] == "system" else []
    turns = messages[len(system) :]
    if not turns:
        raise UserError("A conversation has no user message. Add one.")
    for index, message in enumerate(turns):
        expected = ("user", "assistant")[index % 2]
        if message["role"] != expected:
            raise UserError(
                f"Turn {index + 1} has role {message['role']!r}. Turns alternate, so it must be {expected}."
            )
    if not all(isinstance(message["content"], str) for message in system + turns[::2]):
        raise UserError("A system or user message has parts. Give its content as one string.")
    return [{"role": "user", "content": "\n\n".join(m["content"] for m in [*system, turns[0]])}, *turns[1:]]
