"""A training batch, and the network's pass over it. B is rows, T is tokens a row, and C is the network's width."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from nanochat.common.runtime import to_device
from nanochat.model.attention import Segments
from nanochat.model.gpt import GPT


class DraftBlocks(NamedTuple):
    """N blocks of K tokens for a draft head. An index is into the batch's positions, with its rows laid end to end."""

    predictors: Tensor  # (N, K) indices: of the clean stream's output for each token. The first is s_0.
    slots: Tensor  # (N, K-1) indices: of h_1 ... h_{K-1}
    tokens: Tensor  # (N, K): IGNORE from the first that is not learned


class Batch(NamedTuple):
    """Host tensors, made in another thread during the step before."""

    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T): what the output at each position predicts; IGNORE where no draw could have scored one
    weights: Tensor  # (B, T): of each position in the loss; 0 where it is not scored
    n_tokens: int  # the trainer divides a step's summed loss by the sum of these
    causal: bool = False
    segments: Segments | None = None  # who sees whom, if a row is not one plain text
    t: Tensor | None = None  # (B,): each row's timestep, if the objective has one
    draft_blocks: DraftBlocks | None = None  # see `draft.py`

    def pinned(self) -> "Batch":
        """In page-locked memory, from which a card copies without holding up the host."""
        return self._replace(
            inputs=self.inputs.contiguous().pin_memory(),
            targets=self.targets.contiguous().pin_memory(),
            weights=self.weights.contiguous().pin_memory(),
        )


class Example(NamedTuple):
    """The same for one conversation, as arrays of one length, to be packed into a row with others."""

    inputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    segments: Segments | None = None  # of (length,) tensors, if the example is not one plain text


def hidden_states(network: GPT, batch: Batch, condition: Tensor | None = None) -> Tensor:
    """(B, T, C) on the device, by the compiled network and the fast attention kernels if the run has them.

    `condition` is a (B, C) host tensor: an extra input of the network, such as an embedding of t.
    """
    tokens = to_device(batch.inputs.contiguous(), network.device)
    metadata = network.training_metadata(tokens.size(1), batch.causal, batch.segments)
    if condition is not None:
        condition = to_device(condition, network.device)
    return network(tokens, metadata, condition)
