"""The left-to-right bpb of validation replies: the figure of fine-tuning that can be compared across objectives.

A diffusion model needs a forward pass for each token, so a sample of the replies' tokens is scored. The sample depends
on the conversations, the tokenizer, the context and the budget. It is the same for every objective, step and seed, and
for any number of ranks.
"""

from typing import NamedTuple

import numpy as np

from nanochat.common.runtime import Runtime
from nanochat.data.conversation import Conversations, render
from nanochat.data.tokenizer import Tokenizer
from nanochat.evals import bpb
from nanochat.inference.scoring import Span
from nanochat.objectives.language_model import LanguageModel
from nanochat.objectives.mdlm_scoring import LOOKAHEAD_MASKS
from nanochat.train.chat_loader import MAX_TOKENS

MAX_CONVERSATIONS = 4096  # to sample from. Validation sets are shuffled, so these are a fair part of a larger one.
MAX_POSITIONS = 8192  # enough for a standard error of about 1%


class ReplyBpb(NamedTuple):
    value: float
    standard_error: float | None  # None if all tokens are of one conversation


def sample_reply_tokens(conversations: Conversations, tokenizer: Tokenizer, length: int, budget: int) -> list[Span]:
    """Ordinary tokens that the assistant wrote, each as a span of one token whose prefix group is its conversation.

    All such tokens within the first `length` of a conversation are equally likely. There are as many as a diffusion
    model can score by being fed about `budget` tokens.
    """
    is_ordinary = tokenizer.token_bytes.numpy() > 0  # (V,)
    texts = []
    candidates = []
    for index in range(min(len(conversations), MAX_CONVERSATIONS)):
        tokens, loss_mask = render(tokenizer, conversations[index], min(length, MAX_TOKENS))
        texts.append(np.array(tokens, np.int32))
        candidates.append(np.flatnonzero(is_ordinary[tokens] & np.array(loss_mask, bool)))
    positions = np.concatenate(candidates)  # (N,)
    owners = np.repeat(np.arange(len(texts)), [len(each) for each in candidates])  # (N,)

    order = np.random.default_rng(bpb.SEED).permutation(len(positions))[:MAX_POSITIONS]
    tokens_fed = np.cumsum(positions[order] + LOOKAHEAD_MASKS)
    n_affordable = max(1, int(np.count_nonzero(tokens_fed <= budget)))
    chosen = np.sort(order[:n_affordable])
    return [
        Span(texts[owner][: position + 1], start=position, prefix_group=owner)
        for owner, position in zip(owners[chosen].tolist(), positions[chosen].tolist(), strict=True)
    ]


def reply_bpb(model: LanguageModel, spans: list[Span], tokenizer: Tokenizer, runtime: Runtime) -> ReplyBpb:
    """Of the whole sample. All ranks call it together, and each scores some of the conversations.

    A model with a causal stream is scored by that, since its replies follow that stream unless another mode is chosen.
    """
    own_spans = [span for span in spans if span.prefix_group % runtime.world_size == runtime.rank]
    scored = bpb.left_to_right(model.causal_stream or model, own_spans, tokenizer, runtime)
    owners = np.concatenate(runtime.gather([span.prefix_group for span in own_spans])).astype(int)

    # A reply's tokens are alike in difficulty, so the independent draws are the conversations and not the tokens.
    bits = np.bincount(owners, weights=scored.bits)
    n_bytes = np.bincount(owners, weights=scored.n_bytes)
    value, standard_error = bpb.ratio_of_sums(bits, n_bytes)
    return ReplyBpb(value, standard_error if np.count_nonzero(n_bytes) > 1 else None)
