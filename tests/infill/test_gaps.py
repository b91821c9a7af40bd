"""Gaps of unknown length, and the least length of a text."""

import numpy as np
import pytest
from helpers import random_model, read_json
from sentence_models import WORDS, bidirectional, fill_in_middle

import nanochat
from nanochat.api import Model
from nanochat.common.errors import UserError
from nanochat.engine import Engine
from nanochat.inference.sampling import MODES
from nanochat.inference.sequence import MASK
from nanochat.infill import candidates, filling
from nanochat.infill.gap import make_gap
from scripts import chat_cli, generate


@pytest.fixture(params=["search", "search with shift", "fim"])
def model(request):
    return Model(fill_in_middle() if request.param == "fim" else bidirectional(shift="shift" in request.param))


def infill(model, before, after, **options):
    return model.infill(before, after, **({"max_tokens": 12, "temperature": 0} | options))


@pytest.mark.parametrize(
    "marked",
    [
        "Mia[ lives in] Oslo.",
        "Mia[ likes to eat a lot of] rice.",
        "Mia [lives in ]Oslo.",  # with the spaces as people type them
        "Mia lives[ ]in Oslo.",
        "Mia li[ves in Os]lo.",
        "Mia li[kes to eat a lot of ri]ce.",
        "Mia li[v]es in Oslo.",  # inside one token
        "[Tom lives far away from] Rome.",
        "Tom lives f[ar away from Rome.]",
    ],
)
def test_a_gap_finds_its_length_wherever_it_is_cut(model, marked):
    before, missing, after = marked.replace("]", "[").split("[")
    assert infill(model, before, after) == missing


def test_nothing_is_written_only_if_that_is_allowed(model):
    assert infill(model, "Mia lives", " in Oslo.", min_tokens=0) == ""
    assert infill(model, "Mia lives", " in Oslo.") != ""


def test_a_length_that_looks_right_and_has_no_good_filling_loses():
    """This model is sure that "Oslo." follows any three masks, and so fills those with nonsense."""
    engine = bidirectional()
    truth = engine.model.probabilities
    mask_id = engine.model.objective.mask_id
    oslo = WORDS.encode(" Oslo.")

    def probabilities(text):
        table = truth(text)
        if text[2:5] == [mask_id] * 3 and len(text) > 8:
            table[5:7] = np.eye(WORDS.vocab_size)[oslo]
        return table

    engine.model.probabilities = probabilities
    assert infill(Model(engine), "Mia", " Oslo.") == " lives in"


def test_a_long_text_is_cropped_for_the_search_and_read_whole_for_the_filling(monkeypatch):
    monkeypatch.setattr(candidates, "SCORED_CONTEXT", 3)
    model = Model(bidirectional())
    infill(model, "Mia likes to eat a lot", ".", max_tokens=2)
    inputs = model.engine.model.inputs
    assert inputs[0][:4] == WORDS.encode_document(" eat a lot")
    assert WORDS.encode_document("Mia likes to eat a lot") in [text[:7] for text in inputs]


@pytest.mark.parametrize("mode", [None, *MODES])
def test_the_limits_hold_and_the_updates_add_up(mode):
    name, recipe = ("block", {"fim_share": 0.5}) if mode else ("diffusion", {})
    engine = Engine("random", random_model(name, WORDS.vocab_size, seq_len=24, **recipe), WORDS, is_chat=False)
    for seed, (least, most) in enumerate([(0, 1), (1, 2), (3, 3), (4, 6), (1, 99)]):
        opening = engine.text_request("", most, engine.sampling(mode=mode, seed=seed))
        gap = make_gap(engine, opening, "Mia li", "lo.", least)
        shown = {}
        final = []
        for update in filling.decode(engine, gap):
            shown.update({event.position: event.token for event in update.events})
            assert update.tokens == [shown.get(position, MASK) for position in range(len(update.tokens))]
            assert update.tokens[: len(final)] == final
            final = update.tokens[: update.committed]
        assert final == update.tokens
        assert least <= len(final) <= min(most, 20)
        assert update.finish == ("length" if len(final) == gap.max_tokens else "stop")
        assert not set(final) & set(WORDS.special.values())


