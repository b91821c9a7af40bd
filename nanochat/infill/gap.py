"""A request to fill the gap between two texts, and which models can answer one."""

from collections.abc import Callable
from dataclasses import dataclass

from nanochat.common.errors import UserError
from nanochat.engine import Engine, check_min_tokens
from nanochat.inference.sequence import GenerationRequest
from nanochat.infill.templates import end_token, require_room
from nanochat.objectives.mdlm import MaskedDiffusion


@dataclass(frozen=True, kw_only=True)
class Gap(GenerationRequest):
    """From `min_tokens` to `max_tokens` tokens between two texts. It is decoded by `filling.decode`.

    The model sees `prompt` (BOS, or a conversation), `before`, the gap, `after` and `closing`. The two texts are not
    tokenized yet, because their tokens depend on how the gap completes the words at its edges.
    """

    before: str
    after: str
    # Called between the many passes that go into its plan. A server lets other requests have the device meanwhile.
    pause: Callable[[], None] = lambda: None

    @property
    def is_exact(self) -> bool:
        """Then there is no length to find, and the texts are tokenized as they stand."""
        return self.min_tokens == self.max_tokens


def searches_length(engine: Engine) -> bool:
    return isinstance(engine.model.objective, MaskedDiffusion)


def fim_prompt(engine: Engine, before: list[int], after: list[int]) -> list[int]:
    """Empty if the model has not learned to fill in the middle."""
    return engine.model.objective.fim_prompt(engine.tokenizer.bos, before, after) or []


def can_fill(engine: Engine) -> bool:
    return searches_length(engine) or bool(fim_prompt(engine, [], []))


def make_gap(
    engine: Engine, opening: GenerationRequest, before: str, after: str, min_tokens: int | None, closed: bool = False
) -> Gap:
    """A gap in the response to `opening`, of up to its `max_tokens`. If `closed`, the text ends with `after`."""
    if not can_fill(engine):
        raise UserError(
            f"{engine.label} cannot fill a gap. Use a diffusion model, or a block model trained with --fim-share."
        )
    if opening.tool and not searches_length(engine):
        raise UserError(f"{engine.label} fills gaps in documents, and not in replies. Use its base model (-i base).")
    if min_tokens is None:
        min_tokens = 1  # whoever asks for a gap to be filled takes it that something is missing
    check_min_tokens(min_tokens, opening.max_tokens)

    runs_to_the_end = not after and min_tokens < opening.max_tokens
    closing = [end_token(engine, opening)] if closed or runs_to_the_end else []
    before_tokens = engine.tokenizer.encode(before)
    after_tokens = engine.tokenizer.encode(after)
    given = fim_prompt(engine, before_tokens, after_tokens) or [*opening.prompt, *before_tokens, *after_tokens]
    n_given = len(given) + len(closing)
    require_room(engine, n_given + max(1, min_tokens))
    return Gap(
        opening.prompt,
        max_tokens=min(opening.max_tokens, engine.context - n_given),
        sampling=opening.sampling,
        min_tokens=min_tokens,
        closing=closing,
        before=before,
        after=after,
    )
