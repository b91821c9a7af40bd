"""How a causal model fills a gap: it reads both texts first, and then writes the middle until it ends it with BOS.

`objectives/fim.py` has the prompt, and the training that teaches it. A small model often writes the right middle and
then runs on past the place where the second text fits. So the middle is cut where that text is likeliest to start.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nanochat.engine import Engine
from nanochat.inference.scoring import Scorer, ScoringRequest
from nanochat.inference.sequence import GenerationRequest, Update
from nanochat.infill import edges
from nanochat.infill.candidates import (
    NO_MIDDLE,
    Candidate,
    CountingBackend,
    Plan,
    decode_together,
    edge_candidates,
    rank,
    within_limits,
)
from nanochat.infill.gap import Gap, fim_prompt

N_EDGE_LENGTHS = 16  # over which the token at the gap's right edge is guessed


def plan(engine: Engine, gap: Gap) -> Plan:
    """Write a middle for each way to complete the cut words, and keep the start of one that the suffix fits best."""
    if gap.is_exact:
        return Plan(Candidate(), engine.model.decode([_middle_request(engine, gap, Candidate())]), passes=0)

    tokenizer = engine.tokenizer
    left = edges.left_edge(tokenizer, gap.before)
    right = edges.right_edge(tokenizer, gap.after)
    pairs = [Candidate()]
    joins: list[Candidate] = []
    causal = engine.model.causal_stream or engine.model
    backend = CountingBackend(causal.scorer.backend, gap.pause)
    scorer = Scorer(causal.objective, backend)
    passes = 0
    if left.fragment or right.fragment:
        requests, passes = _edge_requests(engine, gap, left, right)
        pairs, joins = edge_candidates(left, right, edges.edge_probabilities(scorer, requests))
    # If no completion fits the limit, the texts stay as they were typed.
    pairs = [pair for pair in pairs if pair.n_tokens(tokenizer) <= gap.max_tokens] or [Candidate()]

    # Write a middle for each pair, in one batch. Each place where one could be cut is a candidate.
    histories = decode_together(engine.model, gap, [_middle_request(engine, gap, pair) for pair in pairs])
    history_of = dict.fromkeys(joins, NO_MIDDLE)
    for pair, history in zip(pairs, histories, strict=True):
        written = tuple(history[-1].tokens)
        for length in range(len(written) + 1):
            history_of[pair._replace(middle=written[:length])] = history
    candidates = within_limits(tokenizer, gap, list(history_of))
    best = rank(scorer, tokenizer, gap, candidates)[0]

    passes += max(history[-1].passes for history in histories) - history_of[best][-1].passes
    return Plan(best, _replay(history_of[best], len(best.middle)), passes + backend.passes)


def _replay(history: list[Update], length: int) -> Iterator[Update]:
    """The middle as it was written. Only its first `length` tokens are ever committed, and the rest go at the end."""
    for update in history[:-1]:
        yield update._replace(committed=min(update.committed, length))
    last = history[-1]
    events = [event for event in last.events if event.position < length]
    yield last._replace(tokens=last.tokens[:length], events=events, committed=length)


def _request(engine: Engine, gap: Gap, before: list[int], after: list[int]) -> GenerationRequest:
    bos = engine.tokenizer.bos
    return GenerationRequest(
        fim_prompt(engine, before, after),
        gap.max_tokens,
        gap.sampling,
        stop=[bos],
        banned=[token for token in engine.tokenizer.special.values() if token != bos],
        min_tokens=gap.min_tokens,
    )


def _middle_request(engine: Engine, gap: Gap, pair: Candidate) -> GenerationRequest:
    """For what goes between two completions, which count towards the gap's limits."""
    request = _request(engine, gap, *pair.sides(engine.tokenizer, gap))
    n_completing = pair.n_tokens(engine.tokenizer)
    return replace(request, max_tokens=gap.max_tokens - n_completing, min_tokens=max(0, gap.min_tokens - n_completing))


def _edge_requests(engine: Engine, gap: Gap, left: edges.Edge, right: edges.Edge) -> tuple[list[ScoringRequest], int]:
    """The texts without their fragments, with middles of several lengths. Also returns the passes that wrote those."""
    request = _request(engine, gap, left.rest, right.rest)
    leading: list[int] = []
    passes = 0
    if right.fragment:  # a middle's last token can be predicted only after those before it
        greedy = replace(gap.sampling, temperature=0)
        limit = min(gap.max_tokens, N_EDGE_LENGTHS)
        [history] = decode_together(engine.model, gap, [replace(request, sampling=greedy, max_tokens=limit)])
        trial = history[-1]
        leading = trial.tokens[:-1]
        passes = trial.passes
    requests = []
    for length in range(len(leading) + 1):
        tokens = np.array(request.prompt + leading[:length])
        positions = np.array([len(request.prompt) - 1, len(tokens) - 1])
        requests.append(ScoringRequest(tokens, positions, targets=tokens[positions]))
    return requests, passes