@pytest.mark.parametrize(("name", "recipe"), [("diffusion", {}), ("block", {"fim_share": 0.5})])
def test_every_forward_pass_is_counted(name, recipe, monkeypatch):
    model = random_model(name, WORDS.vocab_size, seq_len=32, **recipe)
    model.scorer.backend.tokens_at_once = 256  # so that the ranking takes several
    calls = []
    hidden = model.network.hidden
    monkeypatch.setattr(model.network, "hidden", lambda *args, **more: calls.append(1) or hidden(*args, **more))
    engine = Engine("random", model, WORDS, is_chat=False)
    gap = make_gap(engine, engine.text_request("", 8, engine.sampling()), "Mia li", "lo.", None)
    *_, last = filling.decode(engine, gap)
    assert last.passes == len(calls)


@pytest.mark.parametrize(("name", "recipe"), [("ar", {}), ("block", {"fim_share": 0.0})])
def test_a_model_that_cannot_fill_says_so(name, recipe):
    model = Model(Engine("m", random_model(name, WORDS.vocab_size, **recipe), WORDS, is_chat=False))
    for length in (None, 2):
        with pytest.raises(UserError, match="cannot fill a gap. Use a diffusion model, or a block model trained with"):
            model.infill("Mia", " Oslo.", length)


def test_limits_that_cannot_be_met_are_refused(model):
    for options, message in [
        ({"min_tokens": 13}, "min_tokens is 13. It must be from 0 to max_tokens, which is 12"),
        ({"min_tokens": -1}, "min_tokens is -1"),
        ({"length": 0}, "Ask for 1 or more"),
        ({"length": 2, "min_tokens": 1}, "Drop one"),
        ({"length": 600}, "context is 512"),
    ]:
        with pytest.raises(UserError, match=message):
            infill(model, "Mia", " Oslo.", **options)


def test_min_tokens_keeps_a_text_from_ending(model):
    assert model.generate("Mia lives in", temperature=0, max_tokens=8) == " Oslo."
    assert len(model.generate("Mia lives in", temperature=0, max_tokens=8, min_tokens=3)) > len(" Oslo.")


def test_generate_fills_several_gaps_in_turn(monkeypatch, tmp_path, capsys):
    engine = bidirectional()
    monkeypatch.setattr(nanochat.options, "load", lambda args, runtime: engine)
    files = [f"--json={tmp_path / 'out'}", f"--figure={tmp_path / 'out.svg'}"]
    generate.main(["-p", "Mia ", "--suffix", "eat", "--suffix", " rice.", "-t0", "-m8", *files])
    assert capsys.readouterr().out == "Mia likes to eat a lot of rice.\n"
    written = read_json(tmp_path / "out")
    assert written["text"] == WORDS.decode(written["token_ids"]) == "likes to  a lot of"
    assert written["finish_reason"] == "stop"
    figure = (tmp_path / "out.svg").read_text(encoding="utf-8")
    assert f"Pass {written['forward_passes']} of {written['forward_passes']}" in figure
    assert "lot" in figure


@pytest.mark.parametrize("command", [generate, chat_cli])
def test_the_commands_take_min_tokens(command, monkeypatch, capsys):
    engine = bidirectional()
    monkeypatch.setattr(nanochat.options, "load", lambda args, runtime: engine)
    flags = ["-p", "Mia lives in", "-t0", "-m8"]
    command.main(flags)
    assert capsys.readouterr().out.endswith(" Oslo.\n")
    command.main([*flags, "--min-tokens=3"])
    assert not capsys.readouterr().out.endswith(" Oslo.\n")
    with pytest.raises(SystemExit, match="min_tokens is 9"):
        command.main([*flags, "--min-tokens=9"])
