"""Text in, text out.

An `Engine` makes requests from prompts and conversations, and spells the tokens that come back:

    request = engine.prompt_request("Who has a fox?", 64, engine.sampling(temperature=0))
    [update] = engine.model.generate([request])
    print(engine.text(update.tokens))

To pass a text on while it is still being written, feed each update of `engine.model.decode` to a `CommittedText`.
"""

import bisect
import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

from nanochat.calculator import answer_call
from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.common.errors import UserError, suggest
from nanochat.common.runtime import Runtime
from nanochat.data import chat_formats, conversation
from nanochat.data.conversation import Message
from nanochat.data.tokenizer import Tokenizer
from nanochat.inference.sampling import SamplingParams
from nanochat.inference.sequence import MASK, GenerationRequest, Tool, Update
from nanochat.objectives import OBJECTIVES
from nanochat.objectives.language_model import LanguageModel
from nanochat.objectives.protocol import Objective

UNIVERSAL_OPTIONS = ("temperature", "top_k", "top_p", "seed")  # any other must be among the objective's `controls`
SPELLINGS = {
    # A calculator call is shown as <<expression=result>>, which is also how `conversation.with_calls` reads it.
    "python_start": "<<",
    "python_end": ">>",
    "output_start": "=",
    "output_end": ">>",
    # EOS padding, which is seen only while a text is being written.
    "assistant_end": "∎",
    "bos": "∎",
}


class ContextExceeded(UserError):
    """What the model has to read does not fit its context."""


def require_control(kind: type[Objective], model_name: str, control: str) -> None:
    """Refuse an option that the objective would ignore, and name those that would heed it."""
    if control in kind.controls:
        return
    others = [name for name, other in OBJECTIVES.items() if control in other.controls]
    if others:
        advice = f"Leave that out, or use a {' or '.join(others)} model."
    else:
        advice = suggest(control, kind.controls + UNIVERSAL_OPTIONS)
    raise UserError(f"{model_name} has no {control}. {advice}")


def make_sampling(
    objective: Objective | type[Objective], model_name: str, is_chat: bool, options: dict[str, Any]
) -> SamplingParams:
    """The model's defaults, but for the options that are not None. A class stands for a model yet to be trained."""
    kind = objective if isinstance(objective, type) else type(objective)
    given = {name: value for name, value in options.items() if value is not None}
    controls = sorted(given.keys() - UNIVERSAL_OPTIONS)
    for control in controls:
        require_control(kind, model_name, control)

    # An option that steers the denoiser implies the mode in which the denoiser writes.
    denoising_controls = [control for control in controls if control != "mode"]
    if denoising_controls:
        mode = given.setdefault("mode", "diffusion")
        if mode != "diffusion":
            raise UserError(f"{denoising_controls[0]} is for the diffusion mode, not {mode}. Drop one of them.")
    if given.get("refine"):
        given.setdefault("order", "ancestral")
    if "threshold" in given and given.setdefault("order", "threshold") != "threshold":
        raise UserError(f"threshold is for the order of that name, not {given['order']}. Drop one of them.")

    if isinstance(objective, type):
        defaults = kind.chat_defaults if is_chat else kind.base_defaults
        return SamplingParams(**(defaults | given))
    context = objective.config.sequence_len
    if given.get("block", 0) > context:
        raise UserError(f"block is {given['block']}, and the context of {model_name} is {context}. Lower it.")
    sampling = SamplingParams(**(objective.decoding_defaults(is_chat) | given))
    if objective.modes and sampling.mode not in objective.modes:
        raise UserError(
            f"{model_name} has no mode {sampling.mode}. "
            f"Choose among {', '.join(objective.modes)}, or train a block model with --draft-head."
        )
    return sampling


def check_min_tokens(min_tokens: int, max_tokens: int) -> None:
    if not 0 <= min_tokens <= max_tokens:
        raise UserError(
            f"min_tokens is {min_tokens}. It must be from 0 to max_tokens, which is {max_tokens}. "
            "Change one of them (on the command line, --min-tokens or -m)."
        )


def at_least(request: GenerationRequest, min_tokens: int | None) -> GenerationRequest:
    """The same open-ended request, whose text cannot end before it has this many tokens."""
    if min_tokens is None:
        return request
    check_min_tokens(min_tokens, request.max_tokens)
    return replace(request, min_tokens=min_tokens)


