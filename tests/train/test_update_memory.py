"""What the update holds beside the weights and the moments. On one card, that decides how large a model can be."""

import weakref

from helpers import jolted_run


def test_no_gradient_outlives_its_stacked_copy(small):
    run = jolted_run("--num-iterations=1")
    gradients = []
    for matrix in run.model.network.transformer.h.parameters():
        matrix.register_post_accumulate_grad_hook(lambda matrix: gradients.append(weakref.ref(matrix.grad)))
    muon = run.optimizer.muon
    n_alive = []

    def counting_muon(*tensors, **arguments):
        n_alive.append(sum(gradient() is not None for gradient in gradients))
        muon(*tensors, **arguments)

    run.optimizer.muon = counting_muon
    run.train()
    assert gradients and set(n_alive) == {0}
