"""The Python API: `nanochat.load` and what it returns."""

import pytest
from pytest import approx

import nanochat

EVERY_OBJECTIVE = pytest.mark.parametrize("tag", ["d2", "diffusion-d2", "block-d2"])


@EVERY_OBJECTIVE
def test_generate_and_stream_agree(chatty, tag):
    model = nanochat.load(tag)
    text = model.generate("Mia", 12, seed=1)
    assert "".join(model.stream("Mia", 12, seed=1)) == text
    assert model.generate("Mia", 12, seed=2) != text

    stop = text[5:8]
    assert model.generate("Mia", 12, stop=stop, seed=1) == text[: text.index(stop)]

    # Reading another stream in between changes nothing.
    stream = model.stream("Mia", 12, seed=1)
    other_stream = model.stream("Ben has", 12, seed=42)
    first_piece = next(stream)
    assert next(other_stream)
    assert first_piece + "".join(stream) == text


@EVERY_OBJECTIVE
def test_chat_and_stream_agree(chatty, tag):
    model = nanochat.load(f"sft/{tag}")
    assert model.chat("Hi", 8, seed=1) == "".join(model.stream([{"role": "user", "content": "Hi"}], 8, seed=1))


@EVERY_OBJECTIVE
def test_score_is_a_log_probability(chatty, tag):
    model = nanochat.load(tag)
    assert model.score("") == 0
    assert 0 > model.score(" lives", "Mia") > model.score(" lives in Oslo.", "Mia")
    if tag != "block-d2":  # whose blocks start where the scored text does
        assert model.score("Mia lives") == approx(model.score("Mia") + model.score(" lives", "Mia"), abs=1e-4)


def test_a_diffusion_model_fills_a_gap(chatty):
    assert nanochat.load("diffusion-d2").infill("Mia", " Oslo.", 2, seed=42)


@EVERY_OBJECTIVE
def test_a_mistake_raises_a_user_error(chatty, tag):
    model = nanochat.load(tag)
    with pytest.raises(nanochat.UserError, match="base model"):
        model.chat("Hi")
    with pytest.raises(nanochat.UserError, match="Did you mean temperature"):
        model.generate("", temprature=1)
