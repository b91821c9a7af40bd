"""Every mistake in the Python API's arguments is a UserError, which the call itself raises."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import random_model
from sentence_models import WORDS

import nanochat
from nanochat import arguments
from nanochat.api import Model
from nanochat.engine import Engine

USER = {"role": "user", "content": "Mia"}
# No argument takes any of these.
JUNK = [math.nan, math.inf, -math.inf, b"Mia", bytearray(b"a"), 1j, {}, {"Mia"}, object(), len, 10**5000, "a\ud800"]
JUNK += [[None], [b"Mia"], ["Mia", 1], [[]], ["\udfff"], np.zeros(2), np.array(["a", "b"]), torch.ones(2), iter("ab")]
NOT_TEXT = [None, True, 1, 0.5]
NOT_NUMBER = [True, False, np.True_, "1", "", [], [1]]
NOT_COUNT = [*NOT_NUMBER, 0, -1, 2.0, 2**40]
NOT_MESSAGES = [*NOT_TEXT, [], USER, [{}], [USER, None], [USER, "Mia"], ["Mia", USER], [[USER], []], [[[USER]]]]
NOT_MESSAGES += [[USER | {"content": content}] for content in (None, True, b"a", math.nan, "\ud800", [1], {}, 10**5000)]
NOT_MESSAGES += [[USER | {"role": role}] for role in (None, 1, "pirate", [])]
TOO_LONG = "Mia " * 100

# For each argument, some right values and its own wrong ones.
DECODING = {
    "temperature": ([None, 0, 1, np.float32(0.5)], [*NOT_NUMBER, -1, 101]),
    "top_k": ([None, 0, np.int64(3), 10**9], [*NOT_NUMBER, -1, 1.5]),
    "top_p": ([None, 0, 0.5, 1], [*NOT_NUMBER, 1.5]),
    "seed": ([None, -1, 2**64 - 1, np.uint8(1)], [*NOT_NUMBER, 0.5, 2**64, -(2**63) - 1]),
    "max_tokens": ([2, np.int32(3)], [*NOT_COUNT, None]),
    "min_tokens": ([None, 0, 2], [*NOT_NUMBER, -1, 1.0, 99]),
    "order": ([None, "ancestral"], [True, 1, 0.5, "", "best", ["ancestral"]]),
    "steps": ([None, 1, 2], NOT_COUNT),
    "block": ([None, 4], NOT_COUNT),
    "refine": ([None, 0, 0.2], [*NOT_NUMBER, 2]),
}
STOP = {"stop": ([None, "a", "", [], ("a", "b")], [True, False, 1, 0.5])}
DETAILS = {"details": ([True, False], [None, 1, "yes", []])}
BATCH = {"batch_size": ([None, 1], NOT_COUNT)}
TEXT = (["Mia", "", "é😀\0"], [*NOT_TEXT, [], ["Mia"], TOO_LONG])
TEXTS = (["Mia", "", ["Mia", "<|bos|>"]], [*NOT_TEXT, [], [USER]])
REQUIRED = {
    "generate": {"prompt": (TEXTS[0], [*TEXTS[1], ["Mia", TOO_LONG]])},
    "chat": {"messages": (["Mia", [USER], ["Mia", (USER,)]], [*NOT_MESSAGES, TOO_LONG])},
    "stream": {"prompt": (["Mia", [USER]], [*NOT_MESSAGES, ["Mia"], [[USER]]])},
    "infill": {"before": TEXT, "after": TEXT, "length": ([2], [*NOT_COUNT, 99])},
    "score": {"text": (TEXTS[0], [*TEXTS[1], TOO_LONG * 100])},
}
OPTIONAL = {
    "generate": DECODING | STOP | DETAILS | BATCH,
    "chat": DECODING | STOP | DETAILS | BATCH,
    "stream": DECODING | STOP,
    "infill": {name: DECODING[name] for name in DECODING if name != "min_tokens"} | DETAILS,
    "score": {"context": TEXTS} | DETAILS,
}
UNKNOWN = ["temprature", "max_new_tokens", "logprobs", "infill", "mode", "options", ""]


@pytest.fixture(scope="module")
def model():
    return Model(Engine("m", random_model("diffusion", WORDS.vocab_size, seq_len=64), WORDS, is_chat=True))


def right_arguments(method, rng):
    some_optional = rng.sample(sorted(OPTIONAL[method]), 2)
    choices = REQUIRED[method] | {name: OPTIONAL[method][name] for name in some_optional}
    short = {} if method == "score" else {"max_tokens": 2}
    return short | {name: rng.choice(right) for name, (right, _) in choices.items()}


@pytest.mark.parametrize("method", REQUIRED)
def test_right_arguments_work(model, method):
    rng = random.Random(0)
    for _ in range(25):
        result = getattr(model, method)(**right_arguments(method, rng))
        if method == "stream":
            list(result)


@pytest.mark.parametrize("method", REQUIRED)
def test_one_wrong_argument_among_right_ones_is_a_user_error(model, method):
    rng = random.Random(0)
    mistakes = [(name, 1) for name in UNKNOWN]
    for name, (_, wrong) in (REQUIRED[method] | OPTIONAL[method]).items():
        mistakes += [(name, value) for value in JUNK + wrong]
    for name, value in mistakes:
        with pytest.raises(nanochat.UserError):
            getattr(model, method)(**right_arguments(method, rng) | {name: value})


def test_a_mistake_in_a_list_names_its_item(model):
    with pytest.raises(nanochat.UserError, match="index 1: The prompt has"):
        model.generate(["Mia", TOO_LONG])
    with pytest.raises(nanochat.UserError, match=r"text\[1\] is None"):
        model.score(["Mia", None])
    with pytest.raises(nanochat.UserError, match="2 texts and 1 contexts"):
        model.score(["Mia", "Tom"], ["Rome"])


def test_a_wrong_name_or_device_is_a_user_error(chatty):
    for name in [*JUNK, *NOT_TEXT, [], "", "d3", "d2@99", "a\0", "x" * 5000, "./nowhere", Path("/"), "sft/"]:
        with pytest.raises(nanochat.UserError):
            nanochat.load(name)
    for device in [*JUNK, *NOT_TEXT, "gpu", "CPU", "cuda", "cuda:0", "cuda:-1", "mps", torch.device("meta")]:
        with pytest.raises(nanochat.UserError, match="device_type"):
            nanochat.load("d2", device)
    with pytest.raises(nanochat.UserError, match="Did you mean device_type"):
        nanochat.load("d2", device="cpu")
    assert not nanochat.load("d2", torch.device("cpu")).engine.is_chat


def test_a_card_is_chosen_by_its_number(gpus):
    gpus(2)
    assert arguments.device("device", "cuda:1") == torch.device("cuda", 1)
    with pytest.raises(nanochat.UserError, match="last card is cuda:1"):
        arguments.device("device", "cuda:2")
