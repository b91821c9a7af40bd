"""Keeps a draft head in step with its network during RL, which rewards only the causal stream's replies.

The head learns to give that stream's states on those same replies. No other weight gets a gradient from this, so the
policy is what it would be without a head.
"""

import numpy as np
import torch
from torch import Tensor

from nanochat.data.conversation import span_end_tokens
from nanochat.data.tokenizer import Tokenizer
from nanochat.model.config import round_up
from nanochat.model.gpt import GPT, IGNORE
from nanochat.objectives import draft
from nanochat.objectives.batch import Batch, hidden_states
from nanochat.objectives.protocol import Objective

Reply = tuple[list[int], np.ndarray]  # its tokens, and which of them were drawn


def make_batch(
    objective: Objective, tokenizer: Tokenizer, prompt: list[int], replies: list[Reply], rng: np.random.Generator
) -> Batch:
    """A fine-tuning batch with a row for each reply to one prompt."""
    longest = len(prompt) + max(len(tokens) for tokens, _ in replies)
    shape = (len(replies), round_up(longest, objective.lookahead))
    inputs = torch.full(shape, tokenizer.bos)
    targets = torch.full(shape, IGNORE)
    for row, (tokens, was_drawn) in enumerate(replies):
        end = len(prompt) + len(tokens)
        inputs[row, :end] = torch.tensor(prompt + tokens)
        targets[row, len(prompt) - 1 : end - 1] = torch.from_numpy(np.where(was_drawn, tokens, IGNORE))
    # It counts no tokens, because the trainer divides the policy's loss by their number.
    packed = Batch(inputs, targets, weights=(targets != IGNORE).float(), n_tokens=0, causal=True)
    [batch] = objective.chat_batches(packed, span_end_tokens(tokenizer), rng, validation=False)
    return batch


def loss(network: GPT, batch: Batch) -> Tensor:
    """It has the head's gradient and the value 0, so that the loss in the log is the policy's."""
    assert batch.draft_blocks
    with torch.no_grad():
        hidden = hidden_states(network, batch)
    states = draft.head_states(network, hidden, batch.draft_blocks)
    error = draft.state_loss(states, hidden, batch.draft_blocks)
    return error - error.detach()
