"""A model is offered the modes that it has, and gets the default that suits it."""

import pytest
from helpers import random_model
from sentence_models import WORDS

from nanochat.common.errors import UserError
from nanochat.engine import Engine


def block_engine(draft_head, is_chat):
    return Engine("m", random_model("block", WORDS.vocab_size, draft_head=draft_head), WORDS, is_chat)


@pytest.mark.parametrize(
    ("draft_head", "is_chat", "mode"),
    [(True, False, "auto"), (True, True, "auto"), (False, False, "causal"), (False, True, "speculative")],
)
def test_the_default_mode(draft_head, is_chat, mode):
    assert block_engine(draft_head, is_chat).sampling().mode == mode


@pytest.mark.parametrize("mode", ["auto", "parallel"])
def test_a_mode_that_needs_the_head_is_refused_before_any_pass(mode):
    assert block_engine(True, False).sampling(mode=mode).mode == mode
    with pytest.raises(UserError, match=f"has no mode {mode}. Choose among causal, diffusion, speculative, or train"):
        block_engine(False, False).sampling(mode=mode)
