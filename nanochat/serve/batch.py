"""Continuous batching: one model's sequences share their forward passes, and join and leave between any two."""

import time

from nanochat.inference.batching import tokens_a_batch
from nanochat.inference.decoding import Decoder
from nanochat.inference.forward import CachedForward, cheap_tokens
from nanochat.inference.sequence import GenerationRequest, SequenceState
from nanochat.objectives.language_model import LanguageModel
from nanochat.serve import memory
from nanochat.serve.sequences import ServedSequence

WARM_UP_PASSES = 3
SHORT_TEXT = 48  # tokens. Up to here, padding a text costs less than giving it a pass of its own.


class ContinuousBatch:
    def __init__(self, model: LanguageModel, max_bytes: float):
        self.model = model
        self.max_bytes = max_bytes
        self.max_fed = tokens_a_batch(model.network.device.type)  # in one pass
        self.decoder = self._new_decoder()
        self.sequences: dict[int, ServedSequence] = {}  # by their row in the decoder
        self.service: dict[int, int] = {}  # by the same: see `_next_texts`
        self.new_prompts: list[int] = []  # the lengths of those that have joined since the last pass

    def _new_decoder(self) -> Decoder:
        forward = self.model.new_forward()
        if isinstance(forward, CachedForward):
            forward.max_slots = memory.max_slots(self.model, self.max_bytes)
        return Decoder(self.model.objective, forward, cheap_tokens(self.model.network))

    def warm_up(self, request: GenerationRequest) -> None:
        update = self.decoder.add(request)
        for _ in range(WARM_UP_PASSES):
            self.decoder.step()
        self.decoder.remove(update.row)

    def has_room_for(self, sequence: ServedSequence) -> bool:
        """An empty batch takes any sequence, since that could not be served in less memory."""
        if not self.sequences:
            return True
        prompts = [*self.new_prompts, len(sequence.request.prompt)]
        if self.new_prompts and len(prompts) * max(prompts) > self.max_fed:
            return False  # it joins after the next pass, which is long enough already
        requests = [each.request for each in (*self.sequences.values(), sequence)]
        return memory.fits(self.model, requests, self.max_bytes)

    def add(self, sequence: ServedSequence) -> None:
        try:
            update = self.decoder.add(sequence.request)
        except Exception as error:
            sequence.fail(error)
            return
        sequence.report(update)
        if not sequence.is_done:
            self.service[update.row] = min(self.service.values(), default=0)
            self.sequences[update.row] = sequence
            self.new_prompts.append(len(sequence.request.prompt))

    @property
    def is_live(self) -> bool:
        return bool(self.sequences)

    def drop_stopped(self) -> None:
        for row in [row for row, sequence in self.sequences.items() if sequence.is_stopped]:
            self.decoder.remove(row)
            self._forget(row)

    def step(self) -> None:
        """One forward pass. If it fails, the decoder's state is unknown, and so all the sequences fail."""
        started = time.perf_counter()
        self.new_prompts = []
        try:
            updates = self.decoder.step(None if self.model.objective.causal else self._next_texts())
        except Exception as error:
            for row, sequence in list(self.sequences.items()):
                sequence.fail(error)
                self._forget(row)
            self.decoder = self._new_decoder()
            return
        seconds = time.perf_counter() - started
        for update in updates:
            sequence = self.sequences[update.row]
            sequence.seconds += seconds
            sequence.report(update)
            if update.finish:
                self._forget(update.row)

    def _forget(self, row: int) -> None:
        del self.sequences[row]
        del self.service[row]

    def _next_texts(self) -> list[SequenceState]:
        """Without a KV cache a pass feeds whole texts, so a short one should not wait for a long one at every pass.

        This is fair queueing. A sequence's service is the tokens fed for it, and the least served goes next, with as
        many texts of about its length as fit. The sequences of one HTTP request get one sequence's share between them.
        """
        first, *others = sorted(self.decoder.live, key=lambda state: self.service[state.row])
        chosen = [first]
        shortest = max(SHORT_TEXT, _length(first))
        longest = shortest
        for state in others:
            low = min(shortest, max(SHORT_TEXT, _length(state)))
            high = max(longest, _length(state))
            if high <= 2 * low and (len(chosen) + 1) * high <= self.max_fed:
                chosen.append(state)
                shortest = low
                longest = high
        for state in chosen:
            self.service[state.row] += _length(state) * self.sequences[state.row].n_siblings
        return chosen


def _length(state: SequenceState) -> int:
    assert state.pending_input
    return len(state.pending_input.tokens)
