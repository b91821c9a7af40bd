"""The cache, the orders, refinement, infilling and tool calls."""

import itertools
import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import Stub, random_model, scripted_ar
from pytest import approx

from nanochat.calculator import calculate
from nanochat.common.errors import UserError
from nanochat.data.tokenizer import Tokenizer
from nanochat.engine import CommittedText, Engine
from nanochat.evals import generation as quality
from nanochat.inference.sampling import MODES, ORDERS, SamplingParams
from nanochat.inference.scoring import Scoring, Span
from nanochat.inference.sequence import MASK, ForwardInput, GenerationRequest, Update
from nanochat.infill.templates import make_template, with_length, with_template
from nanochat.model import graphs
from nanochat.model.cache import KVCache
from nanochat.report import terminal

BYTES = Tokenizer.train([""], 265)
DECODING_CONFIGS = [*(("diffusion", {"order": order}) for order in ORDERS), ("diffusion", {"refine": 0.3}), ("ar", {})]
DECODING_CONFIGS += [("block", {"mode": mode}) for mode in MODES] + [
    ("block", {"order": "left-to-right"}),
    ("block", {"refine": 0.3}),
]
EVERY_CONFIG = pytest.mark.parametrize(("name", "options"), DECODING_CONFIGS, ids=str)


def one_hot(tokens, vocab_size, certainty=1.0):
    return certainty * np.eye(vocab_size)[tokens] + (1 - certainty) / vocab_size


def revealed_by_pass(model, request):
    return [[event.position for event in update.events] for update in model.decode([request])][1:]


@pytest.fixture(params=["exact shapes", "rounded up, as for CUDA graphs"])
def shapes(request, monkeypatch):
    monkeypatch.setattr(graphs, "GRAPH_DEVICES", () if request.param == "exact shapes" else ("cpu",))


