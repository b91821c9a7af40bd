"""Scoring with a large vocabulary, whose logits can take more memory than the weights."""

import numpy as np
import pytest
import torch

from nanochat.inference.batching import MAX_LOGITS, PrefixTrees
from nanochat.inference.scoring import ScoringRequest
from nanochat.model.config import GPTConfig
from nanochat.model.gpt import GPT


@pytest.mark.parametrize("vocab_size", [2**15, 2**16, 2**17])
def test_a_batch_off_the_cpu_is_as_large_as_its_logits_allow(vocab_size):
    network = GPT(GPTConfig(128, vocab_size, 1, 1, 1, 32), torch.device("meta"), torch.float32)
    tokens = np.arange(128)
    requests = [ScoringRequest(tokens, positions=tokens, targets=tokens, prefix_group=group) for group in range(300)]
    most_requests = max(map(len, PrefixTrees(network).batches(requests)))
    assert most_requests * len(tokens) * vocab_size == MAX_LOGITS
