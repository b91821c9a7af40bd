"""CORE: prompts, shots and scored spans as in nanochat. Only a span's log-probability is the model's business."""

import os
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nanochat.errors import UserError
from nanochat.evals.bundle import Task
from nanochat.objectives.scoring import Scorer, Scoring, Span
from nanochat.runtime import Runtime

Encode = Callable[[str], list[int]]  # text to BOS and its tokens
Record = dict[str, Any]
ITEMS_AT_ONCE = 32  # enough to fill batches, few enough that memory stays level


@dataclass(frozen=True)
class Items:
    """A task's items in scoring order. Prompts are made when asked for."""

    task: Task
    records: list[tuple[int, Record]]  # those that are scored, then any that serve only as shots
    count: int
    encode: Encode

    def prompts(self, index: int) -> list[str]:
        """One for each option. For language modelling, the prompt without and then with its continuation."""
        others = random.Random(1234 + index).sample(range(len(self.records) - 1), self.task.shots)
        shots = (self.records[other + (other >= index)][1] for other in others)
        solved = "".join(self._texts(shot)[shot["gold"] if self.has_options else -1] + "\n\n" for shot in shots)
        prompts = [solved + text for text in self._texts(self.records[index][1])]
        return prompts if self.has_options else [prompts[0].strip(), prompts[1]]

    @property
    def has_options(self) -> bool:
        return self.task.kind != "language_modeling"

    def _texts(self, record: Record) -> list[str]:
        delimiter = self.task.delimiter
        if self.task.kind == "multiple_choice":
            return [record["query"] + delimiter + choice for choice in record["choices"]]
        if self.task.kind == "schema":
            return [context + delimiter + record["continuation"] for context in record["context_options"]]
        context = record["context"].strip() + delimiter
        return [context, context + record["continuation"]]

    def spans(self, index: int) -> list[Span]:
        """Every span has at least one token, even where one option is the start of all the others."""
        rows = [self.encode(prompt) for prompt in self.prompts(index)]
        if self.task.kind == "schema":
            shared = min(_common_length([row[::-1] for row in rows]), min(map(len, rows)) - 1)
            return [Span(np.array(row), len(row) - max(1, shared), index) for row in rows]
        scored = rows if self.has_options else rows[1:]
        start = max(1, min(_common_length(rows), min(map(len, scored)) - 1))
        return [Span(np.array(row), start, index) for row in scored]


def _common_length(rows: list[Any]) -> int:
    return len(os.path.commonprefix(rows))  # it works on any sequences


def make_items(task: Task, encode: Encode, max_per_task: int) -> Items:
    """As in nanochat, shots come from the items kept, so `max_per_task` changes them."""
    records = task.read()
    random.Random(1337).shuffle(records)
    count = len(records) if max_per_task == -1 else min(max_per_task, len(records))
    return Items(task, records[: max(count, task.shots + 1)], count, encode)


def evaluate(
    scorer: Scorer, items: Items, scoring: Scoring, runtime: Runtime, advance: Callable[[int], object] = id
) -> list[Record]:
    """A result for each item, on every rank. `advance` is told how many more are done."""
    mine = range(runtime.rank, items.count, runtime.world_size)
    results: dict[int, Record] = {}
    for start in runtime.until_stopped(range(0, len(mine), ITEMS_AT_ONCE)):
        spans = {index: items.spans(index) for index in mine[start : start + ITEMS_AT_ONCE]}
        flat = [span for options in spans.values() for span in options]
        scores = iter(scorer.log_probs(flat, scoring) if items.has_options else scorer.is_greedy(flat, scoring))
        for index, options in spans.items():
            line, record = items.records[index]
            result: Record = {"line": line, "tokens": max(len(span.tokens) for span in options)}
            result["scored"] = sum(len(span.tokens) - span.start for span in options)
            result["causal"] = sum(map(scorer.causal_tokens, options))
            if items.has_options:
                losses = [-next(scores) / (len(span.tokens) - span.start) for span in options]
                if not np.isfinite(losses).all():
                    raise UserError(f"The model's loss on {items.task.label} is not finite. Use another checkpoint.")
                result |= {"correct": losses.index(min(losses)) == record["gold"], "mean_losses": losses}
            else:
                result["correct"] = next(scores)
            results[index] = result
        advance(len(spans))
    for share in runtime.gather(results):
        results = results | share
    return [results[index] for index in range(items.count)]


def accuracy(results: list[Record]) -> float:
    return sum(result["correct"] for result in results) / len(results)
