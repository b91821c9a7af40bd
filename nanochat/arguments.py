"""Checks of what a program passes to the Python API, or a user to lm-evaluation-harness.

Flags and HTTP bodies are typed by their parsers. These values are not, so each function here returns its value as a
plain type, or raises a UserError that names the argument. `SamplingParams` then checks the ranges.
"""

import numbers
import os
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn, TypeGuard

import torch

from nanochat.common.errors import UserError, suggest
from nanochat.common.runtime import choose_device_type
from nanochat.data import chat_formats, conversation
from nanochat.data.conversation import Message

LARGEST_NUMBER = 2**64  # Python's integers have no end, and one that is far larger cannot even be printed
MOST_TOKENS = 2**16  # of one output. A KV cache has room for them all from the start.


def refuse(name: str, value: object, wanted: str) -> NoReturn:
    is_simple = value is None or isinstance(value, str | float | bool)
    shown = reprlib.repr(value) if is_simple else f"of type {type(value).__name__}"
    raise UserError(f"{name} is {shown}. Give {wanted}.")


def refuse_unknown(options: Mapping[str, object], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            raise UserError(f"There is no option {reprlib.repr(name)}. {suggest(str(name), known)}")


def is_list(value: object) -> TypeGuard[Sequence[object]]:
    """A list, a tuple or a data set's column. Strings and bytes are sequences too, but hold one text."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview)


# Single values


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse(name, value, "a string")
    # The tokenizer would put another character in its place, and so read another text than the one that was given.
    surrogate = re.search("[\ud800-\udfff]", value)
    if surrogate:
        raise UserError(
            f"{name} has a lone surrogate at index {surrogate.start()}, which is no character. "
            "Decode its bytes with their right encoding, or with errors='replace'."
        )
    return value


def path(name: str, value: object) -> str:
    """A file, a folder or a model's name. Here a lone surrogate is Python's spelling of a byte that is not UTF-8."""
    spelled = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(spelled, str) or not re.fullmatch("[^\0\ud800-\udc7f\udd00-\udfff]+", spelled):
        refuse(name, spelled, "a name or a path")
    return spelled


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse(name, value, "True or False")
    return value


def number(name: str, value: object) -> float:
    """numpy's numbers count. True and False do not."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        refuse(name, value, "a number")
    if value <= -LARGEST_NUMBER or not value < LARGEST_NUMBER:  # NaN is not below it either
        raise UserError(f"{name} is too large, or NaN. Give an ordinary number.")
    return float(value)


def integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        refuse(name, value, "an integer")
    number(name, int(value))
    return int(value)


def count(name: str, value: object) -> int:
    """Of tokens, or of the texts in a batch."""
    amount = integer(name, value)
    if not 1 <= amount <= MOST_TOKENS:
        raise UserError(f"{name} is {amount}. Ask for 1 or more, and at most {MOST_TOKENS}.")
    return amount


def device(name: str, value: object) -> torch.device:
    """The one that it names, if this machine has it. "" is the first of cuda, mps and cpu that it has."""
    spelled = str(value) if isinstance(value, torch.device) else text(name, value)
    match = re.fullmatch(r"|cpu|mps|cuda(?::(0|[1-9][0-9]{0,2}))?", spelled)
    if not match:
        refuse(name, spelled, "cpu, mps, cuda or a card such as cuda:1")
    wanted_type = spelled.partition(":")[0]
    is_missing = {"cuda": not torch.cuda.device_count(), "mps": not torch.mps.is_available()}
    if is_missing.get(wanted_type):
        raise UserError(f"{name} is {spelled}, and torch finds no such device here. Leave it out, or give cpu.")
    device_type = choose_device_type(wanted_type, world_size=1)
    if match[1] is None:
        return torch.device(device_type)
    last_card = torch.cuda.device_count() - 1
    if int(match[1]) > last_card:
        raise UserError(f"{name} is {spelled}, and this machine's last card is cuda:{last_card}. Give one that it has.")
    return torch.device(spelled)


# Lists


def texts(name: str, value: object) -> list[str]:
    """One string, or a list of at least one."""
    if isinstance(value, str):
        return [text(name, value)]
    if not is_list(value):
        refuse(name, value, "a string or a list of strings")
    if not value:
        raise UserError(f"{name} is an empty list. Give at least one text.")
    return [text(f"{name}[{index}]", item) for index, item in enumerate(value)]


def stop_texts(name: str, value: object) -> list[str]:
    """The same, but there may be none."""
    if value is None or (is_list(value) and not value):
        return []
    return texts(name, value)


def messages(name: str, value: object) -> list[Message]:
    """One conversation. A string is the user's only message."""
    if isinstance(value, str):
        return [{"role": "user", "content": text(name, value)}]
    if not is_list(value):
        refuse(name, value, "a string, or a list of messages that each have a role and a content")
    if not value:
        raise UserError(f"{name} is an empty list. Give at least the user's message.")
    return [_message(f"{name}[{index}]", item) for index, item in enumerate(value)]


def _message(name: str, value: object) -> Message:
    """Stricter than the server: in a program, a content that is missing or a number is a slip."""
    if not isinstance(value, dict):
        refuse(name, value, "a dict with a role and a content")
    if not isinstance(value.get("content"), str | list):
        refuse(f"The content of {name}", value.get("content"), "a string")
    message = chat_formats.read_turn(value)
    text(f"The content of {name}", conversation.spelled(message))
    return message


# How to decode

SAMPLING_CHECKS = {
    "temperature": number,
    "top_k": integer,
    "top_p": number,
    "seed": integer,
    "mode": text,
    "order": text,
    "block": integer,
    "steps": integer,
    "refine": number,
    "threshold": number,
}


def sampling_options(options: Mapping[str, object]) -> dict[str, Any]:
    """Those among the options that `Engine.sampling` takes. None is no value, here as there."""
    given = {name: value for name, value in options.items() if value is not None}
    return {name: check(name, given[name]) for name, check in SAMPLING_CHECKS.items() if name in given}
