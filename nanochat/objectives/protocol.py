"""What the rest of the code may ask of an objective.

An objective holds no weights. It knows its recipe and the network's shape, and is handed the network or a sequence's
state when it needs one. Only the first group of methods is required. Without a later group it still trains, and the
commands that need that group say so.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from nanochat.common.errors import UserError
from nanochat.inference.sampling import SampledToken
from nanochat.inference.scoring import Scoring, ScoringRequest, ScoringRules, Span
from nanochat.inference.sequence import ForwardInput, SequenceState
from nanochat.model.config import GPTConfig
from nanochat.model.gpt import GPT
from nanochat.objectives.batch import Batch, Example
from nanochat.objectives.noise import Noise
from nanochat.objectives.recipe import Recipe

# The optional parts, each with the method by which it is known that an objective has it.
PARTS = {"scoring": "scoring_requests", "decoding": "next_input", "fine-tuning": "chat_examples"}
SamplingDefaults = dict[str, Any]  # fields of SamplingParams


class RowFlops(NamedTuple):
    """Of training on one row, forward and backward."""

    next_token: int
    denoising: int

    @property
    def total(self) -> int:
        return self.next_token + self.denoising


class Objective(ScoringRules, Protocol):
    """Subclass this, and you get the defaults below. To vary an objective that exists, subclass that one."""

    causal: ClassVar[bool]  # whether a text's clean tokens are read causally, so that a KV cache can hold them
    loss_is_bound: ClassVar[bool]  # whether its validation loss is only an upper bound on the negative log-likelihood
    extra_tokens: ClassVar[int] = 0  # ids past the vocabulary that it feeds and never predicts, such as a mask
    conditioned: ClassVar[bool] = False  # whether it gives every pass an extra input, such as t. See GPT.hidden.
    recipes: ClassVar[dict[str, Recipe]] = {"plain": Recipe()}  # the values of --recipe; "best" is optional
    ar_first: ClassVar[float] = 0.0  # the part of --ar-share that is whole steps at the start, not rows of later ones
    left_to_right_share: ClassVar[float] = 0.0  # of fine-tuning's conversations. Above 0, write left_to_right_examples.

    controls: ClassVar[tuple[str, ...]] = ()  # the decoding options that it heeds, beyond temperature, top-k and seed
    base_defaults: ClassVar[SamplingDefaults] = {}  # before fine-tuning
    chat_defaults: ClassVar[SamplingDefaults] = {}  # and after
    exact_decoding: ClassVar[SamplingDefaults] = {}  # under which a sample's likelihood is the left-to-right score

    config: GPTConfig
    recipe: Any  # one of its own recipes

    def __init__(self, config: GPTConfig, recipe: Recipe):
        self.config = config
        self.recipe = recipe

    @classmethod
    def named_recipe(cls, name: str) -> Recipe:
        return cls.recipes.get(name, cls.recipes["plain"])

    @classmethod
    def network_config(cls, shape: GPTConfig, recipe: Any) -> GPTConfig:
        """The network of this shape, with whatever the objective adds to it under this recipe."""
        return replace(shape, extra_tokens=cls.extra_tokens, conditioned=cls.conditioned)

    @classmethod
    def supports(cls, part: str) -> bool:
        """Whether the class has written this one of PARTS."""
        return getattr(cls, PARTS[part]) is not getattr(Objective, PARTS[part])

    def unsupported(self, part: str) -> UserError:
        return UserError(
            f"The objective {self.title} has no {part}. "
            f"Use a model of another objective, or give {type(self).__name__} the method {PARTS[part]}."
        )

    # Pretraining and bpb

    @property
    @abstractmethod
    def title(self) -> str:
        """Heads the model's column in a table."""

    @abstractmethod
    def row_flops(self) -> RowFlops:
        """Runs are compared at equal FLOPs, so count them all."""

    def training_rows(self, rows: Tensor, noise: Noise) -> Tensor:
        """A change to the (B, T+1) text itself, which the plain AR rows of --ar-share get too."""
        return rows

    @abstractmethod
    def training_batch(self, rows: Tensor, noise: Noise) -> Batch:
        """From (B, T+1) rows of text, each of which starts with BOS."""

    @abstractmethod
    def validation_batch(self, rows: Tensor, noise: Noise) -> Batch:
        """The same, such that `validation_loss` estimates the negative log-likelihood, or an upper bound on it."""

    @abstractmethod
    def loss(self, network: GPT, batch: Batch) -> Tensor:
        """A differentiable scalar: the sum over the batch. A position whose weight is 0 must add nothing."""

    def validation_loss(self, network: GPT, batch: Batch) -> Tensor:
        """What bpb is made of. If `loss` has a regulariser or label smoothing, write this one without it."""
        return self.loss(network, batch)

    # Scoring: CORE, left-to-right bpb and RL. `ScoringRules` has four more methods, with defaults.

    def scoring_requests(self, span: Span, scoring: Scoring) -> Iterator[ScoringRequest]:
        """Forward passes whose weighted log-probabilities add up to the span's."""
        raise self.unsupported("scoring")

    def describe_scoring(self, scoring: Scoring) -> str:
        """The method, as it is named beside a score."""
        raise self.unsupported("scoring")

    # Decoding

    def next_input(self, state: SequenceState) -> ForwardInput:
        """The sequence's next forward pass. To spend several on the same positions, open `state.window`."""
        raise self.unsupported("decoding")

    def commit(self, state: SequenceState, sampled: list[SampledToken]) -> None:
        """Write some of that pass's tokens into the state. Set `state.window` to None once they are final."""
        raise self.unsupported("decoding")

    def commit_draft(self, state: SequenceState, drafted: list[SampledToken]) -> None:
        """The same for the draft head's tokens, if `commit` asked for some by setting `state.draft_input`."""
        raise TypeError(f"{type(self).__name__} asks for a draft, and has no commit_draft")

    @property
    def modes(self) -> tuple[str, ...]:
        """The values of the control `mode` that this model has."""
        return ()

    def decoding_defaults(self, is_chat: bool) -> SamplingDefaults:
        return self.chat_defaults if is_chat else self.base_defaults

    def fim_prompt(self, bos: int, prefix: list[int], suffix: list[int]) -> list[int] | None:
        """The prompt whose continuation, up to BOS, fills the gap between the two, if the model has learned one."""
        return None

    @property
    def lookahead(self) -> int:
        """For a causal model: how many tokens a pass may feed past the response's limit."""
        return 0

    def parallel_stream(self, with_masks: bool) -> "Objective | None":
        """The objective whose validation loss is the exact one of a draft head, at one pass a block, if it has one."""
        return None

    @property
    def causal_stream(self) -> "Objective | None":
        """The objective under which the same weights are an exact AR model, if they are one too."""
        return None

    # Fine-tuning

    def chat_examples(
        self, tokens: np.ndarray, loss_mask: np.ndarray, length: int, rng: np.random.Generator, validation: bool
    ) -> list[Example]:
        """From a conversation of up to `length` + 1 tokens. The assistant wrote those where `loss_mask` is true."""
        raise self.unsupported("fine-tuning")

    def left_to_right_examples(self, tokens: np.ndarray, loss_mask: np.ndarray, length: int) -> list[Example]:
        """In place of `chat_examples` for some conversations: every token of the replies, given the text before it."""
        raise TypeError(f"{type(self).__name__} has a left_to_right_share, and no left_to_right_examples")

    def chat_batches(
        self, packed: Batch, end_tokens: Collection[int], rng: np.random.Generator, validation: bool
    ) -> list[Batch]:
        """From rows packed with those examples. `end_tokens` end a reply or a calculator call."""
        return [packed]
