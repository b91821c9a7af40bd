"""--noise-schedule cosine. `test_mdlm.py` checks that its loss has the ELBO's expectation."""

import math

import pytest
import torch
from helpers import CPU, Stub, metrics, random_model, read_json, train
from pytest import approx

from nanochat.checkpoint import catalog
from nanochat.inference.sampling import SamplingParams
from nanochat.inference.sequence import MASK, GenerationRequest
from nanochat.objectives import mdlm
from nanochat.objectives.noise import Noise
from scripts import generate


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_elbos_weight_follows_from_the_schedule(schedule):
    t = torch.linspace(mdlm.EPS, 1, 50, dtype=torch.float64, requires_grad=True)
    mask_probability = mdlm.mask_probability(t, schedule)
    [slope] = torch.autograd.grad(mask_probability.sum(), t)
    torch.testing.assert_close(mdlm.elbo_weight(t, schedule), slope / mask_probability)
    assert mdlm.mask_probability(torch.tensor([0.0, 1.0]), schedule).tolist() == approx([0, 1], abs=1e-6)


def test_cosine_masks_fewer_tokens_in_training_and_the_same_ones_in_validation():
    linear = random_model("diffusion").objective
    cosine = random_model("diffusion", noise_schedule="cosine").objective
    rows = torch.zeros(100, 202).long()
    batch = cosine.training_batch(rows, Noise(0, 0, 0, 100))
    assert (batch.inputs == cosine.mask_id).float().mean() == approx(1 - 2 / math.pi, abs=0.015)
    linear_batch = linear.validation_batch(rows, Noise(0, 0, 0, 100))
    cosine_batch = cosine.validation_batch(rows, Noise(0, 0, 0, 100))
    assert torch.equal(linear_batch.inputs, cosine_batch.inputs)
    assert torch.equal(linear_batch.weights, cosine_batch.weights)


@pytest.mark.parametrize("refine", [0, 0.2])
def test_ancestral_sampling_follows_the_cosine(refine):
    stub = Stub(2, lambda text: [[0.5, 0.5]] * len(text))
    stub.objective = random_model("diffusion", 2, seq_len=1001, noise_schedule="cosine").objective
    updates = stub.decode([GenerationRequest([0], 1000, SamplingParams(block=1000, steps=5, refine=refine))])
    visible = [sum(token != MASK for token in update.tokens) for update in updates]
    assert visible == approx([1000 * math.cos(math.pi / 2 * t) for t in (1, 0.8, 0.6, 0.4, 0.2, 0)], abs=45)


def test_a_cosine_model_trains_is_stored_and_samples(small, tmp_path):
    train("--objective=diffusion", "--noise-schedule=cosine", "--num-iterations=12", "--eval-every=12")
    bpb = [record["val/bpb"] for record in metrics(small, "diffusion-d2") if "val/bpb" in record]
    assert bpb[-1] < bpb[0]
    objective = catalog.find("diffusion-d2").load(CPU).objective
    assert objective.recipe.noise_schedule == "cosine"
    assert "cosine schedule" in objective.title
    generate.main(["--model-tag=diffusion-d2", "--order=ancestral", "--length=8", f"--json={tmp_path / 'out.json'}"])
    assert read_json(tmp_path / "out.json")["tokens"] == 8
