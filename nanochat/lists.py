"""Writing and scoring a list of any length, in batches of a bounded size.

The Python API and the adapter for lm-evaluation-harness share this. Results come as soon as they are ready, so that a
caller can save them, or keep only the part that it needs.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nanochat.common.errors import UserError
from nanochat.data.tokenizer import Tokenizer
from nanochat.engine import CommittedText, Engine
from nanochat.inference.sampling import noise_key
from nanochat.inference.scoring import Scorer, Scoring, ScoringRequest, Span
from nanochat.inference.sequence import GenerationRequest, Update

BATCH_ROWS = 64
WHOLE_TEXT_CPU_ROWS = 32  # a model without a KV cache keeps a CPU busy with so many, and more only add padding
BATCH_TOKENS = 2**14
SCORED_TOKENS = 2**18  # of the scoring requests that are held at once. The backend makes smaller batches of them.


# Writing


class BatchLimit(NamedTuple):
    rows: int  # texts that are written at once
    tokens: float = math.inf  # that they may come to, with their prompts and padding

    @classmethod
    def default(cls, engine: Engine) -> "BatchLimit":
        is_whole_text_on_cpu = not engine.model.objective.causal and engine.model.network.device.type == "cpu"
        return cls(WHOLE_TEXT_CPU_ROWS if is_whole_text_on_cpu else BATCH_ROWS, BATCH_TOKENS)


class Response:
    """What one request has written so far."""

    def __init__(self, engine: Engine, request: GenerationRequest, stop: Sequence[str], keeps_history: bool):
        self.request = request
        self.committed = CommittedText(engine, request, stop)
        self.text = ""
        self.passes = 0
        self.keeps_history = keeps_history
        # Each update holds only the tokens that were not yet committed, or the history would grow quadratically.
        self._history: list[Update] = []
        self._tokens: list[int] = []

    def take(self, update: Update) -> str:
        """Returns the text that the update adds."""
        piece = self.committed.take(update)
        self.text += piece
        self.passes = update.passes
        self._tokens = update.tokens
        if self.keeps_history:
            self._history.append(update._replace(tokens=update.tokens[update.committed :]))
        return piece

    @property
    def tokens(self) -> list[int]:
        """Those of the text. If a stop text ended it, they go on to the token that completed that."""
        return self._tokens[: self.committed.n_tokens]

    def updates(self) -> Iterator[Update]:
        """As they came, if it keeps its history."""
        for update in self._history:
            yield update._replace(tokens=self._tokens[: update.committed] + update.tokens)


def repeat_numbers(items: Iterable[Hashable]) -> list[int]:
    """For each item, how many equal ones come before it. Repeats of a prompt need different noise."""
    seen: Counter[Hashable] = Counter()
    numbers = []
    for item in items:
        numbers.append(seen[item])
        seen[item] += 1
    return numbers


def with_seed(request: GenerationRequest, seed: int) -> GenerationRequest:
    return replace(request, sampling=replace(request.sampling, seed=seed))


def repeated(request: GenerationRequest, repeat: int) -> GenerationRequest:
    """A further sample, or for repeat 0 the request itself. Its seed is a hash, so seeds 1 and 2 share no sample."""
    return with_seed(request, noise_key(request.sampling.seed, repeat, 0)) if repeat else request


def write(
    engine: Engine,
    requests: Sequence[GenerationRequest],
    stop_texts: Sequence[Sequence[str]],
    limit: BatchLimit,
    keeps_history: bool = False,
) -> Iterator[tuple[int, Response]]:
    """Each request's index and whole response, in the order in which they end. A text that has ended costs no more."""
    for batch in _batches(requests, limit):
        responses = [Response(engine, requests[index], stop_texts[index], keeps_history) for index in batch]
        ended: set[int] = set()
        for update in engine.model.decode([requests[index] for index in batch], abandoned=ended):
            response = responses[update.row]
            response.take(update)
            if response.committed.finish:
                ended.add(update.row)
                yield batch[update.row], response


def _batches(requests: Sequence[GenerationRequest], limit: BatchLimit) -> Iterator[list[int]]:
    """Indices of requests of similar length. The longest come first, so that a lack of memory shows at once."""
    lengths = [len(request.prompt) + request.max_tokens for request in requests]
    order = sorted(range(len(requests)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        n_rows = max(1, int(min(limit.rows, limit.tokens / lengths[order[start]])))
        yield order[start : start + n_rows]
        start += n_rows


# Scoring


class Scored(NamedTuple):
    """A text's left-to-right likelihood."""

    log_prob: float  # in nats
    token_ids: list[int]  # those that were scored
    log_probs: list[float]  # of each, given all before it
    is_greedy: bool  # whether each was the likeliest token in its place


def make_span(tokenizer: Tokenizer, opening: list[int], context: str, text: str) -> Span:
    """The two texts are tokenized as one, after `opening`. Scoring starts at the first token that `context` lacks."""
    given = tokenizer.encode(context.rstrip())  # a space at its end belongs to the next word's token
    whole = tokenizer.encode(context + text)
    n_shared = 0
    while n_shared < min(len(given), len(whole)) and given[n_shared] == whole[n_shared]:
        n_shared += 1
    return Span(np.array(opening + whole), start=len(opening) + n_shared)


def score(scorer: Scorer, spans: Iterable[Span]) -> Iterator[Scored]:
    """The score of each span, in order. Neighbours with one context share the work of reading it."""
    unfinished: list[Scored] = []  # the parts of a span that has so far had some of its requests
    for chunk in _request_chunks(scorer, spans):
        results = iter(scorer.run([request for request in chunk if request is not None]))
        for request in chunk:
            if request is None:
                yield _join(unfinished)
                unfinished = []
                continue
            result = next(results)
            log_probs = (request.weight * result.target).tolist()
            is_greedy = bool(result.is_best.all())
            unfinished.append(Scored(request.weight * result.total, request.targets.tolist(), log_probs, is_greedy))


def _request_chunks(scorer: Scorer, spans: Iterable[Span]) -> Iterator[list[ScoringRequest | None]]:
    """The spans' requests, with None after each span's last.

    A chunk may end within a span, since a denoiser has a request for every token, and each holds the whole text.
    """
    chunk: list[ScoringRequest | None] = []
    n_tokens = 0
    for span in _in_prefix_groups(spans):
        has_text = span.start < len(span.tokens)
        for request in scorer.rules.scoring_requests(span, Scoring()) if has_text else ():
            if n_tokens >= SCORED_TOKENS:
                yield chunk
                chunk = []
                n_tokens = 0
            chunk.append(request)
            n_tokens += len(request.tokens)
        chunk.append(None)
    yield chunk


def _in_prefix_groups(spans: Iterable[Span]) -> Iterator[Span]:
    group = 0
    last_context = None
    for span in spans:
        context = span.tokens[: span.start].tolist()
        if context != last_context or len(context) == 1:  # BOS alone is not worth sharing
            group += 1
        last_context = context
        yield span._replace(prefix_group=group)


def _join(parts: list[Scored]) -> Scored:
    log_prob = sum((part.log_prob for part in parts), 0.0)
    if math.isnan(log_prob):
        raise UserError("The model's output is NaN. If it runs in float16, which can overflow, use float32.")
    token_ids = [token for part in parts for token in part.token_ids]
    log_probs = [value for part in parts for value in part.log_probs]
    return Scored(log_prob, token_ids, log_probs, all(part.is_greedy for part in parts))
