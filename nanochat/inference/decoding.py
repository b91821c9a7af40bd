"""The decoding loop, the same for every objective.

Each step runs one batched forward pass over the live sequences, samples, and lets the objective write the tokens that
it wants. Then the objective says what the sequence's next pass is to be. End tokens, limits and tool calls are dealt
with here, so an objective need not know of them.

Between the two, an objective may have the network's draft head write further tokens, from the states of that pass.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from nanochat.inference.forward import CachedForward
from nanochat.inference.sampling import SampledToken, noise_key, pack_log_probs, sample, unpack_log_probs
from nanochat.inference.sequence import MASK, Event, ForwardInput, GenerationRequest, SequenceState, Update

# The live sequences and their inputs -> (N, V) logits at the wanted positions, one sequence after another.
Forward = Callable[[Sequence[SequenceState], Sequence[ForwardInput]], Tensor]


class DecodingRules(Protocol):
    """An objective's part. `Objective` documents the methods."""

    def next_input(self, state: SequenceState) -> ForwardInput: ...

    def commit(self, state: SequenceState, sampled: list[SampledToken]) -> None: ...

    def commit_draft(self, state: SequenceState, drafted: list[SampledToken]) -> None: ...


class Decoder:
    """Sequences may join and leave between any two steps. None of them affects another's tokens."""

    def __init__(self, objective: DecodingRules, forward: Forward, cheap_tokens: int = 1):
        """`cheap_tokens` is that of `forward.cheap_tokens`. The live sequences share it."""
        self.objective = objective
        self.forward = forward
        self.cheap_tokens = cheap_tokens
        self.live: list[SequenceState] = []
        self.n_joined = 0

    def add(self, request: GenerationRequest) -> Update:
        """Returns the sequence as it stands before its first pass."""
        state = SequenceState.start(self.n_joined, request)
        self.n_joined += 1
        state.cheap_tokens = self.cheap_tokens // (len(self.live) + 1)
        self._plan_next_pass(state)
        if not state.finish:
            self.live.append(state)
        return state.take_update()

    def remove(self, row: int) -> None:
        """Give up on a sequence. One that finishes leaves by itself."""
        self.live = [state for state in self.live if state.row != row]

    @torch.inference_mode()
    def step(self, states: list[SequenceState] | None = None) -> list[Update]:
        """One forward pass, and an update for each sequence in it. Without a KV cache, it may be of only some."""
        states = self.live if states is None else states
        if not states:
            return []
        inputs = [state.pending_input for state in states if state.pending_input]
        logits = self.forward(states, inputs)  # (N, V)
        log_probs = _wanted_log_probs(states, inputs, logits)  # before sampling, which bans tokens in place
        for state, sampled in zip(states, _sample_all(states, inputs, logits), strict=True):
            state.passes += 1
            state.cheap_tokens = self.cheap_tokens // len(states)
            self.objective.commit(state, sampled)
        for state, of_state in log_probs.items():
            _record_log_probs(state, of_state)
        self._run_draft_head(states)
        for state in states:
            if state.window is None:
                _accept_written(state)
            self._plan_next_pass(state)
        self.live = _without_finished(self.live)
        return [state.take_update() for state in states]

    def _run_draft_head(self, states: list[SequenceState]) -> None:
        drafts = {row: state.draft_input for row, state in enumerate(states) if state.draft_input}
        if not drafts:
            return
        assert isinstance(self.forward, CachedForward)
        for row, drafted in self.forward.draft(states, drafts).items():
            state = states[row]
            state.draft_input = None
            self.objective.commit_draft(state, drafted)
            for position, token in zip(drafts[row].predicts, drafted, strict=True):
                if token.log_probs:
                    state.log_probs[position] = token.log_probs

    def _plan_next_pass(self, state: SequenceState) -> None:
        if not state.finish and state.window is None and _is_full(state):
            state.committed = len(state.tokens)
            state.finish = "length"
        state.pending_input = None if state.finish else self.objective.next_input(state)


