"""The forms in which people write conversations, read into the one that `conversation.render` takes.

Training, evaluation and the server all read through here. A message comes out with a role of system, user or
assistant, and a content. A reply that is context only, and is not to be learned, also has "weight": 0.

A file's row must be a whole conversation, since the model will learn from it. A history, which the model only replies
to, may be irregular: `read_history` and `alternating` mend it. Both give the same tokens for a regular one.
"""

from collections.abc import Sequence
from typing import Any

from nanochat.common.errors import UserError
from nanochat.data import conversation
from nanochat.data.conversation import PART_FORMATS, Message, Part
from nanochat.data.json_files import WRAPPER_KEYS

Fields = dict[str, Any]  # of a JSON object
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
}
LIST_FIELDS = ("messages", "conversations", "conversation")  # OpenAI's name, and ShareGPT's two
SEPARATOR = "\n\n"  # between texts that become one message


def fields_of(value: object) -> Fields:
    """An object's fields, named in lower case. Null counts as absent, since parquet gives each row every column."""
    if not isinstance(value, dict):
        return {}
    return {str(name).lower(): item for name, item in value.items() if item is not None}


# Rows of a file


def rows_in(record: object) -> list[object]:
    """The conversations in an array of them, or in a wrapper such as {"data": [...]}. Else the record is one."""
    if isinstance(record, list):
        return record if record and not is_message_list(record) else [record]
    if _is_row(record):
        return [record]
    arrays = [value for name, value in fields_of(record).items() if name in WRAPPER_KEYS and isinstance(value, list)]
    return [row for array in arrays for row in array] or [record]


def is_message_list(items: list[object]) -> bool:
    """Whether an array is one conversation, and not many. A damaged item does not change which it is."""
    has_speaker = any("role" in fields_of(item) or "from" in fields_of(item) for item in items)
    return has_speaker and not any(_is_row(item) for item in items)


def _is_row(value: object) -> bool:
    """Whether it has the look of a conversation, and not that of one message."""
    return isinstance(value, list) or any(name in fields_of(value) for name in (*LIST_FIELDS, "instruction", "prompt"))


def read_record(record: object) -> list[Message]:
    """One row of a file, as a conversation whose turns alternate. Raises with the reason if it is not one."""
    fields = fields_of(record)
    messages = read_messages(record if isinstance(record, list) else _turns(fields))
    if fields.get("system") and messages and messages[0]["role"] != "system":
        messages.insert(0, read_message({"role": "system", "content": fields["system"]}))
    conversation.check(messages)
    return messages


def _turns(fields: Fields) -> object:
    for name in LIST_FIELDS:
        is_id = name == "conversation" and not isinstance(fields.get(name), list)
        if name in fields and not is_id:
            return fields[name]
    if "instruction" in fields and "output" in fields:
        return _alpaca_turns(fields)
    if "prompt" in fields and "completion" in fields:
        return _completion_turns(fields["prompt"], fields["completion"])
    raise UserError(
        f"The row has no conversation. Its fields are: {', '.join(fields)[:200] or 'none'}. "
        "Give messages, conversations, instruction and output, or prompt and completion."
    )


def _alpaca_turns(fields: Fields) -> list[Fields]:
    """The input follows the instruction. Earlier turns are in `history`, as [question, reply] pairs."""
    history = fields.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError("The history is not a list of [question, reply] pairs. Make it one.")
    texts = [_text(fields["instruction"]), _text(fields.get("input", ""))]
    last_question = SEPARATOR.join(text for text in texts if text)
    turns = []
    for question, reply in [*history, (last_question, fields["output"])]:
        turns.append({"role": "user", "content": question})
        turns.append({"role": "assistant", "content": reply})
    return turns


def _completion_turns(prompt: object, completion: object) -> list[object]:
    """Each is a text or, as in TRL, a list of messages. Only the completion is learned."""
    context = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    replies = completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}]
    return [fields_of(turn) | {"weight": 0} for turn in context] + replies


# Messages


def read_messages(turns: object) -> list[Message]:
    """Neighbours of one role are joined, since the models know only alternating turns."""
    return _join_neighbours([read_message(turn) for turn in _as_list(turns)])


