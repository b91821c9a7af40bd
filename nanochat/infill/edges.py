"""The words at a gap's edges, which it may cut: "Mia li", a gap, "lo."

A model knows " lives" and " Oslo" as tokens, and has hardly seen " li" or "lo". The same goes for a space that ends
the first text, or is missing from the second. So the fragment at each edge is taken off, and the model is asked which
of the tokens that contain it stands there. For the first text, this is known as token healing.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from nanochat.data.tokenizer import SPECIAL_TOKENS, Tokenizer
from nanochat.inference.scoring import Scorer, ScoringRequest

LONGEST_FRAGMENT = 12  # tokens of the first text, or characters of the second
MOST_COMPLETIONS = 3  # that are tried at an edge
LEAST_SHARE = 0.05  # of the probability of all that fit, for a completion to be tried


class Completion(NamedTuple):
    """Text of the gap's that makes a whole token of a fragment."""

    text: str
    probability: float


AS_TYPED = Completion("", 1.0)


class Edge(NamedTuple):
    rest: list[int]  # the text without the fragment
    fragment: bytes  # empty if no token could complete the text
    completions: dict[int, bytes]  # for each token that may stand there, what it adds. As typed, that is nothing.


def left_edge(tokenizer: Tokenizer, before: str) -> Edge:
    """The fragment is the longest run of last tokens with which a longer token starts."""
    tokens = tokenizer.encode(before)
    for cut in range(max(0, len(tokens) - LONGEST_FRAGMENT), len(tokens)):
        fragment = tokenizer.encoding.decode_bytes(tokens[cut:])
        completions = {
            token: piece.removeprefix(fragment)
            for token, piece in enumerate(_pieces(tokenizer))
            if piece.startswith(fragment) and piece != fragment
        }
        if completions:
            return Edge(tokens[:cut], fragment, completions | {tokens[cut]: b""})
    return Edge(tokens, b"", {})


def right_edge(tokenizer: Tokenizer, after: str) -> Edge:
    """The fragment is the longest start of the first word with which a longer token ends."""
    word = re.split(r"\W", after[:LONGEST_FRAGMENT])[0]
    for cut in range(len(word), 0, -1):
        fragment = word[:cut].encode()
        completions = {
            token: piece.removesuffix(fragment)
            for token, piece in enumerate(_pieces(tokenizer))
            if piece.endswith(fragment) and piece != fragment
        }
        if completions:
            as_typed = tokenizer.encode(word[:cut])[-1]
            return Edge(tokenizer.encode(after[cut:]), fragment, completions | {as_typed: b""})
    return Edge(tokenizer.encode(after), b"", {})


def both_edges(left: Edge, right: Edge) -> Edge:
    """For a gap inside one token, as between " li" and "es"."""
    completions = {
        token: added.removesuffix(right.fragment)
        for token, added in left.completions.items()
        if right.fragment and added.endswith(right.fragment)
    }
    return left._replace(completions=completions)


@lru_cache(maxsize=8)
def _pieces(tokenizer: Tokenizer) -> list[bytes]:
    """The bytes of each ordinary token."""
    return tokenizer.encoding.decode_tokens_bytes(range(tokenizer.vocab_size - len(SPECIAL_TOKENS)))


@torch.no_grad()
def edge_probabilities(scorer: Scorer, requests: Sequence[ScoringRequest]) -> Tensor:
    """(2, V): of a gap's first and last token, which are each request's two positions. It is the requests' mean."""
    logits = torch.cat([batch for _, batch in scorer.backend.logits(requests)])  # (2 * requests, V)
    return logits.float().softmax(-1).view(len(requests), 2, -1).mean(0).cpu()


def likeliest_completions(edge: Edge, probabilities: Tensor) -> list[Completion]:
    """By the (V,) probabilities of the token at that edge, the likeliest first."""
    tokens = [token for token, added in edge.completions.items() if _is_whole_characters(added)]
    if not tokens:
        return []
    shares = probabilities[tokens] / probabilities[tokens].sum()
    best_shares, indices = shares.topk(min(MOST_COMPLETIONS, len(tokens)))
    completions = [
        Completion(edge.completions[tokens[index]].decode(), share)
        for share, index in zip(best_shares.tolist(), indices.tolist(), strict=True)
    ]
    return completions[:1] + [each for each in completions[1:] if each.probability >= LEAST_SHARE]


def _is_whole_characters(piece: bytes) -> bool:
    return piece.decode(errors="ignore").encode() == piece
