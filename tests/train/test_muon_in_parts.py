"""A large stack of matrices is updated a few at a time, to bound Muon's temporaries."""

import torch
from helpers import jolted_run

from nanochat.train import optimizer


def trained(tag):
    """The weights, and the shape of each stack that Muon was given."""
    run = jolted_run("--num-iterations=2", f"--model-tag={tag}")
    muon = run.optimizer.muon
    shapes = set()

    def noting_muon(weight, grad, **arguments):
        shapes.add(weight.shape)
        muon(weight, grad, **arguments)

    run.optimizer.muon = noting_muon
    run.train()
    return run.model.network.state_dict(), shapes


def test_the_parts_have_one_shape_and_give_the_same_weights(small, monkeypatch):
    whole, whole_shapes = trained("whole")
    most = 5 * 48 * 48  # of the 12 attention matrices, which 5 does not divide
    monkeypatch.setattr(optimizer, "MUON_CALL_ENTRIES", most)
    in_parts, shapes = trained("parts")
    assert max(shape.numel() for shape in shapes) <= most < max(shape.numel() for shape in whole_shapes)
    assert len(shapes) == len(whole_shapes)
    torch.testing.assert_close(in_parts, whole)
