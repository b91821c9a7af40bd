"""One text while it is decoded: what was asked for, its state, and what the caller is told after each pass.

A "position" in the response counts from the prompt's end.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from nanochat.inference.sampling import SamplingParams, TokenLogProbs

MASK = -1  # a position of the response that holds no token yet. The network's own mask id is another number.
MOST_BRANCHES = 8  # of a ForwardInput. The KV cache has room for them.


class Tool(NamedTuple):
    """When the token `end` is written, `call` gets the response so far, and what it returns is appended."""

    end: int
    call: Callable[[list[int]], list[int]]


@dataclass(frozen=True)
class GenerationRequest:
    prompt: list[int]
    max_tokens: int
    sampling: SamplingParams
    stop: Collection[int] = ()  # tokens that end the text, and are left out of it
    tool: Tool | None = None
    # Instead of open-ended text: fill the MASKs of `template`. `closing` is seen after it.
    template: list[int] | None = None
    closing: Sequence[int] = ()
    banned: Sequence[int] = ()  # tokens that are never drawn
    min_tokens: int = 0  # the tokens of `stop` cannot be drawn before this many others

    def banned_at(self, position: int) -> tuple[int, ...]:
        """The tokens that cannot be drawn at this position of the response."""
        if position < self.min_tokens:
            return (*self.banned, *self.stop)
        return tuple(self.banned)


class ForwardInput(NamedTuple):
    """One sequence's part of a forward pass."""

    tokens: list[int]  # the whole text, prompt included. A KV cache feeds only what has changed.
    positions: list[int]  # indices into `tokens`, whose outputs are wanted
    predicts: list[int]  # for each of those, the position of the response that it is about
    noisy: int = 0  # for a causal model: how many of the last tokens see each other
    attempt: int = 0  # a token's random draw depends on this, its position and the seed, and on nothing else
    condition: Tensor | None = None  # (C,): an extra input of the network. See GPT.hidden.
    # If the noisy tokens are several blocks of one size: for each, how many clean tokens come before it.
    branches: Sequence[int] = ()


class DraftInput(NamedTuple):
    """What a sequence asks of the draft head after a pass: tokens to follow its last one."""

    positions: list[int]  # indices into that pass's tokens: of the head's first state, and of a slot for each token
    predicts: list[int]  # the positions of the response to draft


class Event(NamedTuple):
    """`position` now holds `token`, which may be MASK again."""

    position: int
    token: int
    confidence: float  # the largest probability there, before temperature and top-k
    log_probs: TokenLogProbs | None = None  # if they were asked for, and the model wrote the token


class Update(NamedTuple):
    """One sequence, before its first pass and after each."""

    row: int  # the sequence's number, in the order in which they joined
    events: list[Event]  # since its last update
    tokens: list[int]
    committed: int  # how many of the tokens will not change any more
    passes: int
    finish: str | None  # "stop" or "length", on the sequence's last update
    drafted: int = 0  # how many of the last tokens are a draft that has yet to be checked
    rejected: Sequence[int] = ()  # the drafted tokens that the last pass did not accept
    forced: Sequence[int] = ()  # positions that a tool wrote
    end: int | None = None  # the token that stopped the text
    end_log_probs: TokenLogProbs | None = None  # of that token, if they were asked for


@dataclass
class Window:
    """Positions of the response that take an objective several passes to write."""

    positions: list[int]
    n_steps: int | None = None  # by default, what the request asks for
    step: int = 0  # how many steps have been begun
    to_predict: list[int] = field(default_factory=list)  # by the next pass
    to_remask: list[int] = field(default_factory=list)  # once that pass's tokens are in
    take_best: bool = False  # whether that pass takes the argmax, and not a sample


@dataclass(eq=False)
class SequenceState:
    row: int
    request: GenerationRequest
    tokens: list[int]  # the response so far
    end_tokens: set[int]  # after which nothing counts: those that stop the text, and the one that calls the tool
    rng: torch.Generator  # for an objective's own draws, such as which masks to reveal
    window: Window | None = None  # while an objective has one open, the loop leaves the response alone
    pending_input: ForwardInput | None = None  # of its next pass
    draft_input: DraftInput | None = None  # `commit` sets it to have the draft head run
    cheap_tokens: int = 1  # about how many tokens it can add to a pass before that pass takes much longer
    log_probs: dict[int, TokenLogProbs] = field(default_factory=dict)  # of each position's token, if asked for
    # What an Update reports
    events: list[Event] = field(default_factory=list)
    committed: int = 0
    passes: int = 0
    finish: str | None = None
    drafted: int = 0
    rejected: list[int] = field(default_factory=list)
    forced: list[int] = field(default_factory=list)
    end: int | None = None

    @classmethod
    def start(cls, row: int, request: GenerationRequest) -> "SequenceState":
        end_tokens: set[int] = set()
        if not request.template:  # whose length is given
            end_tokens.update(request.stop)
            if request.tool:
                end_tokens.add(request.tool.end)
        rng = torch.Generator().manual_seed(request.sampling.seed)
        return cls(row, request, list(request.template or []), end_tokens, rng)

    @property
    def room(self) -> int:
        """How many more tokens the response may have."""
        return self.request.max_tokens - len(self.tokens)

    def put(self, position: int, token: int, confidence: float) -> None:
        self.tokens[position] = token
        self.events.append(Event(position, token, confidence))

    def append(self, token: int, confidence: float) -> None:
        self.tokens.append(MASK)
        self.put(len(self.tokens) - 1, token, confidence)

    def commit_prefix(self) -> None:
        """Declare the response final up to its first mask or end token."""
        while self.committed < len(self.tokens):
            token = self.tokens[self.committed]
            if token == MASK or token in self.end_tokens:
                return
            self.committed += 1

    def take_update(self) -> Update:
        """What has happened since the last one. Masks past the limit are there only to be looked at, and are hidden."""
        shown = self.tokens[: self.request.max_tokens]
        events = [event for event in self.events if event.position < len(shown)]
        if self.log_probs:
            events = [event._replace(log_probs=self.log_probs.get(event.position)) for event in events]
        update = Update(
            row=self.row,
            events=events,
            tokens=shown,
            committed=self.committed,
            passes=self.passes,
            finish=self.finish,
            drafted=self.drafted,
            rejected=self.rejected,
            forced=self.forced,
            end=self.end,
            end_log_probs=None if self.end is None else self.log_probs.get(len(self.tokens)),
        )
        self.events = []
        self.rejected = []
        return update
