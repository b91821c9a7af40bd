"""The answer to a request in OpenAI's format: its choices, as one object or as a stream of chunks."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from nanochat.engine import CommittedText, Engine
from nanochat.inference.sequence import GenerationRequest, Update
from nanochat.serve import logprobs
from nanochat.serve.logprobs import ScoredToken, TokenLog
from nanochat.serve.scheduler import Generation
from nanochat.serve.streaming import Json, ServerEvent


class Piece(NamedTuple):
    """Some of a choice's text, with its tokens if log-probabilities were asked for."""

    text: str = ""
    tokens: Sequence[ScoredToken] = ()


NOTHING = Piece()


class Choice:
    """One of the texts that a request asks for."""

    def __init__(
        self,
        engine: Engine,
        request: GenerationRequest,
        stop: str | Sequence[str],
        echo: Piece = NOTHING,
        offset: int = 0,
    ):
        """The text starts with `echo`. `offset` is the prompt's length in characters."""
        self.request = request
        self.echo = echo
        self.text = CommittedText(engine, request, stop)
        self.log: TokenLog | None = None
        if request.sampling.logprobs is not None:
            # Clients that score a prompt ask for one token more, and drop the last entry. So there must be one.
            self.log = TokenLog(engine, offset, with_end=echo is not NOTHING)

    def take(self, update: Update) -> Piece:
        text = self.text.take(update)
        if self.log is None:
            return Piece(text)
        return Piece(text, self.log.take(update, self.text.n_tokens, text, is_last=bool(self.text.finish)))


class Answer:
    def __init__(self, engine: Engine, choices: list[Choice], n_prompt_tokens: int, is_chat: bool):
        self.engine = engine
        self.choices = choices
        self.n_prompt_tokens = n_prompt_tokens
        self.is_chat = is_chat
        self.id = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self.created = int(time.time())

    async def whole(self, generation: Generation) -> Json:
        pieces = [[choice.echo] for choice in self.choices]
        async for index, piece in self._pieces(generation):
            pieces[index].append(piece)
        choices = []
        for index, of_choice in enumerate(pieces):
            text = "".join(piece.text for piece in of_choice)
            tokens = [token for piece in of_choice for token in piece.tokens]
            content = {"message": {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
            choices.append(self._choice(index, content, tokens, self.choices[index].text.finish))
        return {**self._header("chat.completion"), "choices": choices, "usage": self._usage()}

    async def chunks(self, generation: Generation, include_usage: bool) -> AsyncIterator[list[ServerEvent]]:
        """A write costs more than a chunk, so those that open and close the stream go together with some text."""
        header = self._header("chat.completion.chunk")
        if include_usage:
            header["usage"] = None

        def chunk(index: int, piece: Piece, finish: str | None = None, **more: str) -> Json:
            content = {"delta": {**more, "content": piece.text}} if self.is_chat else {"text": piece.text}
            return {**header, "choices": [self._choice(index, content, piece.tokens, finish)]}

        unsent: list[ServerEvent] = []
        for index, choice in enumerate(self.choices):
            if self.is_chat or choice.echo.text:
                unsent.append(chunk(index, choice.echo, role="assistant"))
        async for index, piece in self._pieces(generation):
            finish = self.choices[index].text.finish
            has_content = piece.text or piece.tokens
            if has_content:
                unsent.append(chunk(index, piece))
            if finish:
                unsent.append(chunk(index, NOTHING, finish))
            if (has_content or finish) and not all(choice.text.finish for choice in self.choices):
                yield unsent
                unsent = []
        if include_usage:
            unsent.append({**header, "choices": [], "usage": self._usage()})
        yield [*unsent, "[DONE]"]

    async def _pieces(self, generation: Generation) -> AsyncIterator[tuple[int, Piece]]:
        """What each frame adds, with the index of its choice."""
        async for frame in generation:
            index = frame.update.row
            piece = self.choices[index].take(frame.update)
            if self.choices[index].text.finish:  # perhaps by a stop text, of which the worker knows nothing
                generation.stop(index)
            yield index, piece

    def _header(self, chat_object: str) -> dict[str, object]:
        kind = chat_object if self.is_chat else "text_completion"
        return {"id": self.id, "object": kind, "created": self.created, "model": self.engine.name}

    def _choice(self, index: int, content: Json, tokens: Sequence[ScoredToken], finish: str | None) -> Json:
        formatted = None
        if self.choices[index].log:
            in_format = logprobs.chat_format if self.is_chat else logprobs.completion_format
            formatted = in_format(self.engine.tokenizer, tokens)
        return {"index": index, **content, "logprobs": formatted, "finish_reason": finish}

    def _usage(self) -> Json:
        n_given = self.n_prompt_tokens
        n_written = sum(choice.text.n_tokens for choice in self.choices)
        return {"prompt_tokens": n_given, "completion_tokens": n_written, "total_tokens": n_given + n_written}