@torch.no_grad()
def test_the_cache_gives_the_uncached_output_however_it_is_fed(shapes):
    network = random_model("ar", seq_len=8, kv_heads=1).network
    rng = np.random.default_rng(0)
    texts = rng.integers(11, size=(3, 120)).tolist()
    cache = KVCache(network, 3, 120)
    lengths = np.zeros(3, int)
    cache.start([text[:1] for text in texts])
    for step in range(28):  # one token or several, from a first input of one token to far past the windows
        if step in (12, 20):
            kept = [0, 2] if step == 12 else [1]
            cache.keep(kept)
            texts = [texts[row] for row in kept]
            lengths = lengths[kept]
        if step % 5 == 4:  # as when a draft is rejected
            texts[0][lengths[0] - 2] = (texts[0][lengths[0] - 2] + 1) % 11
        lengths += rng.integers(1, 5, len(texts)) if step % 3 else 1
        passes = [ForwardInput(text[:n], [n - 1], []) for text, n in zip(texts, lengths.tolist(), strict=True)]
        for each, cached in zip(passes, cache.hidden(passes), strict=True):
            whole = network.hidden(
                torch.tensor([each.tokens]), network.attention_metadata(len(each.tokens), causal=True)
            )
            torch.testing.assert_close(cached, whole[0, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["ar", "diffusion", "block"])
def test_shapes_rounded_up_for_graphs_change_no_token(name, monkeypatch):
    requests = [GenerationRequest([1, 2, 3] * n, 12 - n, SamplingParams(seed=n), stop=[7]) for n in (1, 2, 5)]
    exact = [update.tokens for update in random_model(name).generate(requests)]
    monkeypatch.setattr(graphs, "GRAPH_DEVICES", ("cpu",))
    model = random_model(name)
    assert [update.tokens for update in model.generate(requests)] == exact
    model.new_forward = None  # the second time must use the graphs and the cache that the first left
    assert [update.tokens for update in model.generate(requests)] == exact


@EVERY_CONFIG
@pytest.mark.parametrize("temperature", [0, 1])
def test_batch_neighbours_change_nothing(name, options, temperature):
    model = random_model(name, seq_len=64)
    sampling = SamplingParams(temperature, block=4, **options)
    requests = [
        GenerationRequest([1, 2, 3], 11, sampling, stop=[7]),
        GenerationRequest(list(range(10)) * 2, 6, sampling),
        GenerationRequest([5], 9, sampling),
    ]
    requests = (
        [*requests[:2], replace(requests[0], sampling=replace(sampling, seed=1))] if temperature else requests
    )  # a shared prompt
    together = model.generate(requests)
    alone = [update for request in requests for update in model.generate([request])]
    assert [update.tokens for update in together] == [update.tokens for update in alone]
    if options.get("mode") != "auto":  # which drafts only in a small batch
        assert [update.passes for update in together] == [update.passes for update in alone]


@EVERY_CONFIG
def test_the_stream_keeps_its_promises(name, options):
    model = random_model(name, seq_len=32)
    rng = np.random.default_rng(0)
    for seed in range(25):
        block, steps, limit = (int(n) for n in rng.integers(1, (9, 12, 20)))
        request = GenerationRequest(
            [1, 2, 3, 4, 5], limit, SamplingParams(seed=seed, block=block, steps=steps, **options), stop=[0]
        )
        *_, last = updates = list(model.decode([request]))
        replayed = {}
        for update in updates:
            replayed |= {event.position: event.token for event in update.events}
            assert update.tokens == [replayed.get(i, MASK) for i in range(len(update.tokens))]
            assert update.tokens[: update.committed] == last.tokens[: update.committed]
        assert [update.passes for update in updates] == list(range(len(updates)))
        assert [update.committed for update in updates] == sorted(update.committed for update in updates)
        assert last.committed == len(last.tokens) <= limit
        assert set(last.tokens) <= set(range(1, 11))
        assert last.finish == ("length" if len(last.tokens) == limit else "stop")
        assert request.prompt == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("order", ["ancestral", "confidence", "threshold", "entropy"])
def test_block_edges(order):
    stub = Stub(5, lambda text: one_hot([1] * len(text), 5, 0.5))
    [last] = stub.generate([GenerationRequest([0] * 5, 6, SamplingParams(0, order=order, block=4))])
    assert last.tokens == [1] * 6
    assert {len(text) for text in stub.inputs} == {9, 11}  # no mask past the limit
    assert all(text[:5] == [0] * 5 for text in stub.inputs)


def test_left_to_right_draws_from_what_scoring_reads():
    model = random_model("diffusion", seq_len=8)
    prompt = [1, 2, 3]
    updates = list(model.decode([GenerationRequest(prompt, 30, SamplingParams(0, order="left-to-right"))]))
    drawn = sum(np.log(event.confidence) for update in updates for event in update.events)
    assert model.scorer.log_probs([Span(np.array(prompt + updates[-1].tokens), 3)], Scoring()) == approx(
        [drawn], abs=1e-3
    )
    request = GenerationRequest(prompt, 6, SamplingParams(order="left-to-right", block=8, steps=2))
    assert revealed_by_pass(model, request) == [[0, 1, 2, 3], [4, 5]]
    request = GenerationRequest(prompt, 6, SamplingParams(order="left-to-right", steps=3), template=[MASK] * 6)
    assert revealed_by_pass(model, request) == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("order", ["confidence", "threshold", "entropy"])
@pytest.mark.parametrize(("temperature", "top_k"), [(0, 0), (0.01, 1)])
def test_temperature_does_not_change_the_order(order, temperature, top_k):
    stub = Stub(2, lambda text: [[0.5, 0.5], [0.6, 0.4], [0.1, 0.9]])
    updates = list(stub.decode([GenerationRequest([0], 2, SamplingParams(temperature, top_k, order=order))]))
    events = [[event[:3] for event in update.events] for update in updates[1:]]
    assert events == [[(1, 1, approx(0.9))], [(0, 0, approx(0.6))]]


def test_each_order_reveals_what_it_says():
    best = [0.5, 0.6, 0.999, 0.95, 0.7, 0.991, 0.8]  # entropies 0.69, 0.67, 0.008, 0.20, 0.61, 0.051, 0.50
    stub = Stub(2, lambda text: [[p, 1 - p] for p in best])
    request = GenerationRequest([0], 6, SamplingParams(0))

    def passes(**options):
        return revealed_by_pass(stub, replace(request, sampling=SamplingParams(0, **options)))

    assert passes(order="confidence", steps=3) == [[1, 4], [2, 5], [3, 0]]
    assert passes(order="threshold", threshold=0.9) == [[1, 4, 2], [5], [3], [0]]
    assert passes(order="threshold")[0] == [1, 4]
    assert passes(order="entropy") == [[1, 4, 2], [5], [3], [0]]
    best[3] = 0.98  # 0.008 + 0.051 + 0.098 is over the budget, so only the next one joins, and it is the largest
    best[6] = 0.95
    assert passes(order="entropy")[0] == [1, 4, 2]
    assert passes(order="threshold", threshold=0.9)[0] == [1, 4, 2, 5]
    assert len(passes(order="entropy", steps=2)) == 2


def test_when_nothing_passes_the_threshold_one_mask_still_goes():
    stub = Stub(4, lambda text: np.full((len(text), 4), 0.25))
    for last in stub.generate([GenerationRequest([0] * n, 8, SamplingParams(order="threshold")) for n in (1, 3)]):
        assert last.passes == 8
        assert len(last.tokens) == 8
        assert MASK not in last.tokens


@pytest.mark.parametrize("window", [32, 256])
@pytest.mark.parametrize("order", [None, "confidence", "entropy"])
def test_end_tokens_do_not_flood_the_answer(window, order):
    end = BYTES.special["assistant_end"]

    def probabilities(text):
        """Surest of the end at the tail, and, like a real model, apt to put one more before an end that it sees."""
        start = text.index(BYTES.special["assistant_start"]) + 1
        wanted = [0] * start + list(b"hello") + [end] * window
        return [
            one_hot(end, 265, 0.99)
            if text[i + 1 : i + 2] == [end]
            else one_hot(wanted[i], 265, 0.6 if i < start + 5 else 0.95 + i / 1e4)
            for i in range(len(text))
        ]

    engine = Engine("stub", Stub(265, probabilities), BYTES, is_chat=True)
    [last] = engine.model.generate(
        [engine.prompt_request("hi", window, engine.sampling(temperature=0, block=window, order=order))]
    )
    assert (engine.text(last.tokens), last.finish) == ("hello", "stop")


JOINT = {(0, 0, 0): 0.4, (1, 1, 1): 0.3, (0, 1, 1): 0.2, (1, 0, 0): 0.1}


def true_conditionals(text):
    table = np.zeros((len(text), 2))
    for bits, probability in JOINT.items():
        if all(token in (bit, 2) for token, bit in zip(text[1:], bits, strict=False)):
            table[[1, 2, 3], bits] += probability
    return table


def distance_from_joint(**options):
    n = 2000
    updates = Stub(2, true_conditionals).generate(
        [GenerationRequest([0], 3, SamplingParams(seed=seed, **options)) for seed in range(n)]
    )
    drawn = Counter(tuple(update.tokens) for update in updates)
    distance = sum(abs(drawn[bits] / n - JOINT.get(bits, 0)) for bits in itertools.product((0, 1), repeat=3)) / 2
    return distance, max(update.passes for update in updates)


def test_the_sampler_reproduces_a_known_joint_distribution():
    distance, passes = distance_from_joint(steps=100)
    assert distance < 0.035
    assert passes <= 3  # steps that reveal nothing are free
    assert distance_from_joint(order="left-to-right")[0] < 0.035
    assert distance_from_joint(steps=1)[0] > 0.4  # all at once, the bits are independent


@pytest.mark.parametrize("refine", [0, 0.2])
def test_the_visible_fraction_rises_evenly_with_or_without_refinement(refine):
    stub = Stub(2, lambda text: np.full((len(text), 2), 0.5), context=1001)
    updates = list(stub.decode([GenerationRequest([0], 1000, SamplingParams(block=1000, steps=5, refine=refine))]))
    assert [sum(t != MASK for t in update.tokens) for update in updates] == approx(range(0, 1001, 200), abs=45)
    remasked = [sum(event.token == MASK for event in update.events) for update in updates]
    assert remasked == approx([refine * n for n in (0, 0, 200, 400, 600, 0)], abs=30 * bool(refine))
    assert not refine or [update.committed for update in updates] == [0] * 5 + [1000]


def test_a_large_block_ends_with_the_context_and_then_goes_on_in_small_ones():
    stub = Stub(2, lambda text: np.full((len(text), 2), 0.5), context=100)
    [last] = stub.generate([GenerationRequest([0] * 10, 120, SamplingParams(block=60, steps=1))])
    assert [len(text) for text in stub.inputs] == [70, 100, 116, 130]
    assert len(last.tokens) == 120


def test_top_k_top_p_and_temperature():
    stub = Stub(4, lambda text: [[0.4, 0.3, 0.2, 0.1]] * len(text), context=2001)

    def frequencies(**options):
        [last] = stub.generate([GenerationRequest([0], 2000, SamplingParams(block=2000, steps=1, **options))])
        return np.bincount(last.tokens, minlength=4) / 2000

    assert frequencies(top_k=2) == approx([4 / 7, 3 / 7, 0, 0], abs=0.03)
    assert frequencies(top_p=0.8) == approx([4 / 9, 3 / 9, 2 / 9, 0], abs=0.03)
    assert frequencies(temperature=0.5) == approx(np.array([16, 9, 4, 1]) / 30, abs=0.03)


@pytest.mark.parametrize("order", ORDERS)
def test_infilling_pins_text_and_exact_length_pins_an_end(order):
    stub = Stub(265, lambda text: [0.9 * one_hot(BYTES.bos, 265) + 0.1 * one_hot(ord("x"), 265)] * len(text))
    engine = Engine("stub", stub, BYTES, is_chat=False)
    request = engine.text_request("a", 99, engine.sampling(temperature=0, order=order, block=2))
    [last] = stub.generate([with_template(engine, request, make_template(engine, [3, 1], ["b", "cd"]))])
    assert engine.text(last.tokens) == "xxxbxcd"
    assert all(text[5] == ord("b") and text[7:] == list(b"cd") for text in stub.inputs)
    stub.inputs.clear()
    [last] = stub.generate([with_length(engine, request, 5)])
    assert engine.text(last.tokens) == "xxxxx"
    assert all(text[7:] == [BYTES.bos] for text in stub.inputs)


def test_what_a_model_cannot_do_is_refused():
    ar, diffusion = (Engine(name, random_model(name, 265), BYTES, False) for name in ("ar", "diffusion"))
    for attempt, message in [
        (lambda: ar.sampling(order="entropy"), "has no order"),
        (lambda: with_length(ar, ar.text_request("", 4, SamplingParams()), 4), "has no length"),
        (lambda: diffusion.sampling(order="entropy", refine=0.1), "extends the ancestral"),
        (lambda: diffusion.sampling(temperature=float("nan")), "from 0 to 100"),
        (lambda: with_length(diffusion, diffusion.text_request("abc", 4, SamplingParams()), 12), "take 17 tokens"),
        (lambda: diffusion.text_request("x" * 16, 4, SamplingParams()), "context is 16"),
    ]:
        with pytest.raises(UserError, match=message):
            attempt()


def scripted(name, call):
    """A chat model that writes `call` to the calculator, then repeats its output after an "!"."""
    special = BYTES.special

    def script(text):
        start = text.index(special["assistant_start"]) + 1
        wanted = [*text[:start], special["python_start"], *call.encode(), special["python_end"]]
        if special["output_end"] in text:
            output = text[len(wanted) : text.index(special["output_end"]) + 1]
            wanted += [*output, ord("!"), *output[1:-1]]
        return wanted + [special["assistant_end"]] * 40

    if name == "diffusion":
        return Engine(name, Stub(265, lambda text: one_hot(script(text)[: len(text)], 265)), BYTES, True)
    return Engine(name, scripted_ar(random_model("ar", 265, seq_len=64), script), BYTES, True)


@pytest.mark.parametrize(("name", "options"), [config for config in DECODING_CONFIGS if config[0] != "block"], ids=str)
def test_the_calculator_in_any_thread(name, options):
    replies = []

    def ask(call, limit):
        engine = scripted(name, call)
        request = engine.prompt_request("?", limit, engine.sampling(**options | ({"block": 4} if options else {})))
        stream = CommittedText(engine, request)
        replies.append(("".join(map(stream.take, engine.model.decode([request]))), stream.finish))

    for arguments in [("12*34", 40), ("1/0", 40), ("12*34", 9)]:
        thread = threading.Thread(target=ask, args=arguments)
        thread.start()
        thread.join()
    assert replies == [("<<12*34=408>>!408", "stop"), ("<<1/0>>", "stop"), ("<<12*34=4", "length")]


@pytest.mark.parametrize(
    "expression",
    [
        "9**9**9",
        "9* *9",
        "(" * 240 + "1" + ")" * 240,
        "1+" * 400 + "1",
        "''.__class__.count()",
        "open('x').count('a')",
        "1(2)",
        "()",
        "...",
    ],
)
def test_the_calculator_refuses_all_else(expression):
    assert calculate(expression) is None


def test_committed_text_is_whole_characters_and_stops_where_told():
    text = "é🌍 one, two, three"
    engine = Engine(
        "stub", Stub(265, lambda row: one_hot([0, *text.encode(), *[BYTES.bos] * 30][: len(row)], 265)), BYTES, False
    )
    request = engine.text_request("", 30, engine.sampling(order="left-to-right"))
    for stop, expected in [([], text), ([", th", "zebra"], "é🌍 one, two"), (["three!"], text), (["é"], "")]:
        stream = CommittedText(engine, request, stop)
        pieces = []
        for update in engine.model.decode([request]):
            pieces += [] if stream.finish else [stream.take(update)]
        assert "".join(pieces) == expected
        assert stream.finish == "stop"


def test_committed_text_does_not_depend_on_how_passes_are_joined():
    """The model makes up an output for a call that failed, so the call's end and that output come in two passes."""
    special = BYTES.special
    tokens = [special["python_start"], *b"x", special["python_end"], special["output_start"], *b"1"]
    tokens += [special["output_end"], special["python_end"]]
    engine = Engine("ar", random_model("ar", 265), BYTES, True)
    request = engine.text_request("", len(tokens), engine.sampling())
    for cut in range(len(tokens) + 1):
        stream = CommittedText(engine, request)
        first = stream.take(Update(0, [], tokens[:cut], cut, passes=1, finish=None))
        rest = stream.take(Update(0, [], tokens, len(tokens), passes=2, finish="length"))
        assert first + rest == "<<x=1>>>>"


def test_entropy_exposes_a_sampler_that_repeats_itself():
    judge = Engine("judge", Stub(265, lambda text: one_hot([7] * len(text), 265, 0.5)), BYTES, False)
    varied = [([7], text) for text in np.random.default_rng(0).integers(256, size=(4, 48)).tolist()]
    repeating = quality.judge_texts(judge, [([7], [7] * 48)] * 4)
    honest = quality.judge_texts(judge, varied)
    assert repeating["perplexity"] == approx(2, rel=0.01)
    assert honest["perplexity"] > 100
    assert repeating["entropy"] == 0
    assert honest["entropy"] > 3


def test_a_terminal_is_given_no_control_characters():
    assert terminal.wrap("a\x1b[2J語語語\nb", 6) == ["a�[2J", "語語語", "b"]


def test_a_calculator_call_is_known_from_the_words_around_it():
    engine = scripted("diffusion", "1+1")
    [last] = engine.model.generate([engine.prompt_request("?", 40, engine.sampling())])
    assert (
        engine.text([t for t, inside in zip(last.tokens, engine.in_call(last.tokens), strict=True) if not inside])
        == "!2"
    )
