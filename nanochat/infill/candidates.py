"""Ways to fill a gap, and the rule that ranks them. Both kinds of model propose some, and rank them by

log p(the first tokens of the second text | the first text, the candidate) - LENGTH_PENALTY * its length
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from nanochat.data.tokenizer import Tokenizer
from nanochat.inference.batching import PrefixTrees
from nanochat.inference.scoring import Backend, Scorer, Scoring, ScoringRequest, Span
from nanochat.inference.sequence import GenerationRequest, Update
from nanochat.infill.edges import AS_TYPED, Completion, Edge, both_edges, likeliest_completions
from nanochat.infill.gap import Gap
from nanochat.objectives.language_model import LanguageModel

SCORED_SUFFIX = 4  # tokens after the gap. Later ones hardly depend on how it is filled.
LENGTH_PENALTY = 0.1  # nats a token: a prior for short gaps, which decides where the model cannot tell
PENALISED_TOKENS = 32  # so that the prior never outweighs a long gap that clearly fits
SCORED_CONTEXT = 256  # tokens before the gap that are read to choose among candidates. The filling reads them all.


class Candidate(NamedTuple):
    """The gap holds `left`, which completes the text before it, then `middle`, and then `right`."""

    left: Completion = AS_TYPED
    middle: tuple[int, ...] = ()  # tokens, or the network's masks
    right: Completion = AS_TYPED

    def n_tokens(self, tokenizer: Tokenizer) -> int:
        return len(tokenizer.encode(self.left.text)) + len(self.middle) + len(tokenizer.encode(self.right.text))

    def sides(self, tokenizer: Tokenizer, gap: Gap) -> tuple[list[int], list[int]]:
        """The tokens of the texts before and after `middle`."""
        return tokenizer.encode(gap.before + self.left.text), tokenizer.encode(self.right.text + gap.after)


class Plan(NamedTuple):
    """How a gap will be filled."""

    candidate: Candidate
    updates: Iterable[Update]  # of its middle, as that is written
    passes: int  # that it took to choose, beyond those of the updates


class CountingBackend:
    """Scores as `backend` does, counts the forward passes that it takes, and pauses after each."""

    def __init__(self, backend: Backend, pause: Callable[[], None]):
        self.backend = backend
        self.pause = pause
        self.passes = 0

    def logits(self, requests: Sequence[ScoringRequest]) -> Iterator[tuple[list[int], Tensor]]:
        for batch in self.backend.logits(requests):
            self.passes += 2 if isinstance(self.backend, PrefixTrees) else 1  # a tree's trunk, and then its nodes
            yield batch
            self.pause()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)


NO_MIDDLE = [Update(row=0, events=[], tokens=[], committed=0, passes=0, finish="stop")]


def edge_candidates(left: Edge, right: Edge, probabilities: Tensor) -> tuple[list[Candidate], list[Candidate]]:
    """From (2, V) `edge_probabilities`: the pairs of completions, and those that join the two texts in one token."""
    first, last = probabilities
    lefts = likeliest_completions(left, first) or [AS_TYPED]
    rights = likeliest_completions(right, last) or [AS_TYPED]
    pairs = [Candidate(left=start, right=end) for start, end in itertools.product(lefts, rights)]
    joins = [Candidate(left=inside) for inside in likeliest_completions(both_edges(left, right), first)]
    return pairs, joins


def within_limits(tokenizer: Tokenizer, gap: Gap, candidates: list[Candidate]) -> list[Candidate]:
    return [each for each in candidates if gap.min_tokens <= each.n_tokens(tokenizer) <= gap.max_tokens]


class _Text(NamedTuple):
    """All that the model sees of a candidate. Without a middle, the two sides may meet inside a token."""

    tokens: list[int]
    middle: range | None


def rank(scorer: Scorer, tokenizer: Tokenizer, gap: Gap, candidates: list[Candidate]) -> list[Candidate]:
    """By the rule above, the best first. The middles' own tokens are not scored, or the shortest would always win."""
    scores = log_likelihoods(scorer, tokenizer, gap, candidates, with_middles=False)
    lengths = np.array([len(candidate.middle) for candidate in candidates])
    penalties = LENGTH_PENALTY * np.minimum(lengths, PENALISED_TOKENS)
    return [candidates[index] for index in np.argsort(penalties - scores, kind="stable")]


def log_likelihoods(
    scorer: Scorer, tokenizer: Tokenizer, gap: Gap, candidates: list[Candidate], with_middles: bool
) -> np.ndarray:
    """Of the words at each candidate's edges and the start of the second text, left to right, all together."""
    texts = [_whole_text(tokenizer, gap, candidate) for candidate in candidates]
    # Scoring starts where the texts first differ, and ends SCORED_SUFFIX tokens after they last do.
    start = _count_alike([text.tokens[: text.middle.start] if text.middle else text.tokens for text in texts])
    endings = [text.tokens[text.middle.stop if text.middle else start :] for text in texts]
    n_unscored = max(0, _count_alike([ending[::-1] for ending in endings]) - SCORED_SUFFIX)
    n_dropped = max(0, start - 1 - SCORED_CONTEXT)

    spans = []
    owners = []
    for index, text in enumerate(texts):
        end = len(text.tokens) - n_unscored
        parts = [range(start, end)]
        if text.middle and not with_middles:
            parts = [range(start, text.middle.start), range(text.middle.stop, end)]
        for part in filter(None, parts):
            kept = [tokenizer.bos, *text.tokens[1 + n_dropped : part.stop]]
            spans.append(Span(np.array(kept), part.start - n_dropped))
            owners.append(index)
    return np.bincount(owners, weights=scorer.log_probs(spans, Scoring()), minlength=len(texts))


def decode_together(model: LanguageModel, gap: Gap, requests: list[GenerationRequest]) -> list[list[Update]]:
    """All the updates of each request."""
    histories: list[list[Update]] = [[] for _ in requests]
    for update in model.decode(requests):
        histories[update.row].append(update)
        gap.pause()
    return histories


def _whole_text(tokenizer: Tokenizer, gap: Gap, candidate: Candidate) -> _Text:
    if not candidate.middle:
        text = gap.before + candidate.left.text + candidate.right.text + gap.after
        return _Text([*gap.prompt, *tokenizer.encode(text), *gap.closing], None)
    before, after = candidate.sides(tokenizer, gap)
    start = len(gap.prompt) + len(before)
    tokens = [*gap.prompt, *before, *candidate.middle, *after, *gap.closing]
    return _Text(tokens, range(start, start + len(candidate.middle)))


def _count_alike(texts: list[list[int]]) -> int:
    """How many first tokens they all have in common."""
    columns = zip(*texts, strict=False)
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
