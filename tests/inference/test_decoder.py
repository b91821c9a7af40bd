"""Sequences that join and leave a Decoder between passes."""

import numpy as np
import pytest
from helpers import random_model

from nanochat.inference.decoding import Decoder
from nanochat.inference.sampling import MODES, ORDERS, SamplingParams
from nanochat.inference.sequence import GenerationRequest
from nanochat.model import graphs
from nanochat.model.cache import KVCache

DECODING_CONFIGS = [
    ("ar", {}),
    *(("diffusion", {"order": order}) for order in ORDERS),
    ("diffusion", {"refine": 0.3}),
    *(("block", {"mode": mode}) for mode in MODES),
    ("block", {"order": "entropy"}),
    ("block", {"refine": 0.3}),
]


def make_request(prompt_length, max_tokens, seed, **options):
    prompt = np.random.default_rng(seed).integers(11, size=prompt_length).tolist()
    return GenerationRequest(prompt, max_tokens, SamplingParams(seed=seed, block=4, **options))


def run_schedule(model, joining, leaving):
    """`joining` and `leaving` give the requests and the rows for each step. Returns each row's last update."""
    decoder = Decoder(model.objective, model.new_forward())
    last = {}
    for step in range(200):
        for row in leaving.get(step, []):
            decoder.remove(row)
        updates = [decoder.add(request) for request in joining.get(step, [])]
        updates += decoder.step()
        last |= {update.row: update for update in updates}
    assert not decoder.live
    return list(last.values())


@pytest.fixture(params=["exact shapes", "rounded up, as for CUDA graphs"])
def shapes(request, monkeypatch):
    monkeypatch.setattr(graphs, "GRAPH_DEVICES", () if request.param == "exact shapes" else ("cpu",))


@pytest.fixture
def cache_sizes(monkeypatch):
    """The (rows, capacity) of each cache that had to grow, before and after."""
    sizes = []
    resized = KVCache.resized

    def recording(cache, rows, capacity):
        larger = resized(cache, rows, capacity)
        sizes.append(((cache.rows, cache.capacity), (larger.rows, larger.capacity)))
        return larger

    monkeypatch.setattr(KVCache, "resized", recording)
    return sizes


@pytest.mark.parametrize(("name", "options"), DECODING_CONFIGS, ids=str)
def test_sequences_that_join_and_leave_get_the_tokens_that_they_get_alone(name, options, shapes, cache_sizes):
    model = random_model(name, seq_len=8, kv_heads=1)
    abandoned = make_request(4, 30, seed=0, **options)
    first = make_request(3, 20, seed=1, **options)
    short = make_request(1, 3, seed=2, **options)
    long_prompt = make_request(260, 5, seed=3, **options)
    in_a_used_row = make_request(6, 9, seed=4, **options)
    after_a_pause = make_request(5, 4, seed=5, **options)
    joining = {0: [abandoned], 1: [first], 2: [short, long_prompt], 3: [in_a_used_row], 100: [after_a_pause] * 2}

    updates = run_schedule(model, joining, leaving={3: [0]})

    requests = [request for group in joining.values() for request in group]
    assert (updates[0].passes, updates[0].finish) == (3, None)
    for update, request in zip(updates[1:], requests[1:], strict=True):
        [alone] = model.generate([request])
        assert (update.tokens, update.finish) == (alone.tokens, "length")
        if options.get("mode") not in ("auto", "speculative"):  # whose drafts suit the room in a pass
            assert update.passes == alone.passes
    if model.objective.causal:
        assert any(after[0] > before[0] for before, after in cache_sizes)
        assert any(after[1] > before[1] for before, after in cache_sizes)


def test_sequences_in_different_modes_share_a_pass(shapes):
    model = random_model("block", seq_len=8)
    requests = [make_request(2 + seed, 14, seed, mode=mode) for seed, mode in enumerate(MODES)]
    updates = run_schedule(model, joining={step: [request] for step, request in enumerate(requests)}, leaving={})
    assert [update.tokens for update in updates] == [model.generate([request])[0].tokens for request in requests]


def test_a_cache_that_cannot_grow_does_not_spoil_the_other_sequences(monkeypatch):
    model = random_model("ar", seq_len=8)
    staying = make_request(3, 12, seed=1)
    decoder = Decoder(model.objective, model.new_forward())
    decoder.add(make_request(4, 12, seed=0))
    decoder.add(staying)
    decoder.step()
    decoder.remove(0)
    too_long = decoder.add(make_request(50, 12, seed=2))

    def out_of_memory(cache, rows, capacity):
        raise MemoryError

    monkeypatch.setattr(KVCache, "resized", out_of_memory)
    with pytest.raises(MemoryError):
        decoder.step()
    decoder.remove(too_long.row)
    while decoder.live:
        [last] = decoder.step()
    assert last.tokens == model.generate([staying])[0].tokens
