"""A model for Python programs: text in, text out. Get one with `nanochat.load`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from nanochat.checkpoint import catalog
from nanochat.common.errors import UserError
from nanochat.common.runtime import Runtime, choose_device_type, choose_dtype
from nanochat.data.conversation import Message
from nanochat.engine import CommittedText, Engine, at_least
from nanochat.inference.sampling import SamplingParams
from nanochat.inference.scoring import Scoring, Span
from nanochat.inference.sequence import GenerationRequest
from nanochat.infill import filling
from nanochat.infill.gap import make_gap

Prompt = str | list[Message]
DEFAULT_OPTIONS = {"temperature": 0.8, "top_k": 50}


class Model:
    """Generates and scores text. A mistake raises `nanochat.UserError`.

    `options` are temperature (0.8), top_k (50), top_p, seed (42), min_tokens and the model's own: mode, order, block,
    steps and refine. `stop` is one text or several, at which the output ends.
    """

    def __init__(self, engine: Engine):
        self.engine = engine

    def generate(self, prompt: str, max_tokens: int = 256, stop: str | Sequence[str] = (), **options: Any) -> str:
        """What follows the prompt."""
        return "".join(self.stream(prompt, max_tokens, stop, **options))

    def chat(self, messages: Prompt, max_tokens: int = 256, stop: str | Sequence[str] = (), **options: Any) -> str:
        """The reply to one message, or to a list of {"role", "content"}."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return "".join(self.stream(messages, max_tokens, stop, **options))

    def stream(
        self, prompt: Prompt, max_tokens: int = 256, stop: str | Sequence[str] = (), **options: Any
    ) -> Iterator[str]:
        """The continuation of a text, or the reply to a list of messages, in pieces that are final."""
        engine = self.engine
        min_tokens = options.pop("min_tokens", None)
        sampling = self._sampling(max_tokens, options)
        if isinstance(prompt, str):
            request = engine.text_request(prompt, max_tokens, sampling)
        elif engine.is_chat:
            request, _ = engine.chat_request(prompt, max_tokens, sampling)
        else:
            raise UserError(f"{engine.name} is a base model, which knows no turns. Give it a text, or load sft/TAG.")
        # This method is no generator itself, so that a mistake is raised by the call and not by the first read.
        return self._committed_pieces(at_least(request, min_tokens), stop)

    def infill(self, before: str, after: str, length: int | None = None, max_tokens: int = 64, **options: Any) -> str:
        """The text that goes between two others. The model chooses how many tokens it has, unless `length` says."""
        min_tokens = options.pop("min_tokens", None)
        if length is not None:
            if min_tokens is not None:
                raise UserError("length is exact, so it leaves no room for min_tokens. Drop one of them.")
            min_tokens = length
            max_tokens = length
        opening = self.engine.text_request("", max_tokens, self._sampling(max_tokens, options))
        return "".join(self._committed_pieces(make_gap(self.engine, opening, before, after, min_tokens)))

    def score(self, text: str, context: str = "") -> float:
        """The log-probability of the text after the context, in nats, when it is written left to right."""
        if not text:
            return 0.0
        [log_prob] = self.engine.model.scorer.log_probs([self.span(text, context)], Scoring())
        return log_prob

    def span(self, text: str, context: str = "", prefix_group: int = 0) -> Span:
        """The two are tokenized as one document. Scoring starts with the first token that `context` alone lacks."""
        tokenizer = self.engine.tokenizer
        given = tokenizer.encode_document(context.rstrip())  # a space at its end belongs to the next word's token
        whole = tokenizer.encode_document(context + text)
        start = 0
        while start < min(len(given), len(whole)) and given[start] == whole[start]:
            start += 1
        return Span(np.array(whole), start, prefix_group)

    def _sampling(self, max_tokens: int, options: dict[str, Any]) -> SamplingParams:
        if max_tokens < 1:
            raise UserError(f"{max_tokens} tokens were asked for. Ask for 1 or more.")
        return self.engine.sampling(**(DEFAULT_OPTIONS | options))

    def _committed_pieces(self, request: GenerationRequest, stop: str | Sequence[str] = ()) -> Iterator[str]:
        text = CommittedText(self.engine, request, stop)
        for update in filling.decode(self.engine, request):
            piece = text.take(update)
            if piece:
                yield piece
            if text.finish:
                return


def load(name: str, device_type: str) -> Model:
    device = torch.device(choose_device_type(device_type, 1))
    saved = catalog.find(str(name), quiet=True)  # an exported folder may be given as a Path
    return Model(Engine.load(saved, Runtime(device, choose_dtype(device))))
