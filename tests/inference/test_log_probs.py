"""The log-probabilities that decoding reports, against those that scoring gives."""

import numpy as np
import pytest
import torch
from helpers import random_model

from nanochat.inference.sampling import SamplingParams, sample
from nanochat.inference.scoring import Scoring, Span
from nanochat.inference.sequence import GenerationRequest, Tool

PROMPT = [1]


def decode(model, request):
    """The tokens, and the last log-probabilities reported for each. Another sequence shares the passes."""
    other = GenerationRequest([5], 9, SamplingParams(mode=request.sampling.mode))
    updates = [update for update in model.decode([other, request]) if update.row == 1]
    reported = {event.position: event.log_probs for update in updates for event in update.events}
    return updates[-1].tokens, [reported[position] for position in range(len(updates[-1].tokens))]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ar", {}),
        ("diffusion", {"order": "left-to-right"}),
        *(("block", {"mode": mode}) for mode in ("causal", "speculative", "auto", "parallel")),
    ],
    ids=str,
)
def test_they_add_up_to_the_likelihood_whatever_the_temperature_and_the_bans(name, options):
    model = random_model(name, seq_len=64)
    sampling = SamplingParams(temperature=1.7, top_k=6, logprobs=11, **options)
    tokens, log_probs = decode(model, GenerationRequest(PROMPT, 16, sampling, banned=[3]))

    if options.get("mode") == "parallel":
        stream = model.objective.parallel_stream(with_masks=True)
        batch = stream.validation_batch(torch.tensor([PROMPT + tokens]), None)
        expected = -stream.validation_loss(model.network, batch).item()
    else:
        exact = model.causal_stream or model
        [expected] = exact.scorer.log_probs([Span(np.array(PROMPT + tokens), len(PROMPT))], Scoring())
    assert sum(each.drawn for each in log_probs) == pytest.approx(expected, abs=1e-3)
    for token, each in zip(tokens, log_probs, strict=True):
        assert dict(each.top)[token] == each.drawn
        assert np.exp([value for _, value in each.top]).sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("options", [{"order": "confidence"}, {"refine": 0.4}, {"steps": 2}], ids=str)
def test_every_token_has_them_but_a_tools_output(options):
    model = random_model("diffusion", seq_len=64)
    sampling = SamplingParams(temperature=5, logprobs=11, block=8, **options)
    request = GenerationRequest(PROMPT, 40, sampling, tool=Tool(end=7, call=lambda tokens: [0]), banned=[0])
    tokens, log_probs = decode(model, request)
    assert 0 in tokens
    for token, each in zip(tokens, log_probs, strict=True):
        assert each is None if token == 0 else dict(each.top)[token] == each.drawn


def test_the_entropy_is_that_of_the_tokens_that_are_not_banned():
    logits = 4 * torch.randn(50, 11, generator=torch.Generator().manual_seed(0))
    expected = torch.distributions.Categorical(logits=logits[:, 1:]).entropy()
    sampled = sample(logits, list(range(50)), SamplingParams(order="entropy"), banned=[0])
    assert [each.entropy for each in sampled] == pytest.approx(expected.tolist(), abs=1e-5)
