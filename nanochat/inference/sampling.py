"""From logits to tokens, on the device, by the Gumbel-max trick: argmax(logits + Gumbel noise) is a sample.

The noise is a hash of a key, and not the next output of a generator. So a token depends neither on its batch nor on
how many were drawn before it, and speculative decoding can check a draft with the very noise that drew it.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nanochat.common.errors import UserError, suggest

BLOCK = 16  # masks that a diffusion model works on at once, by default
# Fast-dLLM has 0.9, but takes the likeliest token. Drawn at that confidence, a reply's tokens too often clash.
THRESHOLD = 0.99
ORDERS = ("ancestral", "left-to-right", "confidence", "threshold", "entropy")
MODES = ("auto", "causal", "diffusion", "speculative", "parallel")
LIMITS = {
    "temperature": (0, 100),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "seed": (-(2**63), 2**64 - 1),
    "block": (1, 4096),
    "steps": (1, 4096),
    "refine": (0, 1),
    "threshold": (0, 1),
    "logprobs": (0, 20),
}


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0  # 0 is argmax
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    seed: int = 42
    # For a model that reveals several tokens a pass:
    order: str = "ancestral"  # which masks a step reveals. Each objective has its own default.
    block: int = BLOCK  # masks worked on at once
    steps: int | None = None  # for each block; None is as many as it has masks
    refine: float = 0.0  # the highest probability that a step masks a token again
    mode: str = "diffusion"  # for a model that is AR as well
    threshold: float = THRESHOLD  # the confidence from which the order of that name reveals a mask
    # With a number, each token comes with its `TokenLogProbs`, which hold that many alternatives.
    logprobs: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in LIMITS.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise UserError(f"{name} is {value}. It must be from {low} to {high}.")
        if self.order not in ORDERS:
            raise UserError(f"There is no order {self.order!r}. {suggest(self.order, ORDERS)}")
        if self.mode not in MODES:
            raise UserError(f"There is no mode {self.mode!r}. {suggest(self.mode, MODES)}")
        if self.refine and self.order != "ancestral":
            raise UserError(f"Refinement extends the ancestral order, not {self.order}. Choose ancestral, or drop it.")


class TokenLogProbs(NamedTuple):
    """Under the network's distribution at the pass that wrote a token, before temperature, top-k and bans."""

    drawn: float
    top: list[tuple[int, float]]  # the likeliest tokens with theirs, in falling order


class SampledToken(NamedTuple):
    token: int  # drawn
    best: int  # the argmax
    confidence: float  # the best token's probability, before temperature and top-k
    entropy: float  # of that distribution, in nats. It is computed only under the entropy order.
    log_probs: TokenLogProbs | None = None  # of a drafted token, if they were asked for


def noise_key(seed: int, position: int, attempt: int) -> int:
    """A signed 64-bit hash of the three."""
    digest = hashlib.blake2b(f"{seed} {position} {attempt}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def candidates(logits: Tensor, sampling: SamplingParams, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """The tokens that can be drawn from (N, V) logits: their (N, k) logits over the temperature, and their ids."""
    vocab_size = logits.size(-1)
    if 0 < sampling.top_k < vocab_size or sampling.top_p < 1:
        logits, ids = logits.topk(min(sampling.top_k or vocab_size, vocab_size))  # in falling order
    else:
        ids = torch.arange(vocab_size, device=logits.device).expand_as(logits)
    scaled = logits.to(dtype) / max(sampling.temperature, 1e-30)
    if sampling.top_p < 1:
        probabilities = scaled.softmax(-1)
        mass_before = probabilities.cumsum(-1) - probabilities
        scaled = scaled.masked_fill(mass_before > sampling.top_p, -torch.inf)
    return scaled, ids


def gumbel(keys: Tensor, ids: Tensor) -> Tensor:
    """(N, 1) keys and (N, k) ids -> float64 noise. In float32 its tails are short, which lowers the temperature."""
    # SplitMix64. torch has only signed 64-bit integers, hence the 2**64s, and the masks after each shift.
    bits = keys + ids * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        shifted = (bits >> shift) & (2 ** (64 - shift) - 1)
        bits = (bits ^ shifted) * (factor - 2**64)
    uniform = ((bits >> 12).double() + (2**51 + 0.5)) / 2**52  # the top 52 bits, strictly between 0 and 1
    return -(-uniform.log()).log()


def ban(logits: Tensor, tokens: Sequence[int]) -> None:
    """In place. It takes a token at a time, because a CUDA graph cannot copy a list of them from the host."""
    for token in tokens:
        logits[:, token].fill_(-torch.inf)


def draw(logits: Tensor, keys: Tensor, sampling: SamplingParams) -> Tensor:
    """(N, V) logits and (N, 1) noise keys -> (N, 1) tokens, all on the device."""
    if sampling.temperature == 0:
        return logits.argmax(-1, keepdim=True)
    if logits.is_mps:  # MPS has no float64
        return draw(logits.cpu(), keys.cpu(), sampling).to(logits.device)
    scaled, ids = candidates(logits, sampling, torch.float64)
    return ids.gather(-1, (scaled + gumbel(keys, ids)).argmax(-1, keepdim=True))


def pack_log_probs(log_probs: Tensor, tokens: Tensor, n_top: int) -> Tensor:
    """(N, V) and (N, 1) tokens -> (N, 1 + 2 n_top): the token's log-probability, the highest ones, and their ids."""
    top, ids = log_probs.topk(n_top)
    return torch.cat([log_probs.gather(-1, tokens), top, ids], dim=-1)


def unpack_log_probs(row: list[float]) -> TokenLogProbs:
    n_top = len(row) // 2
    top = row[1 : 1 + n_top]
    ids = [int(token) for token in row[1 + n_top :]]
    return TokenLogProbs(drawn=row[0], top=list(zip(ids, top, strict=True)))


def sample(logits: Tensor, keys: list[int], sampling: SamplingParams, banned: Sequence[int]) -> list[SampledToken]:
    """A token for each row of (N, V) logits, with the noise of its key. The host waits for the device once."""
    ban(logits, banned)
    probabilities = logits.softmax(-1)
    confidence = probabilities.amax(-1, keepdim=True)  # (N, 1)
    best = logits.argmax(-1, keepdim=True)  # (N, 1)
    drawn = draw(logits, torch.tensor(keys, device=logits.device)[:, None], sampling)
    entropy = confidence  # a stand-in that costs nothing
    if sampling.order == "entropy":
        # -log p is a logit's distance below the best, less the best's log p. So a row takes one logarithm, and not V.
        below_best = (logits.gather(-1, best) - logits).clamp_max_(1e4)  # a banned token would give 0 times infinity
        entropy = below_best.mul_(probabilities).sum(-1, keepdim=True) - confidence.log()
    rows = torch.cat([drawn, best, confidence, entropy], -1).tolist()  # as fp32, which is exact for ids under 2**24
    return [SampledToken(int(row[0]), int(row[1]), confidence=row[2], entropy=row[3]) for row in rows]
