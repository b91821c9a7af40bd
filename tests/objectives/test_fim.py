"""Fill in the middle, and the least length of a response."""

import numpy as np
import pytest
import torch
from helpers import random_model
from pytest import approx

from nanochat.inference.sampling import SamplingParams
from nanochat.inference.sequence import GenerationRequest
from nanochat.objectives.noise import Noise

BOS = 0
SUFFIX = 102
TEXT = 103


def packed_rows(n_rows, length=64):
    """Documents of 0 to 20 tokens, each of which counts up from 1."""
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(n_rows):
        row = [token for size in rng.integers(21, size=length) for token in range(size + 1)]
        rows.append(row[: length + 1])
    return torch.tensor(rows)


def documents(row):
    return [part[1:].tolist() for part in np.split(row.numpy(), np.flatnonzero(row == BOS))[1:]]


def fim_objective(share):
    return random_model("block", vocab_size=101, seq_len=64, fim_share=share).objective


def test_a_rearranged_document_is_the_prompt_of_its_gap_and_then_the_middle():
    objective = fim_objective(0.3)
    rows = packed_rows(300)
    changed = []
    for before, after in zip(rows, objective.training_rows(rows, Noise(0, 0, 0, 300)), strict=True):
        # The markers push tokens off the row's end, so the last documents may be cut short.
        for old, new in zip(documents(before), documents(after)[:-2], strict=False):
            if old:
                changed.append(new != old)
            if new != old:
                cut = len(new) - 1 - new.index(TEXT)
                for given in range(cut + 1):
                    prompt = objective.fim_prompt(BOS, old[:given], old[cut:])
                    assert [BOS, *new] == prompt + old[given:cut]
    assert np.mean(changed) == approx(0.3, abs=0.03)


def test_the_last_document_of_a_row_ends_too():
    rows = torch.tensor([[BOS, *range(1, 65)]])
    [row] = fim_objective(1.0).training_rows(rows, Noise(0, 0, 0, 1))
    assert row[-1] == BOS
    assert sorted(row.tolist()) == [BOS, BOS, *range(1, 62), SUFFIX, TEXT]


def test_a_row_is_rearranged_alike_in_any_batch_and_anew_at_each_step():
    objective = fim_objective(0.5)
    rows = packed_rows(8)
    together = objective.training_rows(rows, Noise(1, 5, 0, 8))
    assert torch.equal(together[6:], objective.training_rows(rows[6:], Noise(1, 5, 0, 2)))
    assert not torch.equal(together, objective.training_rows(rows, Noise(1, 6, 0, 8)))


def test_markers_are_read_and_never_scored():
    model = random_model("block", vocab_size=101, seq_len=64, fim_share=1.0)
    rows = model.objective.training_rows(packed_rows(16), Noise(0, 0, 0, 16))
    for objective in (model.objective, model.objective.causal_stream):
        batch = objective.training_batch(rows, Noise(0, 0, 0, 16))
        scored = batch.targets[batch.weights > 0]
        assert {SUFFIX, TEXT} <= set(batch.inputs.flatten().tolist())
        assert 0 <= scored.min() <= scored.max() < 101
        assert objective.loss(model.network, batch).isfinite()


def test_a_model_that_did_not_learn_it_has_no_prompt():
    assert fim_objective(0.0).fim_prompt(BOS, [1], [2]) is None
    assert fim_objective(0.5).fim_prompt(BOS, [1], []) == [BOS, 1]


@pytest.mark.parametrize(
    ("name", "options"),
    [("ar", {}), ("diffusion", {}), *(("block", {"mode": mode}) for mode in ("causal", "speculative", "diffusion"))],
)
def test_no_response_stops_before_its_least_length(name, options):
    model = random_model(name)
    stop = range(6)
    for least in (0, 5):
        requests = [
            GenerationRequest([7], 12, SamplingParams(seed=seed, **options), stop, min_tokens=least)
            for seed in range(24)
        ]
        assert min(len(update.tokens) for update in model.generate(requests)) == least
