"""A model for Python programs: text in, text out. Get one with `nanochat.load`."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from nanochat import arguments, lists
from nanochat.checkpoint import catalog
from nanochat.common.errors import UserError, explain
from nanochat.common.runtime import Runtime, choose_dtype
from nanochat.data.conversation import Message
from nanochat.engine import Engine, at_least
from nanochat.generation import Generation
from nanochat.inference.sampling import SamplingParams
from nanochat.inference.scoring import Span
from nanochat.inference.sequence import GenerationRequest
from nanochat.infill import filling
from nanochat.infill.gap import make_gap
from nanochat.lists import BatchLimit, Response

Conversation = str | Sequence[Message]  # a string is the user's only message
Stop = str | Sequence[str] | None
DEFAULT_OPTIONS = {"temperature": 0.8, "top_k": 50}
LONGEST_SCORED = 8192  # tokens, even past the model's context. Memory grows with the square of this.


class Model:
    """Generates and scores text. A mistake raises `nanochat.UserError`.

    `options` are temperature (0.8), top_k (50), top_p, seed, min_tokens and the model's own: mode, order, block, steps,
    refine and threshold. `stop` is one text or several, at which the output ends. With `details`, a `Generation` takes
    the place of each text. A list of inputs gives a list of outputs, and `batch_size` of them are written at once.
    """

    def __init__(self, engine: Engine):
        self.engine = engine

    def __repr__(self) -> str:
        return f"<{'Chat' if self.engine.is_chat else 'Base'} model {self.engine.label}>"

    def generate(
        self,
        prompt: str | Sequence[str],
        max_tokens: int = 256,
        stop: Stop = (),
        *,
        details: bool = False,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """What follows the prompt, or each of a list of prompts."""
        prompts = arguments.texts("prompt", prompt)
        opening = self._opening(max_tokens, options, details, ("stop", "details", "batch_size"))
        requests = []
        for index, text in enumerate(prompts):
            with _naming_item(index, len(prompts)):
                requests.append(self._text_request(text, opening))
        outputs: list[str | Generation] = [""] * len(requests)
        for index, response in self._write(requests, stop, details, batch_size, options):
            outputs[index] = Generation.of(self.engine, response, before=prompts[index]) if details else response.text
        return outputs[0] if isinstance(prompt, str) else outputs

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        max_tokens: int = 256,
        stop: Stop = (),
        *,
        details: bool = False,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """The reply to one message, to a list of {"role", "content"}, or to each of a list of such conversations."""
        is_list = arguments.is_list(messages) and bool(messages) and not isinstance(messages[0], Mapping)
        conversations = messages if is_list else [messages]
        opening = self._opening(max_tokens, options, details, ("stop", "details", "batch_size"))
        requests = []
        dropped = []
        for index, conversation in enumerate(conversations):
            with _naming_item(index, len(conversations)):
                request, n_dropped = self._chat_request(conversation, opening)
            requests.append(request)
            dropped.append(n_dropped)
        outputs: list[str | Generation] = [""] * len(requests)
        for index, response in self._write(requests, stop, details, batch_size, options):
            outputs[index] = Generation.of(self.engine, response, dropped=dropped[index]) if details else response.text
        return outputs if is_list else outputs[0]

    def stream(self, prompt: Conversation, max_tokens: int = 256, stop: Stop = (), **options: Any) -> Iterator[str]:
        """The continuation of a text, or the reply to a list of messages, in pieces that are final."""
        opening = self._opening(max_tokens, options, details=False, other_options=("stop",))
        if isinstance(prompt, str):
            request = self._text_request(arguments.text("prompt", prompt), opening)
        elif arguments.is_list(prompt) and prompt and isinstance(prompt[0], Mapping):
            request, _ = self._chat_request(prompt, opening)
        else:
            arguments.refuse("prompt", prompt, "one string or one list of messages. Only generate and chat take many")
        # This method is no generator itself, so that a mistake is raised by the call and not by the first read.
        return self._pieces(Response(self.engine, request, arguments.stop_texts("stop", stop), keeps_history=False))

    def infill(
        self,
        before: str,
        after: str,
        length: int | None = None,
        max_tokens: int = 64,
        *,
        details: bool = False,
        **options: Any,
    ) -> Any:
        """The text that goes between two others. The model chooses how many tokens it has, unless `length` says."""
        before = arguments.text("before", before)
        after = arguments.text("after", after)
        max_tokens = arguments.count("max_tokens", max_tokens)
        if length is not None:
            if options.get("min_tokens") is not None:
                raise UserError("length is exact, so it leaves no room for min_tokens. Drop one of them.")
            max_tokens = arguments.count("length", length)
            options["min_tokens"] = max_tokens
        opening = self._opening(max_tokens, options, details, ("length", "details"))
        min_tokens = None if options.get("min_tokens") is None else opening.min_tokens
        response = Response(self.engine, make_gap(self.engine, opening, before, after, min_tokens), (), details)
        text = "".join(self._pieces(response))
        return Generation.of(self.engine, response, before, after) if details else text

    def score(
        self, text: str | Sequence[str], context: str | Sequence[str] = "", *, details: bool = False, **unknown: object
    ) -> Any:
        """The log-probability of the text after the context, in nats, when it is written left to right.

        Either may be a list, or both, of one length. With `details`, a `Scored` takes the place of each number.
        """
        arguments.refuse_unknown(unknown, ("text", "context", "details"))
        arguments.flag("details", details)
        texts = arguments.texts("text", text)
        contexts = arguments.texts("context", context)
        if isinstance(text, str):
            texts *= len(contexts)
        elif isinstance(context, str):
            contexts *= len(texts)
        if len(texts) != len(contexts):
            raise UserError(f"There are {len(texts)} texts and {len(contexts)} contexts. Give each text its context.")

        spans = []
        for index, pair in enumerate(zip(contexts, texts, strict=True)):
            with _naming_item(index, len(texts)):
                spans.append(self._span(*pair))
        outputs = [each if details else each.log_prob for each in lists.score(self.engine.model.scorer, spans)]
        return outputs[0] if isinstance(text, str) and isinstance(context, str) else outputs

    # From arguments to requests

    def _opening(
        self, max_tokens: object, options: dict[str, Any], details: object, other_options: tuple[str, ...]
    ) -> GenerationRequest:
        """A request with no prompt yet, which holds what all the items of a call share."""
        arguments.refuse_unknown(options, (*arguments.SAMPLING_CHECKS, "min_tokens", "max_tokens", *other_options))
        request = self.engine.text_request("", arguments.count("max_tokens", max_tokens), self._sampling(options))
        if arguments.flag("details", details):
            request = replace(request, sampling=replace(request.sampling, logprobs=0))
        if options.get("min_tokens") is None:
            return request
        return at_least(request, arguments.integer("min_tokens", options["min_tokens"]))

    def _sampling(self, options: dict[str, Any]) -> SamplingParams:
        options = DEFAULT_OPTIONS | options
        if options.get("seed") is None:
            options["seed"] = _fresh_seed()
        return self.engine.sampling(**arguments.sampling_options(options))

    def _text_request(self, text: str, opening: GenerationRequest) -> GenerationRequest:
        return at_least(self.engine.text_request(text, opening.max_tokens, opening.sampling), opening.min_tokens)

    def _chat_request(self, conversation: object, opening: GenerationRequest) -> tuple[GenerationRequest, int]:
        """Also returns how many of the oldest messages were left out."""
        engine = self.engine
        if not engine.is_chat:
            raise UserError(
                f"{engine.name} is a base model, which knows no turns. Call generate, or load sft/TAG: "
                "in Python, a bare tag is a base model."
            )
        messages = arguments.messages("messages", conversation)
        request, n_dropped = engine.chat_request(messages, opening.max_tokens, opening.sampling)
        return at_least(request, opening.min_tokens), n_dropped

    def _span(self, context: str, text: str) -> Span:
        tokenizer = self.engine.tokenizer
        # An empty text has nothing to score, not even the space at its context's end.
        span = lists.make_span(tokenizer, [tokenizer.bos], context if text else "", text)
        if len(span.tokens) > max(self.engine.context + 1, LONGEST_SCORED):
            raise UserError(
                f"The text and its context have {len(span.tokens)} tokens, and {self.engine.name} was trained on "
                f"{self.engine.context} at a time. Score it in pieces, as lm_eval's perplexity tasks do."
            )
        return span

    # From requests to text

    def _write(
        self,
        requests: list[GenerationRequest],
        stop: object,
        details: bool,
        batch_size: object,
        options: dict[str, Any],
    ) -> Iterator[tuple[int, Response]]:
        stop_texts = [arguments.stop_texts("stop", stop)] * len(requests)
        requests = _with_own_seeds(requests, is_seeded=options.get("seed") is not None)
        limit = BatchLimit.default(self.engine)
        if batch_size is not None:
            limit = BatchLimit(arguments.count("batch_size", batch_size))
        return lists.write(self.engine, requests, stop_texts, limit, keeps_history=details)

    def _pieces(self, response: Response) -> Iterator[str]:
        for update in filling.decode(self.engine, response.request):
            piece = response.take(update)
            if piece:
                yield piece
            if response.committed.finish:
                return


def _fresh_seed() -> int:
    """From the system, so that neither a program's `random.seed` nor a fork makes two calls alike."""
    return secrets.randbits(63)


def _with_own_seeds(requests: list[GenerationRequest], is_seeded: bool) -> list[GenerationRequest]:
    """A prompt has the seed that it would have alone. Its repeats get others, or they would all be copies of it."""
    if not is_seeded:
        return [lists.with_seed(request, _fresh_seed()) for request in requests]
    repeats = lists.repeat_numbers(tuple(request.prompt) for request in requests)
    return [lists.repeated(request, repeat) for request, repeat in zip(requests, repeats, strict=True)]


@contextmanager
def _naming_item(index: int, n_items: int) -> Iterator[None]:
    """In a list, a message must say which item it is about."""
    try:
        yield
    except UserError as error:
        if n_items == 1:
            raise
        raise UserError(f"The item at index {index}: {error}") from None


def load(name: object, device_type: object, unknown: Mapping[str, object]) -> Model:
    arguments.refuse_unknown(unknown, ("name", "device_type"))
    device = arguments.device("device_type", device_type)
    try:
        saved = catalog.find(arguments.path("name", name), quiet=True)
        return Model(Engine.load(saved, Runtime(device, choose_dtype(device))))
    except OSError as error:
        raise UserError(explain(error)) from error
