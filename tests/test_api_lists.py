"""The Python API's lists, seeds and details."""

import dataclasses
import math
import random
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import random_model, scripted_ar
from pytest import approx
from sentence_models import WORDS, bidirectional

import nanochat
from nanochat import lists
from nanochat.api import Model
from nanochat.data.conversation import reply_prompt
from nanochat.data.tokenizer import Tokenizer
from nanochat.engine import Engine
from nanochat.inference.scoring import Scoring, Span

PROMPTS = ["Mia", "", "Tom lives far away from", "Mia likes to", "Rome."]
BYTES = Tokenizer.train(["a"], 265)
EVERY_OBJECTIVE = pytest.mark.parametrize("name", ["ar", "diffusion", "block"])


def model_of(name, is_chat=False):
    return Model(Engine("m", random_model(name, WORDS.vocab_size, seq_len=64), WORDS, is_chat))


def record_passes(model):
    """The list that it returns gets each forward pass's requests."""
    passes = []
    new_forward = model.engine.model.new_forward

    def recording_forward():
        forward = new_forward()

        def record(states, inputs):
            passes.append([state.request for state in states])
            return forward(states, inputs)

        return record

    model.engine.model.new_forward = recording_forward
    return passes


@EVERY_OBJECTIVE
def test_a_seeded_item_is_the_same_alone_and_in_a_list(name):
    model = model_of(name, is_chat=True)
    options = {"max_tokens": 6, "stop": "e", "seed": 3}
    alone = [model.generate(prompt, **options) for prompt in PROMPTS]
    assert len(set(alone)) > 1
    assert model.generate(PROMPTS, **options) == alone
    assert model.generate(tuple(PROMPTS), batch_size=2, **options) == alone
    assert model.generate(PROMPTS[:1], **options) == alone[:1]

    turns = [{"role": "user", "content": "Mia"}, {"role": "assistant", "content": "Oslo."}]
    conversations = ["Tom", turns[:1], [*turns, {"role": "user", "content": "Rome."}]]
    assert model.chat(conversations, **options) == [model.chat(each, **options) for each in conversations]


def test_repeats_of_a_prompt_are_further_samples():
    model = model_of("ar")
    samples = model.generate(["Mia"] * 3, 8, seed=1, details=True)
    texts = [sample.text for sample in samples]
    assert texts[0] == model.generate("Mia", 8, seed=1)
    assert texts == [model.generate("Mia", 8, seed=sample.seed) for sample in samples]
    assert len({*texts, *model.generate(["Mia"] * 3, 8, seed=2)}) == 6


def test_without_a_seed_calls_and_items_differ():
    model = model_of("ar")
    seeds = []
    for _ in range(2):
        random.seed(0)
        seeds += [each.seed for each in model.generate(["Mia", "Tom", "Mia"], 1, details=True)]
    assert len(set(seeds)) == 6
    assert len({"".join(model.stream("Mia", 20, min_tokens=20)) for _ in range(2)}) == 2


def test_a_long_list_runs_in_full_batches_of_a_bounded_size():
    model = model_of("ar")
    passes = record_passes(model)
    model.generate(["Mia"] * (2 * lists.BATCH_ROWS + 1), 1)
    assert [len(each) for each in passes] == [lists.BATCH_ROWS, lists.BATCH_ROWS, 1]

    passes.clear()
    first_character = model.generate("Mia", 1, temperature=0)[0]
    model.generate(["Mia"] * 9, lists.BATCH_TOKENS // 4 - 2, stop=first_character, temperature=0)
    assert [len(each) for each in passes[1:]] == [4, 4, 1]


def test_a_stop_text_takes_its_item_out_of_the_batch():
    texts = {ord("a"): b"ab.defgh", ord("s"): b"stuvwxyz"}
    scripted = scripted_ar(random_model("ar", 265), lambda tokens: [BYTES.bos, *texts[tokens[1]]])
    model = Model(Engine("m", scripted, BYTES, is_chat=False))
    passes = record_passes(model)
    stopped, whole = model.generate(["a", "s"], 5, stop=".", details=True)
    assert (stopped.text, stopped.token_ids, stopped.finish_reason) == ("b", list(b"b."), "stop")
    assert (whole.text, whole.forward_passes, whole.finish_reason) == ("tuvwx", 5, "length")
    assert [len(each) for each in passes] == [2, 2, 1, 1, 1]


@EVERY_OBJECTIVE
def test_a_list_scores_as_its_items_do_however_it_is_cut(name, monkeypatch):
    model = model_of(name)
    texts = [" lives in Oslo.", " likes rice.", "", "Tom lives far away"]
    contexts = ["Mia", "Mia", "Tom ", ""]
    alone = []
    for text, context in zip(texts, contexts, strict=True):
        span = Span(np.array(WORDS.encode_document(context + text)), start=len(WORDS.encode_document(context)))
        alone.append(model.engine.model.scorer.log_probs([span], Scoring())[0] if text else 0)
    assert model.score(texts, contexts) == approx(alone, abs=1e-4)
    assert model.score(texts[:2], "Mia") == approx(alone[:2], abs=1e-4)
    assert model.score(texts[0], ["Mia"]) == approx(alone[:1], abs=1e-4)

    monkeypatch.setattr(lists, "SCORED_TOKENS", 20)  # less than one text's requests, for a denoiser
    scores = model.score(texts, contexts, details=True)
    assert [sum(each.log_probs) for each in scores] == approx(alone, abs=1e-4)
    assert [each.token_ids for each in scores] == [WORDS.encode(text) for text in texts]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ar", {}),
        ("block", {"mode": "causal"}),
        ("block", {"mode": "speculative"}),
        ("diffusion", {"order": "left-to-right"}),
    ],
)
def test_left_to_right_log_probs_are_the_likelihood_whatever_the_temperature(name, options):
    model = model_of(name)
    written = model.generate("Mia", 7, temperature=2, top_k=5, seed=1, min_tokens=7, details=True, **options)
    scorer = (model.engine.model.causal_stream or model.engine.model).scorer
    prompt = WORDS.encode_document("Mia")
    [scored] = lists.score(scorer, [Span(np.array(prompt + written.token_ids), start=len(prompt))])
    assert written.log_probs == approx(scored.log_probs, abs=1e-4)


