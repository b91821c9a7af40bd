"""How a bidirectional model finds the length of a gap.

Put n masks after the first text, and ask how likely the second text is to start right after them. That is
p(after | before, n), summed over all that the gap could hold, so no length has to be filled to be judged. By Bayes'
rule it is all that the posterior of n needs, beside a prior. All the lengths are scored in one batch, and only the
best few are filled.
"""

import numpy as np

from nanochat.engine import Engine
from nanochat.inference.scoring import Scorer, ScoringRequest
from nanochat.inference.sequence import MASK, GenerationRequest, Update
from nanochat.infill import edges
from nanochat.infill.candidates import (
    NO_MIDDLE,
    SCORED_CONTEXT,
    Candidate,
    CountingBackend,
    Plan,
    decode_together,
    edge_candidates,
    log_likelihoods,
    rank,
    within_limits,
)
from nanochat.infill.gap import Gap
from nanochat.infill.templates import fill_request
from nanochat.objectives.mdlm import MaskedDiffusion

N_LENGTHS = 32  # that are tried, from the least that is allowed
N_FILLED = 3  # of those. With more, the likeliest text would too often be merely the shortest.
N_EDGE_LENGTHS = 12  # over which the tokens at the gap's edges are guessed


def plan(engine: Engine, gap: Gap) -> Plan:
    """Rank the lengths while they are still masks, fill the best few, and keep the likeliest text."""
    if gap.is_exact:
        [only] = _with_each_length(engine, gap, [Candidate()])
        updates = engine.model.decode([_request(engine, gap, only)])
        return Plan(only, (_middle_alone(update, only) for update in updates), passes=0)

    tokenizer = engine.tokenizer
    left = edges.left_edge(tokenizer, gap.before)
    right = edges.right_edge(tokenizer, gap.after)
    pairs = [Candidate()]
    joins: list[Candidate] = []
    backend = CountingBackend(engine.model.scorer.backend, gap.pause)
    scorer = Scorer(engine.model.objective, backend)
    if left.fragment or right.fragment:
        probabilities = edges.edge_probabilities(scorer, _edge_requests(engine, gap, left, right))
        pairs, joins = edge_candidates(left, right, probabilities)

    # If no completion fits the limits, the texts stay as they were typed.
    candidates = _with_each_length(engine, gap, pairs) or _with_each_length(engine, gap, [Candidate()])
    candidates += within_limits(tokenizer, gap, joins)
    shortlist = rank(scorer, tokenizer, gap, candidates)[:N_FILLED]
    chosen = _best_filling(engine, scorer, gap, shortlist)
    return chosen._replace(passes=chosen.passes + backend.passes)


def _objective(engine: Engine) -> MaskedDiffusion:
    assert isinstance(engine.model.objective, MaskedDiffusion)
    return engine.model.objective


def _edge_requests(engine: Engine, gap: Gap, left: edges.Edge, right: edges.Edge) -> list[ScoringRequest]:
    """The texts without their fragments, around gaps of several lengths."""
    objective = _objective(engine)
    bos, *context = [*gap.prompt, *left.rest]
    before = [bos, *context[-SCORED_CONTEXT:]]
    after = [*right.rest, *gap.closing][:SCORED_CONTEXT]
    shortest = max(1, gap.min_tokens)
    requests = []
    for length in range(shortest, gap.max_tokens + 1)[:N_EDGE_LENGTHS]:
        tokens = np.array([*before, *[objective.mask_id] * length, *after])
        first_and_last = np.array([len(before), len(before) + length - 1])
        positions = first_and_last - 1 if objective.recipe.shift else first_and_last
        requests.append(ScoringRequest(tokens, positions, targets=tokens[first_and_last]))
    return requests


def _with_each_length(engine: Engine, gap: Gap, pairs: list[Candidate]) -> list[Candidate]:
    mask_id = _objective(engine).mask_id
    candidates = []
    for pair in pairs:
        n_completing = pair.n_tokens(engine.tokenizer)
        lengths = range(max(0, gap.min_tokens - n_completing), gap.max_tokens - n_completing + 1)
        candidates += [pair._replace(middle=(mask_id,) * length) for length in lengths[:N_LENGTHS]]
    return candidates


def _best_filling(engine: Engine, scorer: Scorer, gap: Gap, shortlist: list[Candidate]) -> Plan:
    """Fill them all in one batch, and keep the likeliest text. A length can look right and yet have no good filling."""
    masked = [candidate for candidate in shortlist if candidate.middle]
    histories = decode_together(engine.model, gap, [_request(engine, gap, candidate) for candidate in masked])
    history_of = {candidate: NO_MIDDLE for candidate in shortlist if not candidate.middle}
    for candidate, history in zip(masked, histories, strict=True):
        updates = [_middle_alone(update, candidate) for update in history]
        history_of[candidate._replace(middle=tuple(updates[-1].tokens))] = updates
    filled = list(history_of)
    scores = log_likelihoods(scorer, engine.tokenizer, gap, filled, with_middles=True)
    best = filled[scores.argmax()]
    passes = max(history[-1].passes for history in history_of.values()) - history_of[best][-1].passes
    return Plan(best, history_of[best], passes)


def _request(engine: Engine, gap: Gap, candidate: Candidate) -> GenerationRequest:
    before, after = candidate.sides(engine.tokenizer, gap)
    opening = GenerationRequest([*gap.prompt, *before], gap.max_tokens, gap.sampling)
    return fill_request(engine, opening, [MASK] * len(candidate.middle) + after, gap.closing)


def _middle_alone(update: Update, candidate: Candidate) -> Update:
    """Without the text after the gap, which is part of the request's template."""
    length = len(candidate.middle)
    return update._replace(tokens=update.tokens[:length], committed=min(update.committed, length))