def _as_list(turns: object) -> Sequence[object]:
    if isinstance(turns, str) or not isinstance(turns, Sequence):
        raise UserError("A conversation must be a list of messages, each with a role and a content.")
    return turns


def _join_neighbours(unjoined: list[Message]) -> list[Message]:
    messages: list[Message] = []
    for message in unjoined:
        if messages and messages[-1]["role"] == message["role"]:
            messages[-1] = _join(messages[-1], message)
        else:
            messages.append(message)
    return messages


def read_message(turn: object) -> Message:
    """With OpenAI's role and content, or ShareGPT's from and value."""
    fields = fields_of(turn)
    if fields.get("tool_calls") or fields.get("function_call"):
        raise UserError("A reply calls a tool, and the calculator is the only one. Leave that reply out.")
    speaker = fields.get("role", fields.get("from"))
    content = fields.get("content", fields.get("value"))
    if not isinstance(speaker, str) or content is None:
        raise UserError("A message lacks a role or a content. Give both.")
    role = ROLES.get(speaker.strip().lower())
    if role is None:
        raise UserError(f"A message has the role {speaker[:40]!r}. Use system, user or assistant.")
    if role != "assistant":
        return {"role": role, "content": _text(content)}

    reply: Message = {"role": role, "content": _parts(content) if isinstance(content, list) else _text(content)}
    weight = fields.get("weight", 1)
    if weight not in (0, 1, "0", "1"):
        raise UserError("A reply's weight is neither 0 nor 1. Give 0 for context only, or 1 to learn it.")
    if weight in (0, "0"):
        reply["weight"] = 0
    return reply


def _text(content: object) -> str:
    """A string, a whole number such as a sum's answer, or OpenAI's list of text parts."""
    if isinstance(content, str) or type(content) is int:
        return str(content)
    if not isinstance(content, list):
        raise UserError("A message's content is not text. Give a string.")
    return "".join(part["text"] for part in _parts(content, kinds=("text",)))


def _parts(content: list[object], kinds: Sequence[str] = tuple(PART_FORMATS)) -> list[Part]:
    parts = []
    for item in content:
        fields = fields_of(item)
        kind = str(fields.get("type")).strip().lower()
        if kind not in kinds:
            raise UserError(
                f"A message's content is not text: it has a part of type {kind[:40]!r}. "
                f"The models read only text, so leave out any part whose type is not {' or '.join(kinds)}."
            )
        if not isinstance(fields.get("text"), str):
            raise UserError(f"A message has a part of type {kind!r} without a text. Give it one.")
        parts.append(Part(type=kind, text=fields["text"]))
    return parts


def _join(first: Message, second: Message) -> Message:
    if first.get("weight") != second.get("weight"):
        raise UserError("Two replies in a row have different weights. Put a user message between them.")
    if isinstance(first["content"], str) and isinstance(second["content"], str):
        return first | {"content": first["content"] + SEPARATOR + second["content"]}
    between = Part(type="text", text=SEPARATOR)
    return first | {"content": [*conversation.parts_of(first), between, *conversation.parts_of(second)]}


# Histories


def read_history(turns: object) -> list[Message]:
    """One message for each turn, in any order of roles."""
    messages = [read_turn(turn) for turn in _as_list(turns)]
    if not messages:
        raise UserError("The conversation has no message. Add one.")
    return messages


def read_turn(turn: object) -> Message:
    """A message of a history. It may lack a content, as a reply that failed does, and its weight means nothing."""
    return read_message({"value": ""} | fields_of(turn) | {"weight": 1})


def split_system(history: list[Message]) -> tuple[list[Message], list[Message]]:
    """(the opening system messages, the turns after them). The last message is always a turn."""
    n_system = 0
    while n_system < len(history) - 1 and history[n_system]["role"] == "system":
        n_system += 1
    return history[:n_system], history[n_system:]


def alternating(system: list[Message], turns: list[Message]) -> list[Message]:
    """A conversation that `conversation.render` takes, with all the text in its order.

    The models know no system message among the turns, so the user says it. A greeting answers an empty question.
    """
    turns = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns]
    if turns[0]["role"] == "assistant":
        turns.insert(0, {"role": "user", "content": ""})
    return _join_neighbours(system + turns)