def test_a_denoiser_s_log_probs_are_given_what_was_visible():
    """After "Mia" come two sentences, whose tokens differ. One token of either settles the others."""
    model = Model(bidirectional())
    at_once = model.generate("Mia", 3, order="confidence", steps=1, seed=0, details=True)
    assert at_once.log_probs == approx([math.log(0.5)] * 3, abs=1e-3)
    in_turn = model.generate("Mia", 3, order="left-to-right", seed=0, details=True)
    assert in_turn.log_probs == approx([math.log(0.5), 0, 0], abs=1e-3)
    assert (at_once.trace.written_in, in_turn.trace.written_in) == ([1, 1, 1], [1, 2, 3])
    assert at_once.trace.texts == ["░░░", at_once.text]


def test_the_calculator_s_tokens_have_no_log_probs():
    prompt = reply_prompt(BYTES, [{"role": "user", "content": "?"}])
    special = BYTES.special
    call = [special["python_start"], *b"1+2", special["python_end"]]
    reply = [*call, special["output_start"], *b"3", special["output_end"], *b"!", special["assistant_end"]]
    scripted = scripted_ar(random_model("ar", 265, seq_len=64), lambda tokens: prompt + reply)
    written = Model(Engine("m", scripted, BYTES, is_chat=True)).chat("?", details=True)
    assert (written.text, written.token_ids) == ("<<1+2=3>>!", reply[:-1])
    assert written.log_probs == [0, 0, 0, 0, 0, None, None, None, 0]


def test_a_reply_says_how_many_messages_did_not_fit():
    turns = [{"role": "user", "content": "Mia" + " lives" * 20}, {"role": "assistant", "content": "Oslo."}]
    replies = model_of("ar", is_chat=True).chat(["Mia", turns * 2 + turns[:1]], 16, details=True)
    assert [reply.dropped_messages for reply in replies] == [0, 4]


def test_a_trace_is_a_picture_in_which_text_stays_text(tmp_path):
    model = Model(Engine("m", random_model("diffusion", 265, seq_len=64), BYTES, is_chat=False))
    gap = model.infill("</text><script>", "<b>&", 4, refine=0.5, seed=1, details=True)
    assert gap.trace.texts[-1] == gap.text
    assert len(gap.trace.texts) == gap.forward_passes + 1
    svg = ElementTree.fromstring(gap.trace._repr_svg_())
    assert {element.tag.partition("}")[2] for element in svg.iter()} == {"svg", "g", "rect", "text", "tspan"}
    assert "</text><script>" in "".join(svg.itertext())
    assert "".join(svg.itertext()).endswith("<b>&")

    gap.trace.save(tmp_path / "gap.svg")
    assert (tmp_path / "gap.svg").read_text(encoding="utf-8") == gap.trace._repr_svg_()
    for path in (tmp_path / "gap.png", tmp_path / "gap.svg" / "inside.svg", None):
        with pytest.raises(nanochat.UserError):
            gap.trace.save(path)


@EVERY_OBJECTIVE
def test_none_switches_an_option_off(name):
    model = model_of(name)
    unset = dict.fromkeys(["temperature", "top_k", "top_p", "mode", "order", "block", "steps", "refine", "stop"])
    plain = model.generate(PROMPTS, 12, seed=0, temperature=1, top_k=0)
    assert model.generate(PROMPTS, 12, seed=0, **unset) == plain
    assert model.generate(PROMPTS, 12, seed=0) != plain


def test_a_record_as_a_dict_does_not_copy_the_model():
    out = model_of("diffusion").generate("Mia", 4, details=True)
    assert dataclasses.asdict(out)["trace"] is out.trace
