"""Running the draft head after a pass: it draws a few tokens in turn, each of which sees those before it.

A drawn token goes straight back into the head, on the device. So the host waits only once, and on CUDA all the steps
are one graph. N is sequences, D is tokens a draft, and C is the network's width.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from nanochat.inference.sampling import (
    SampledToken,
    SamplingParams,
    ban,
    draw,
    noise_key,
    pack_log_probs,
    unpack_log_probs,
)
from nanochat.inference.sequence import DraftInput, SequenceState
from nanochat.model.cache import KVCache
from nanochat.model.gpt import GPT, norm
from nanochat.model.graphs import Graphs, bucket

Bans = tuple[tuple[int, ...], ...]  # for each step, the tokens that it cannot draw


class Drafter:
    def __init__(self, network: GPT):
        self.network = network
        self.graphs = Graphs(network.device)

    def __call__(
        self, cache: KVCache, states: Sequence[SequenceState], drafts: dict[int, DraftInput]
    ) -> dict[int, list[SampledToken]]:
        """`drafts` and the result go by the row of the last pass. Sequences that sample alike do so together."""
        length = max(len(draft.predicts) for draft in drafts.values())
        padded_drafts = {row: _lengthened(draft, length) for row, draft in drafts.items()}
        groups = defaultdict(list)
        for row, draft in padded_drafts.items():
            request = states[row].request
            params = request.sampling
            bans = tuple(request.banned_at(position) for position in draft.predicts)
            groups[params.temperature, params.top_k, params.top_p, params.logprobs, bans].append(row)

        drafted = {}
        for (temperature, top_k, top_p, logprobs, bans), rows in groups.items():
            n_rows = bucket(len(rows)) if self.graphs.enabled else len(rows)
            padded_rows = rows + rows[:1] * (n_rows - len(rows))
            outputs = cache.last_outputs([(row, padded_drafts[row].positions) for row in padded_rows])
            packed = torch.tensor([_pack(states[row], padded_drafts[row]) for row in padded_rows])  # (N, 1+D)
            outputs = outputs.unflatten(0, packed.shape)  # (N, 1+D, C)
            sampling = SamplingParams(temperature, top_k, top_p, logprobs=logprobs)
            results = self.graphs.call(self._steps, outputs, packed, sampling, bans)
            for row, result in zip(rows, results.tolist(), strict=False):
                wanted = result[: len(drafts[row].predicts)]
                drafted[row] = [_unpack(step) for step in wanted]
        return drafted

    def _steps(self, outputs: Tensor, packed: Tensor, sampling: SamplingParams, bans: Bans) -> Tensor:
        """`outputs` are (N, 1+D, C): s_0 and each h_j. Returns (N, D, 3): the token, the argmax and its probability.

        If log-probabilities are asked for, they follow those three.
        """
        network = self.network
        assert network.draft_head
        state, *slots = outputs.unbind(1)
        token, *keys = packed.split(1, dim=1)  # (N, 1) each
        tokens = []
        all_logits = []
        all_log_probs = []
        for slot, key, banned in zip(slots, keys, bans, strict=True):
            state = network.draft_head(slot, norm(network.transformer.wte(token[:, 0])), state)
            logits = network.logits(state)  # (N, V)
            if sampling.logprobs is not None:
                all_log_probs.append(logits.log_softmax(-1))
            ban(logits, banned)
            token = draw(logits, key, sampling)
            tokens.append(token)
            all_logits.append(logits)
        confidence, best = torch.stack(all_logits, dim=1).softmax(-1).max(-1)  # (N, D) each
        drawn = torch.cat(tokens, dim=1)  # (N, D)
        result = torch.stack([drawn, best, confidence], dim=-1)
        if sampling.logprobs is None:
            return result
        log_probs = pack_log_probs(torch.stack(all_log_probs, dim=1), drawn[..., None], sampling.logprobs)
        return torch.cat([result, log_probs], dim=-1)


def _unpack(step: list[float]) -> SampledToken:
    token, best, confidence, *rest = step
    log_probs = unpack_log_probs(rest) if rest else None
    return SampledToken(int(token), int(best), confidence, entropy=confidence, log_probs=log_probs)


def _lengthened(draft: DraftInput, length: int) -> DraftInput:
    """So that all sequences take the same steps. The further tokens are thrown away."""
    missing = length - len(draft.predicts)
    return DraftInput(draft.positions + draft.positions[-1:] * missing, draft.predicts + draft.predicts[-1:] * missing)


def _pack(state: SequenceState, draft: DraftInput) -> list[int]:
    """The token before the draft, and each step's noise key. The clean stream has the same at that position."""
    seed = state.request.sampling.seed
    return [state.tokens[-1], *(noise_key(seed, position, attempt=0) for position in draft.predicts)]
