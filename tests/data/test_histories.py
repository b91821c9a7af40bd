"""Histories as front ends send them, on their way to a prompt."""

import pytest
from helpers import random_model

from nanochat.common.errors import UserError
from nanochat.data import chat_formats
from nanochat.data.conversation import render
from nanochat.data.tokenizer import Tokenizer
from nanochat.engine import ContextExceeded, Engine

BYTES = Tokenizer.train([""], 265)
MARKS = {
    "<|bos|>": "",
    "<|user_start|>": "(",
    "<|user_end|>": ")",
    "<|assistant_start|>": "[",
    "<|assistant_end|>": "]",
}
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}


def history(roles, *contents):
    return [{"role": ROLES[letter], "content": content} for letter, content in zip(roles, contents, strict=True)]


def prompt_of(messages, is_chat=True):
    """(the prompt, with a user's turn in round brackets and a reply in square ones; how many were dropped)."""
    engine = Engine("ar", random_model("ar", 265, seq_len=64), BYTES, is_chat)
    request, n_dropped = engine.chat_request(messages, 16, engine.sampling())
    text = BYTES.decode(request.prompt)
    for name, mark in MARKS.items():
        text = text.replace(name, mark)
    return text.replace("\n\n", "|"), n_dropped


@pytest.mark.parametrize(
    ("messages", "prompt"),
    [
        (history("uau", "q", "", "r"), "(q)[](r)["),
        (history("uau", "q", None, "r"), "(q)[](r)["),
        (history("uau", "q", [], "r"), "(q)[](r)["),
        (history("au", "Hi", "q"), "()[Hi](q)["),
        (history("sau", "S", "Hi", "q"), "(S|)[Hi](q)["),
        (history("dsuu", "D", "S", "q", "r"), "(D|S|q|r)["),
        (history("uasu", "q", "a", "S", "r"), "(q)[a](S|r)["),
        (history("uas", "q", "a", "Go on"), "(q)[a](Go on)["),
        (history("uaau", "q", "a", "b", "r"), "(q)[a|b](r)["),
        (history("s", "S"), "(S)["),
        (history("ua", "q", "The fox"), "(q)[The fox"),
        (history("ua", "q", ""), "(q)["),
        (history("uau", "q", "a << 1 == b >> 1", "r"), "(q)[a << 1 == b >> 1](r)["),
        (history("ua", "q", "<<1+2=3>>"), "(q)[<|python_start|>1+2<|python_end|><|output_start|>3<|output_end|>"),
    ],
)
def test_any_order_of_roles_has_a_prompt(messages, prompt):
    assert prompt_of(messages) == (prompt, 0)


def test_what_the_trainer_takes_has_the_same_tokens():
    messages = history("duuaua", "S", "q", "r", "", "s", "b")
    engine = Engine("ar", random_model("ar", 265, seq_len=64), BYTES, is_chat=True)
    request, _ = engine.chat_request(messages[:-1], 16, engine.sampling())
    tokens, _ = render(BYTES, chat_formats.read_record(messages))
    assert tokens == [*request.prompt, ord("b"), BYTES.special["assistant_end"]]


@pytest.mark.parametrize(
    "messages", [history("aua", "Hi", "q", "a"), history("uasua", "q", "a", "S", "r", "b"), history("ua", "q", None)]
)
def test_the_trainer_learns_from_no_mended_history(messages):
    with pytest.raises(UserError):
        chat_formats.read_record(messages)


@pytest.mark.parametrize(
    ("messages", "prompt", "n_dropped"),
    [
        (history("suau", "S", "q", "a" * 9000, "r"), "(S|r)[", 2),
        (history("uau", "q", "<<" + ".count(" * 100_000, "r"), "(r)[", 2),
        (history("uu", "refused as too long " * 9, "r"), "(r)[", 1),
        (history("sau", "S", "Hello " * 9, "q"), "(S|q)[", 1),
        (history("uaua", "q", "a" * 50, "r", "The"), "(r)[The", 2),
        (history("ua" * 2000 + "u", *"qa" * 2000, "r"), "(q)[a]" * 7 + "(r)[", 3986),
    ],
    ids=range(6),
)
def test_the_oldest_messages_go_and_are_counted_as_they_were_sent(messages, prompt, n_dropped):
    assert prompt_of(messages) == (prompt, n_dropped)


def test_the_question_and_the_system_message_never_go():
    with pytest.raises(ContextExceeded, match="with the system message, takes 57 tokens. The most is 48"):
        prompt_of(history("su", "S" * 50, "q"))


def test_a_base_model_counts_all_that_it_does_not_read():
    assert prompt_of(history("suau", "S", "q", "a", "Ben has"), is_chat=False) == ("Ben has", 3)
    assert prompt_of(history("ua", "q", "The fox"), is_chat=False) == ("The fox", 1)


def test_a_block_larger_than_the_context_is_refused():
    engine = Engine("diffusion", random_model("diffusion", 265, seq_len=64), BYTES, is_chat=True)
    assert engine.sampling(block=64).block == 64
    with pytest.raises(UserError, match="block is 65, and the context of .* is 64"):
        engine.sampling(block=65)
