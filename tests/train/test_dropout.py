"""--dropout acts in training alone, with masks of its own for every pass."""

import pytest
import torch
from helpers import jolted_run, metrics, outcome, signal_at, tiny_run, train

from nanochat.train.loop import dropout_seed


@pytest.mark.parametrize("name", ["ar", "diffusion", "block"])
def test_it_changes_training_and_no_evaluation(small, name):
    flags = [f"--objective={name}", "--eval-every=2"]
    plain = jolted_run(*flags).stage
    dropped = jolted_run(*flags, "--dropout=0.3").stage
    batch = plain.step_data(0).micro_batches[0]
    state = torch.get_rng_state()
    plain_loss = plain.setup.model.loss(batch).item()
    assert dropped.validate(0, False) == plain.validate(0, False)
    assert torch.equal(torch.get_rng_state(), state)  # neither of those drew a mask
    assert len({plain_loss, dropped.setup.model.loss(batch).item(), dropped.setup.model.loss(batch).item()}) == 3


def test_it_resumes_bit_for_bit(small):
    train("--dropout=0.3", "--model-tag=whole")
    signal_at(tiny_run("--dropout=0.3"), 2)
    train("--dropout=0.3", "--resume")
    assert outcome(small, "d2") == outcome(small, "whole")
    train("--model-tag=plain")
    assert metrics(small, "plain")[1]["train/loss_step"] != metrics(small, "d2")[1]["train/loss_step"]
    assert len({dropout_seed(seed, step, rank) for seed in (0, 1) for step in (0, 1) for rank in (0, 1)}) == 8


def test_it_compiles_into_one_graph(small):
    stage = jolted_run("--dropout=0.3").stage
    model = stage.setup.model
    model.network._compiled_call_impl = torch.compile(model.network._call_impl, backend="eager", fullgraph=True)
    batch = stage.step_data(0).micro_batches[0]
    assert model.loss(batch) != model.loss(batch)
    with torch.no_grad():
        assert model.loss(batch) == model.loss(batch)