@dataclass(frozen=True)
class Engine:
    """A model with its tokenizer."""

    name: str
    model: LanguageModel
    tokenizer: Tokenizer
    is_chat: bool
    examples: list[str] = field(default_factory=list)  # prompts that its training run was given to try
    description: str = ""  # what it knows, in its maker's words, for the page's welcome
    infill_example: list[str] = field(default_factory=list)  # the texts before and after a gap that it can fill

    @classmethod
    def load(cls, saved: Checkpoint, runtime: Runtime) -> "Engine":
        model = saved.load(runtime)
        model.network.freeze()
        name = saved.tag if saved.source == "sft" else f"{saved.source}/{saved.tag}"
        user_config = saved.meta.get("user_config", {})
        return cls(
            name + saved.suffix,
            model,
            saved.tokenizer(),
            is_chat=saved.source != "base",
            examples=user_config.get("sample_prompts") or [],
            description=user_config.get("description") or "",
            infill_example=user_config.get("infill_example") or [],
        )

    @property
    def context(self) -> int:
        return self.model.network.config.sequence_len

    # What the model can do

    def sampling(self, **options: Any) -> SamplingParams:
        """The model's defaults, but for the options that are not None."""
        return make_sampling(self.model.objective, self.label, self.is_chat, options)

    def require_decoding(self) -> None:
        objective = self.model.objective
        if not objective.supports("decoding"):
            raise objective.unsupported("decoding")

    def require_control(self, control: str) -> None:
        require_control(type(self.model.objective), self.label, control)

    @property
    def label(self) -> str:
        return f"{self.name} ({self.model.objective.title})"

    # From text to requests

    def prompt_request(self, text: str, max_tokens: int, sampling: SamplingParams) -> GenerationRequest:
        """A chat model answers the text, and a base model continues it."""
        request, _ = self.chat_request([{"role": "user", "content": text}], max_tokens, sampling)
        return request

    def text_request(self, text: str, max_tokens: int, sampling: SamplingParams) -> GenerationRequest:
        """Continue a document."""
        return self.tokens_request(self.tokenizer.encode_document(text), max_tokens, sampling)

    def tokens_request(self, prompt: list[int], max_tokens: int, sampling: SamplingParams) -> GenerationRequest:
        """The same for a document's tokens, which start with BOS."""
        if len(prompt) > self.context:
            raise ContextExceeded(
                f"The prompt has {len(prompt)} tokens, and {self.name}'s context is {self.context}. Shorten it."
            )
        return self._open_ended_request(prompt, max_tokens, sampling)

    def chat_request(
        self, messages: list[Message], max_tokens: int, sampling: SamplingParams, exact: int = 0
    ) -> tuple[GenerationRequest, int]:
        """Reply to the last message, or continue it if it is the assistant's. Also returns how many were dropped.

        The oldest messages go, to leave the reply room, but the opening system messages stay. A base model knows no
        turns, so it drops all but the last. If the reply will be pinned to a length, that is `exact`.
        """
        history = chat_formats.read_history(messages)
        if not self.is_chat:
            return self.text_request(conversation.spelled(history[-1]), max_tokens, sampling), len(history) - 1

        # A pinned reply must fit whole, with its end token. Any other may outgrow the context as it is written.
        reply_room = exact + 1 if exact else min(max_tokens, self.context // 4)
        prompt_room = self.context - reply_room
        system, turns = chat_formats.split_system(history)

        @cache
        def prompt_from(start: int) -> list[int]:
            return self._chat_prompt(system, turns[start:])

        def fits(start: int) -> bool:
            return self._may_fit(system + turns[start:]) and len(prompt_from(start)) <= prompt_room

        n_dropped = 0
        if not fits(0):
            # An answer goes with its question, so what is kept does not start with one. The last question stays.
            questions = [index for index, turn in enumerate(turns) if turn["role"] != "assistant"] or [0]
            n_dropped = questions[bisect.bisect_left(questions, True, hi=len(questions) - 1, key=fits)]
        if not fits(n_dropped):
            is_counted = self._may_fit(system + turns[n_dropped:])
            n_tokens = len(prompt_from(n_dropped)) if is_counted else f"more than {self.context}"
            subject = "That message, with the system message," if system else "That message"
            advice = "Shorten it or the reply." if exact else "Shorten it."
            raise ContextExceeded(
                f"{subject} takes {n_tokens} tokens. The most is {max(0, prompt_room)}, which leaves room for a "
                f"reply in {self.name}'s context of {self.context}. {advice}"
            )
        return self.reply_request(prompt_from(n_dropped), max_tokens, sampling), n_dropped

    def _chat_prompt(self, system: list[Message], turns: list[Message]) -> list[int]:
        messages = [conversation.with_calls(message) for message in chat_formats.alternating(system, turns)]
        return conversation.reply_prompt(self.tokenizer, messages)

    def _may_fit(self, messages: list[Message]) -> bool:
        """False for what is far too long for the context, which then need not be tokenized."""
        if len(messages) > self.context:
            return False
        n_characters = sum(len(conversation.spelled(message)) for message in messages)
        return n_characters <= self.context * self._longest_token

    @cached_property
    def _longest_token(self) -> int:
        """In bytes, as it is shown."""
        return max(map(len, [*self.tokenizer.encoding.token_byte_values(), *self._spellings.values()]))

    def reply_request(
        self, prompt: list[int], max_tokens: int, sampling: SamplingParams, calculator: bool = True
    ) -> GenerationRequest:
        """For a prompt of any length. Without the calculator, a call gets no output."""
        answer = partial(answer_call, self.tokenizer) if calculator else _no_output
        tool = Tool(end=self.tokenizer.special["python_end"], call=answer)
        return replace(self._open_ended_request(prompt, max_tokens, sampling), tool=tool)

    def _open_ended_request(self, prompt: list[int], max_tokens: int, sampling: SamplingParams) -> GenerationRequest:
        self.require_decoding()
        end_tokens = (self.tokenizer.bos, self.tokenizer.special["assistant_end"])
        return GenerationRequest(prompt, max_tokens, sampling, stop=end_tokens)

    # From tokens to text

    def text(self, tokens: Sequence[int], mask: str = "") -> str:
        """The tokens as they are shown, with `mask` for each mask."""
        pieces = [mask.encode() if piece is None else piece for piece in self.pieces(tokens)]
        return b"".join(pieces).decode(errors="replace")

    def pieces(self, tokens: Sequence[int]) -> list[bytes | None]:
        """How each token is shown, in bytes, since it may be part of a character. A mask is None."""
        special = self.tokenizer.special
        spellings = self._spellings
        pieces: list[bytes | None] = []
        for position, token in enumerate(tokens):
            if token == special["output_start"] and position > 0 and tokens[position - 1] == special["python_end"]:
                pieces[-1] = b""  # the call goes on with its result, and is closed after that
            if token == MASK:
                pieces.append(None)
            elif token in spellings:
                pieces.append(spellings[token])
            else:
                pieces.append(self.tokenizer.encoding.decode_single_token_bytes(token))
        return pieces

    @cached_property
    def _spellings(self) -> dict[int, bytes]:
        return {self.tokenizer.special[name]: spelling.encode() for name, spelling in SPELLINGS.items()}

    def in_call(self, tokens: Sequence[int]) -> list[bool]:
        """Which tokens are part of a calculator call or its output."""
        special = self.tokenizer.special
        is_inside = False
        flags = []
        for token in tokens:
            if token in (special["python_start"], special["output_start"]):
                is_inside = True
            flags.append(is_inside)
            if token in (special["python_end"], special["output_end"]):
                is_inside = False
        return flags


def _no_output(response: list[int]) -> list[int]:
    return []


def new_tokens(request: GenerationRequest, tokens: list[int]) -> list[int]:
    """The response without the tokens that its template gave."""
    if not request.template:
        return tokens
    return [token for position, token in enumerate(tokens) if request.template[position] == MASK]


class CommittedText:
    """Turns a request's updates into text that can be sent at once: final, in order, and in whole characters.

    The text ends before the first of the `stop` texts. Stop reading updates once `finish` is set.
    """

    def __init__(self, engine: Engine, request: GenerationRequest, stop: str | Sequence[str] = ()):
        self.engine = engine
        self.request = request
        stop_texts = [stop] if isinstance(stop, str) else stop
        self.stop_texts = [text for text in stop_texts if text]
        self.n_tokens = 0  # read so far
        self.finish: str | None = None  # "stop" or "length"
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")  # keeps the bytes of a half character
        self._unsent = ""

    def take(self, update: Update) -> str:
        """The text that this update adds, which may be none."""
        committed = new_tokens(self.request, update.tokens[: update.committed])
        if committed[-1:] == [self.engine.tokenizer.special["python_end"]] and not update.finish:
            committed = committed[:-1]  # how it is shown depends on the next token: see `Engine.pieces`
        for piece in self.engine.pieces(committed[self.n_tokens :]):
            self.n_tokens += 1
            self._unsent += self._utf8.decode(piece or b"")
            stop_starts = [self._unsent.index(text) for text in self.stop_texts if text in self._unsent]
            if stop_starts:
                self.finish = "stop"
                return self._unsent[: min(stop_starts)]
        if update.finish:
            self.finish = update.finish
            return self._unsent + self._utf8.decode(b"", final=True)
        n_safe = self._count_safe_characters()
        text = self._unsent[:n_safe]
        self._unsent = self._unsent[n_safe:]
        return text

    def _count_safe_characters(self) -> int:
        """Those before any tail that could still turn out to be the start of a stop text."""
        for start in range(len(self._unsent)):
            if any(text.startswith(self._unsent[start:]) for text in self.stop_texts):
                return start
        return len(self._unsent)
