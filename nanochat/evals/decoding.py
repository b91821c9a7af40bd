"""What a way of decoding buys for its forward passes: right replies from a chat model, likely text from a base one."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from nanochat.data import shards
from nanochat.data.conversation import Message
from nanochat.errors import UserError
from nanochat.objectives.base import Objective
from nanochat.objectives.decoding import Job, Sampling, Update
from nanochat.objectives.scoring import Scoring, Span
from nanochat.serve.engine import Engine

ROWS_AT_ONCE = 32
PROMPT_TOKENS = 16


def generate(objective: Objective, jobs: list[Job]) -> Iterator[Update]:
    """Each job gets a seed of its own."""
    jobs = [replace(job, sampling=replace(job.sampling, seed=job.sampling.seed + i)) for i, job in enumerate(jobs)]
    for start in range(0, len(jobs), ROWS_AT_ONCE):
        yield from objective.generate(jobs[start : start + ROWS_AT_ONCE])


def _tokens_a_pass(updates: list[Update]) -> float:
    return sum(len(update.tokens) for update in updates) / sum(update.passes for update in updates)


def answer(
    engine: Engine, questions: list[tuple[str, list[Message]]], max_tokens: int, sampling: Sampling
) -> dict[str, Any]:
    """`questions` are (kind, a conversation that ends with the right reply). A reply must match it exactly, and end."""
    jobs = [engine.chat_job(messages[:-1], max_tokens, sampling)[0] for _, messages in questions]
    updates = list(generate(engine.objective, jobs))
    right = [
        update.finish == "stop" and engine.text(update.tokens) == messages[-1]["content"]
        for update, (_, messages) in zip(updates, questions, strict=True)
    ]
    ended = np.mean([update.finish == "stop" for update in updates])
    return _by_kind(questions, right) | {"ended": ended, "tokens_a_pass": _tokens_a_pass(updates)}


def commonest_answer(questions: list[tuple[str, list[Message]]]) -> dict[str, Any]:
    """The score of always giving the reply that is most often right for the question's kind."""
    replies: dict[str, Counter[str]] = defaultdict(Counter)
    for kind, messages in questions:
        replies[kind][messages[-1]["content"]] += 1
    return _by_kind(questions, [m[-1]["content"] == replies[kind].most_common(1)[0][0] for kind, m in questions])


def _by_kind(questions: list[tuple[str, list[Message]]], right: list[bool]) -> dict[str, Any]:
    kinds, hits = np.array([kind for kind, _ in questions]), np.array(right)
    return {"kinds": {str(kind): hits[kinds == kind].mean() for kind in np.unique(kinds)}, "accuracy": hits.mean()}


def openings(engine: Engine, count: int, n_tokens: int) -> list[list[int]]:
    """The starts of validation documents: a prompt, and the `n_tokens` that really follow it."""
    size = PROMPT_TOKENS + n_tokens
    documents = map(engine.tokenizer.encode_document, shards.documents("val"))
    found = list(itertools.islice((tokens[:size] for tokens in documents if len(tokens) >= size), count))
    if len(found) < max(count, 2):
        raise UserError(f"{len(found)} validation documents have {size} tokens. Lower --max-tokens or --samples.")
    return found


def continue_texts(engine: Engine, judge: Engine, texts: list[list[int]], sampling: Sampling) -> dict[str, Any]:
    """Every sample has the same length: the end of a document does not stop it."""
    jobs = [Job(text[:PROMPT_TOKENS], len(text) - PROMPT_TOKENS, sampling) for text in texts]
    updates = list(generate(engine.objective, jobs))
    samples = [job.prompt + update.tokens for job, update in zip(jobs, updates, strict=True)]
    return judge_texts(judge, samples) | {"tokens_a_pass": _tokens_a_pass(updates)}


def judge_texts(judge: Engine, texts: list[list[int]]) -> dict[str, Any]:
    """Perplexity alone rewards repeating one phrase. The entropy of each sample's own tokens exposes that."""
    log_probs = judge.objective.log_probs([Span(np.array(text), PROMPT_TOKENS) for text in texts], Scoring())
    losses = -np.array(log_probs) / (len(texts[0]) - PROMPT_TOKENS)
    shares = (np.unique(text[PROMPT_TOKENS:], return_counts=True)[1] / (len(text) - PROMPT_TOKENS) for text in texts)
    perplexity = math.exp(losses.mean())
    return {
        "perplexity": perplexity,
        "perplexity_standard_error": perplexity * losses.std(ddof=1) / math.sqrt(len(texts)),
        "entropy": np.mean([-(share * np.log(share)).sum() for share in shares]),
    }
