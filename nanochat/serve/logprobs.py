"""Log-probabilities of a prompt's and a response's tokens, and OpenAI's two formats for them.

Each is log p(token | all tokens before it) under the network itself, before temperature, top-k and top-p.
"""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from nanochat.data.tokenizer import Tokenizer
from nanochat.engine import Engine
from nanochat.inference.sampling import SamplingParams, TokenLogProbs, pack_log_probs, unpack_log_probs
from nanochat.inference.scoring import Span
from nanochat.inference.sequence import Update
from nanochat.objectives.ar import next_token_request
from nanochat.serve.refusals import Refusal
from nanochat.serve.streaming import Json

MAX_TOP = 20  # alternatives for each token
MAX_ALTERNATIVES = 200_000  # in one answer. Nobody else is served while they become JSON, for up to a second.
EXACT_MODES = ("auto", "causal", "speculative")  # in which a block model writes its causal stream's very tokens
CERTAIN = TokenLogProbs(drawn=0.0, top=[])  # of the calculator's output, which follows from its call


class ScoredToken(NamedTuple):
    token: int
    piece: bytes  # as it is shown
    offset: int  # in characters, from the start of the prompt
    log_probs: TokenLogProbs | None  # None for a prompt's BOS, which nothing predicts


def require_exact(engine: Engine, sampling: SamplingParams) -> None:
    """A denoiser's probabilities are given other tokens than those before, so they do not add up to a likelihood."""
    objective = engine.model.objective
    if objective.causal_stream:
        if sampling.mode in EXACT_MODES:
            return
        message = f"logprobs would not be exact in the mode {sampling.mode}. Leave it out, or use the mode causal."
    elif objective.causal and not objective.loss_is_bound:
        return
    else:
        message = f"{engine.label} has no exact logprobs. Leave that out, or use an AR or a block model."
    raise Refusal(message, "logprobs", "unsupported_parameter")


def require_few_enough(n_tokens: int, n_top: int, param: str) -> None:
    """`n_tokens` is the most that the answer's choices can have together."""
    if n_tokens * n_top > MAX_ALTERNATIVES:
        message = (
            f"{param} is {n_top}, for up to {n_tokens} tokens, and an answer holds at most {MAX_ALTERNATIVES} "
            f"alternatives. Lower it to {MAX_ALTERNATIVES // n_tokens}, or ask for fewer texts or tokens."
        )
        raise Refusal(message, param, "invalid_value")


@torch.inference_mode()
def score_prompt(engine: Engine, prompt: list[int], n_top: int) -> list[TokenLogProbs]:
    """For each token after the first. It is one pass, to be run by a worker."""
    if len(prompt) == 1:
        return []
    causal = engine.model.causal_stream or engine.model
    request = next_token_request(Span(np.array(prompt), start=1), first=0)
    [(_, logits)] = causal.scorer.backend.logits([request])  # (T - 1, V)
    targets = torch.tensor(prompt[1:], device=logits.device)[:, None]  # (T - 1, 1)
    packed = pack_log_probs(logits.float().log_softmax(-1), targets, n_top)
    return [unpack_log_probs(row) for row in packed.tolist()]


class TokenLog:
    """A response's tokens with their log-probabilities. Each is held back for as long as its text is."""

    def __init__(self, engine: Engine, offset: int, with_end: bool):
        """`offset` is that of the response's first character. `with_end` adds the token that ended the text."""
        self.engine = engine
        self.with_end = with_end
        self.log_probs: dict[int, TokenLogProbs | None] = {}  # by position
        self.n_tokens = 0  # read so far
        self.offsets = Offsets(offset)
        self.sent_to = offset  # the end of the text that has been sent
        self.held: list[ScoredToken] = []

    def take(self, update: Update, n_tokens: int, text: str, is_last: bool) -> list[ScoredToken]:
        """The tokens of `text`, which is about to be sent. The response has been read as far as `n_tokens`."""
        for event in update.events:
            self.log_probs[event.position] = event.log_probs
        tokens = update.tokens[self.n_tokens : n_tokens]
        for token, piece in zip(tokens, self.engine.pieces(tokens), strict=True):
            shown = piece or b""
            log_probs = self.log_probs.pop(self.n_tokens) or CERTAIN
            self.held.append(ScoredToken(token, shown, self.offsets.advance(shown), log_probs))
            self.n_tokens += 1
        self.sent_to += len(text)
        is_all_sent = is_last and self.sent_to >= self.offsets.end  # false if a stop text was cut off
        if is_all_sent and self.with_end and update.end is not None:
            self.held.append(ScoredToken(update.end, b"", self.sent_to, update.end_log_probs))
        ready = [each for each in self.held if is_all_sent or each.offset < self.sent_to]
        self.held = self.held[len(ready) :]
        return ready


class Offsets:
    """Counts the characters of a text that comes in pieces, which may split one."""

    def __init__(self, start: int = 0):
        self.end = start
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def advance(self, piece: bytes) -> int:
        """Returns the offset at which the piece starts."""
        start = self.end
        self.end += len(self._utf8.decode(piece))
        return start


def prompt_tokens(tokenizer: Tokenizer, tokens: list[int], log_probs: list[TokenLogProbs]) -> list[ScoredToken]:
    """The tokens that the client sent. If BOS is among them, there is one more than there are `log_probs`."""
    padded = [None] * (len(tokens) - len(log_probs)) + log_probs
    pieces = tokenizer.encoding.decode_tokens_bytes(tokens)
    offsets = Offsets()
    return [
        ScoredToken(token, piece, offsets.advance(piece), of_token)
        for token, piece, of_token in zip(tokens, pieces, padded, strict=True)
    ]


# The formats


def chat_format(tokenizer: Tokenizer, tokens: Sequence[ScoredToken]) -> Json:
    def entry(piece: bytes, log_prob: float) -> Json:
        return {"token": _name(piece), "bytes": list(piece), "logprob": log_prob}

    content = []
    for each in tokens:
        assert each.log_probs
        top = [entry(piece, log_prob) for piece, log_prob in _alternatives(tokenizer, each)]
        content.append({**entry(each.piece, each.log_probs.drawn), "top_logprobs": top})
    return {"content": content, "refusal": None}


def completion_format(tokenizer: Tokenizer, tokens: Sequence[ScoredToken]) -> Json:
    return {
        "tokens": [_name(each.piece) for each in tokens],
        "token_logprobs": [each.log_probs.drawn if each.log_probs else None for each in tokens],
        "top_logprobs": [_top_by_name(tokenizer, each) for each in tokens],
        "text_offset": [each.offset for each in tokens],
    }


def _top_by_name(tokenizer: Tokenizer, scored: ScoredToken) -> dict[str, float] | None:
    """The token itself is always among them, as at OpenAI."""
    if not scored.log_probs:
        return None
    top: dict[str, float] = {}
    for piece, log_prob in [*_alternatives(tokenizer, scored), (scored.piece, scored.log_probs.drawn)]:
        top.setdefault(_name(piece), log_prob)
    return top


def _alternatives(tokenizer: Tokenizer, scored: ScoredToken) -> list[tuple[bytes, float]]:
    """A special token that was not written goes by its name, such as <|assistant_end|>."""
    assert scored.log_probs
    piece_of = tokenizer.encoding.decode_single_token_bytes
    return [
        (scored.piece if token == scored.token else piece_of(token), log_prob)
        for token, log_prob in scored.log_probs.top
    ]


def _name(piece: bytes) -> str:
    r"""A part of a character is written as OpenAI writes it, such as bytes:\xf0\x9f, so that no two look alike."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
