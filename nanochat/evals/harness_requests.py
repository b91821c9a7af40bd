"""What lm-evaluation-harness asks for, read into this project's terms: conversations, and how to generate."""

import json
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from lm_eval.utils import warning_once

from nanochat import arguments
from nanochat.common.errors import UserError
from nanochat.data import chat_formats, conversation
from nanochat.data.conversation import Message

logger = logging.getLogger("lm_eval.nanochat")  # under the harness's own, whose level and format it takes

# Conversations
#
# The harness wants a chat template to give a string, which it hands back as the context of a request. Spelling out
# the special tokens would let a task's text forge them. So the string is MARK, the messages as JSON, and the text that
# the reply starts with.

MARK = "<|nanochat conversation|>"
TEMPLATE = MARK + "{{ messages | tojson }}"  # as the results record it


class Chat(NamedTuple):
    messages: list[Message]  # up to the user's last
    reply_start: str  # a task's gen_prefix


def spell_chat(history: list[Message], add_generation_prompt: bool) -> str:
    """Without a generation prompt, the last message is the assistant's, and is to be continued."""
    if add_generation_prompt:
        return MARK + json.dumps(history, ensure_ascii=False)
    return spell_chat(history[:-1], add_generation_prompt=True) + history[-1]["content"]


def read_chat(context: str) -> Chat:
    """A context that went through no template is the user's only message."""
    if not context.startswith(MARK):
        return Chat([{"role": "user", "content": context}], "")
    history, end = json.JSONDecoder().raw_decode(context, len(MARK))
    system, turns = chat_formats.split_system(chat_formats.read_history(history))
    messages = [conversation.with_calls(message) for message in chat_formats.alternating(system, turns)]
    return Chat(messages, context[end:])


# Generation

DEFAULT_MAX_TOKENS = 256
MAX_TOKENS_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
MIN_TOKENS_NAMES = ("min_tokens", "min_new_tokens")
NEUTRAL_VALUES = {"num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1}  # which change nothing
GENERATION_KWARGS = (
    *arguments.SAMPLING_CHECKS,
    *MAX_TOKENS_NAMES,
    *MIN_TOKENS_NAMES,
    *NEUTRAL_VALUES,
    "until",
    "do_sample",
)
TASKS_OWN_OPTIONS = ("temperature", "top_k", "top_p")  # task files set these, so --model_args may override them


class GenerationSettings(NamedTuple):
    options: dict[str, Any]  # for `Engine.sampling`
    max_tokens: int
    min_tokens: int | None
    stop_texts: list[str]

    @property
    def is_sampled(self) -> bool:
        return self.options["temperature"] > 0


def read_generation_kwargs(
    kwargs: Mapping[str, object], model_options: dict[str, Any], default_max_tokens: int
) -> GenerationSettings:
    """A task's generation_kwargs, to which the harness has added --gen_kwargs. Each is applied or refused."""
    given = {name: value for name, value in kwargs.items() if value is not None}
    if "max_length" in given:
        raise UserError("max_length is not a generation option here. Give max_gen_toks, or put it in --model_args.")
    arguments.refuse_unknown(given, GENERATION_KWARGS)
    for name, neutral in NEUTRAL_VALUES.items():
        if arguments.number(name, given.get(name, neutral)) != neutral:
            raise UserError(f"{name}={given[name]} is not supported. Pass --gen_kwargs {name}={neutral}.")

    options = arguments.sampling_options(given)
    for name, value in model_options.items():
        if name not in TASKS_OWN_OPTIONS and options.get(name, value) != value:
            raise UserError(f"{name} is {value} in --model_args and {options[name]} in --gen_kwargs. Drop one of them.")
    if "temperature" not in model_options:
        options["temperature"] = _temperature(given.get("do_sample"), options.get("temperature"))

    # --gen_kwargs comes after the task's own, so of several names for one limit, the last is the user's.
    max_tokens = default_max_tokens
    min_tokens = None
    for name, value in given.items():
        if name in MAX_TOKENS_NAMES:
            max_tokens = arguments.count(name, value)
        elif name in MIN_TOKENS_NAMES:
            min_tokens = arguments.integer(name, value)
    stop_texts = arguments.stop_texts("until", given.get("until", []))
    return GenerationSettings(options | model_options, max_tokens, min_tokens, stop_texts)


def _temperature(do_sample: object, temperature: float | None) -> float:
    """By the rules of the harness's Hugging Face model."""
    if do_sample is None:
        return temperature or 0.0
    if not arguments.flag("do_sample", do_sample):
        if temperature:
            warning_once(logger, f"do_sample is False, so decoding is greedy, and not at temperature {temperature}.")
        return 0.0
    if temperature == 0:
        raise UserError("do_sample is True, and the temperature is 0. Pass --gen_kwargs do_sample=True,temperature=1.")
    return 1.0 if temperature is None else temperature
