"""A model is offered the modes that it has, and gets the default that suits it."""

import pytest
from helpers import random_model
from sentence_models import WORDS

from nanochat.common.errors import UserError
from nanochat.engine import Engine, make_sampling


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


def test_a_threshold_implies_its_order_and_the_denoisers_mode():
    objective = random_model("block").objective
    sampling = make_sampling(objective, "block", False, {"threshold": 0.5})
    assert (sampling.mode, sampling.order, sampling.threshold) == ("diffusion", "threshold", 0.5)
    for clash in ({"order": "entropy"}, {"refine": 0.1}, {"mode": "causal"}):
        with pytest.raises(UserError, match="Drop one"):
            make_sampling(objective, "block", False, {"threshold": 0.5, **clash})
