"""Decoding for every objective: jobs in, a stream of updates out.

An objective writes one row at a time, as a generator that yields the pass it needs and is sent the logits.
This file runs the rows' passes as one batch, and deals with end tokens, limits and tool calls.
"""

import math
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nanochat.errors import UserError, suggest

MASK = -1  # a position that holds no token yet
BLOCK = 16
ORDERS = ("ancestral", "left-to-right", "confidence", "threshold", "entropy")


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is argmax
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    seed: int = 42
    # For a model that reveals several tokens a pass:
    order: str = "ancestral"
    block: int = BLOCK  # masks worked on at once
    steps: int | None = None  # for each block; None is as many as it has masks
    refine: float = 0.0  # the most likely that a step masks a token again

    def __post_init__(self) -> None:
        limits = {"temperature": (0, 100), "top_k": (0, math.inf), "top_p": (0, 1), "seed": (-(2**63), 2**64 - 1)}
        for name, (low, high) in (limits | {"block": (1, 4096), "steps": (1, 4096), "refine": (0, 1)}).items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise UserError(f"{name} is {value}. It must be from {low} to {high}.")
        if self.order not in ORDERS:
            raise UserError(f"There is no order {self.order!r}. {suggest(self.order, ORDERS)}")
        if self.refine and self.order != "ancestral":
            raise UserError(f"Refinement extends the ancestral order, not {self.order}. Choose ancestral, or drop it.")


class Tool(NamedTuple):
    """When `end` is written, `call` gets the text so far, and what it returns is appended."""

    end: int
    call: Callable[[list[int]], list[int]]


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    stop: Collection[int] = ()  # tokens that end the text, and are left out of it
    tool: Tool | None = None
    # Instead of open-ended text: fill the MASKs of `template`, with none of `banned`. `closing` is seen after it.
    template: list[int] | None = None
    banned: Sequence[int] = ()
    closing: Sequence[int] = ()


class Event(NamedTuple):
    """`position`, counted from the prompt's end, now holds `token`, which may be MASK again."""

    position: int
    token: int
    confidence: float  # the largest probability there, before temperature and top-k


class Update(NamedTuple):
    """One row, before its first pass and after each."""

    row: int
    events: list[Event]  # since its last update
    tokens: list[int]
    settled: int  # how many of the tokens will not change any more
    passes: int
    finish: str | None  # "stop" or "length", on the row's last update


class Pass(NamedTuple):
    tokens: list[int]
    positions: list[int]  # where logits are wanted


Writing = Generator[Pass, Tensor, None]


class Draft:
    """One row's text while it is written."""

    def __init__(self, job: Job):
        self.job = job
        self.rng = torch.Generator().manual_seed(job.sampling.seed)
        self.tokens = list(job.template or [])
        self.ends = set() if job.template else {*job.stop, *([job.tool.end] if job.tool else [])}
        self.events: list[Event] = []
        self.settled = self.passes = 0
        self.finish: str | None = None

    def put(self, position: int, token: int, confidence: float) -> None:
        self.tokens[position] = token
        self.events.append(Event(position, token, confidence))

    def draw(self, positions: list[int], logits: Tensor, greedy: bool = False) -> None:
        """Put a token at each position, from (N, V) float64 logits."""
        sampling = self.job.sampling
        confidence, chosen = logits.softmax(-1).max(-1)
        if sampling.temperature > 0 and not greedy:
            if 0 < sampling.top_k < logits.size(-1):
                logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
            probabilities = ((logits - logits.amax(-1, keepdim=True)) / sampling.temperature).softmax(-1)
            if sampling.top_p < 1:
                ranked, order = probabilities.sort(descending=True)
                probabilities = probabilities.scatter(
                    -1, order, ranked * (ranked.cumsum(-1) - ranked <= sampling.top_p)
                )
            chosen = torch.multinomial(probabilities, 1, generator=self.rng)[:, 0]
        for event in zip(positions, chosen.tolist(), confidence.tolist(), strict=True):
            self.put(*event)

    def settle(self) -> None:
        """Declare the text final up to its first mask or end token."""
        while self.settled < len(self.tokens) and self.tokens[self.settled] not in (MASK, *self.ends):
            self.settled += 1

    def write(self, fill: Callable[["Draft"], Writing]) -> Writing:
        job = self.job
        while MASK in self.tokens if job.template else len(self.tokens) < job.max_tokens:
            yield from fill(self)
            self.settle()
            if job.template:
                continue
            end = self.tokens[self.settled] if self.settled < len(self.tokens) else MASK
            del self.tokens[self.settled :]  # filler, and masks that were only there to look at
            if job.tool and end == job.tool.end:
                forced = [end, *job.tool.call(self.tokens)]
                for token in forced[: job.max_tokens - len(self.tokens)]:
                    self.tokens.append(MASK)
                    self.put(self.settled, token, 1.0)
                    self.settled += 1
            elif end != MASK:
                self.finish = "stop"
                return
        self.settled, self.finish = len(self.tokens), "length"


def run(
    jobs: Sequence[Job], fill: Callable[[Draft], Writing], read: Callable[[dict[int, Pass]], Sequence[Tensor]]
) -> Iterator[Update]:
    """`read` turns the passes of the unfinished rows into each one's logits. Closing the iterator stops the work."""
    drafts = [Draft(job) for job in jobs]
    writers = [draft.write(fill) for draft in drafts]
    answers: dict[int, Tensor | None] = dict.fromkeys(range(len(jobs)))
    while answers:
        passes = {}
        for row, logits in answers.items():
            draft = drafts[row]
            try:
                passes[row] = next(writers[row]) if logits is None else writers[row].send(logits)
            except StopIteration:
                assert draft.finish
            shown = draft.tokens[: draft.job.max_tokens]
            events, draft.events = [event for event in draft.events if event.position < len(shown)], []
            yield Update(row, events, shown, draft.settled, draft.passes, draft.finish)
        answers = {}
        for row, logits in zip(passes, read(passes) if passes else (), strict=True):
            # Sampling is in float64: float32 noise has short tails, which lowers the temperature unseen.
            answers[row] = logits = logits.cpu().double()
            logits[:, list(drafts[row].job.banned)] = -torch.inf
            drafts[row].passes += 1