def _without_finished(states: list[SequenceState]) -> list[SequenceState]:
    """The last sequences take the places of those that have finished, so that few rows of a KV cache have to move."""
    n_live = sum(not state.finish for state in states)
    last = [state for state in states[n_live:] if not state.finish]
    return [last.pop() if state.finish else state for state in states[:n_live]]


def _is_full(state: SequenceState) -> bool:
    return MASK not in state.tokens if state.request.template else state.room <= 0


def _accept_written(state: SequenceState) -> None:
    """The objective will not revise what it has written. Keep it up to the first end token, and act on that token."""
    state.commit_prefix()
    request = state.request
    if request.template:
        return
    next_token = state.tokens[state.committed] if state.committed < len(state.tokens) else MASK
    del state.tokens[state.committed :]  # the end token, EOS padding, and masks that were only there to be looked at
    if request.tool and next_token == request.tool.end:
        output = request.tool.call(state.tokens)
        first_output = state.committed + 1
        for position in range(first_output, first_output + len(output)):
            state.forced.append(position)
            state.log_probs.pop(position, None)  # of a token that the model had put there
        for token in [next_token, *output][: state.room]:
            state.append(token, confidence=1.0)
            state.committed += 1
    elif next_token != MASK:
        state.finish = "stop"
        state.end = next_token


def _wanted_log_probs(
    states: list[SequenceState], inputs: list[ForwardInput], logits: Tensor
) -> dict[SequenceState, Tensor]:
    """For each sequence that asks for them, (n, V) at the n positions that it predicts."""
    wanted = {}
    end = 0
    for state, forward_input in zip(states, inputs, strict=True):
        start = end
        end += len(forward_input.predicts)
        if state.request.sampling.logprobs is not None:
            wanted[state] = logits[start:end].log_softmax(-1)
    return wanted


def _record_log_probs(state: SequenceState, log_probs: Tensor) -> None:
    """Of the tokens that the objective has just written, which need not be those that were drawn."""
    assert state.pending_input
    row_of = {position: row for row, position in enumerate(state.pending_input.predicts)}
    written: list[Event] = []
    for event in state.events:
        state.log_probs.pop(event.position, None)
        if event.token != MASK and event.position in row_of:
            written.append(event)
    if not written:
        return
    rows = [row_of[event.position] for event in written]
    tokens = torch.tensor([[event.token] for event in written], device=log_probs.device)  # (n, 1)
    packed = pack_log_probs(log_probs[rows], tokens, state.request.sampling.logprobs or 0)
    for event, row in zip(written, packed.tolist(), strict=True):
        state.log_probs[event.position] = unpack_log_probs(row)


def _sample_all(states: list[SequenceState], inputs: list[ForwardInput], logits: Tensor) -> list[list[SampledToken]]:
    """For each sequence, a token at each position that it asked for.

    Sequences that sample alike do so together, so that a step usually waits for the device once.
    """
    groups = defaultdict(list)  # settings -> (sequence, row of the logits, noise key)
    logit_row = 0
    for index, (state, forward_input) in enumerate(zip(states, inputs, strict=True)):
        params = state.request.sampling
        for position in forward_input.predicts:
            settings = (params.temperature, params.top_k, params.top_p, params.order)
            key = noise_key(params.seed, position, forward_input.attempt)
            groups[settings, state.request.banned_at(position)].append((index, logit_row, key))
            logit_row += 1

    by_logit_row: dict[int, SampledToken] = {}
    for (_, banned), members in groups.items():
        owners, logit_rows, keys = zip(*members, strict=True)
        group_logits = logits if len(groups) == 1 else logits[list(logit_rows)]
        tokens = sample(group_logits, list(keys), states[owners[0]].request.sampling, banned)
        by_logit_row.update(zip(logit_rows, tokens, strict=True))

    in_order = (by_logit_row[row] for row in range(logit_row))
    return [[next(in_order) for _ in each.predicts] for each in inputs]
