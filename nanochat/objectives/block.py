"""Block diffusion: one set of weights that is both an AR model and a denoiser of the next K tokens.

It follows BD3-LM (arxiv.org/abs/2503.09573) and TiDAR (arxiv.org/abs/2511.08923). A row is fed as two streams. The
clean one is plain AR. The noisy one holds partly masked copies of some blocks, each of which is a small MDLM problem,
given the clean text before it. `two_streams.py` builds such batches. This file says which blocks get a copy, and
connects the modes of decoding. `draft.py` trains the draft head, and `speculation.py` decodes with it.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from nanochat.common.errors import UserError
from nanochat.common.flags import fraction, positive
from nanochat.inference.sampling import MODES, SampledToken
from nanochat.inference.scoring import Scorer, Scoring, ScoringRequest, Span
from nanochat.inference.sequence import MASK, ForwardInput, SequenceState, Window
from nanochat.model.config import GPTConfig
from nanochat.model.gpt import GPT, IGNORE
from nanochat.model.loss import weighted_cross_entropy
from nanochat.objectives import draft, fim, mdlm, mdlm_scoring, speculation, two_streams, unmasking
from nanochat.objectives.ar import Autoregressive
from nanochat.objectives.batch import Batch, Example, hidden_states
from nanochat.objectives.mdlm_scoring import Denoiser
from nanochat.objectives.noise import Noise
from nanochat.objectives.protocol import Objective, RowFlops, SamplingDefaults
from nanochat.objectives.recipe import Recipe, RecipeJson, ar_share_option, loss_weight_option, option, shift_option
from nanochat.objectives.two_streams import Blocks

NOISY_FRACTION = 0.25  # of a training row's blocks get a noisy copy


def noisy_blocks(length: int, size: int) -> int:
    """How many copies a training row of `length` tokens has."""
    return max(1, round(NOISY_FRACTION * length / size))


@dataclass(frozen=True)
class BlockRecipe(Recipe):
    """A checkpoint that lacks an option has the value here. New runs start from `BlockDiffusion.recipes`."""

    loss_weight: str = loss_weight_option("uniform")
    shift: bool = shift_option(True)
    ar_share: float = ar_share_option(0.7)
    block_size: int = option(8, "tokens that are denoised together", type=positive)
    draft_head: bool = option(False, "train a small head that writes a block's tokens in turn")
    fim_share: float = option(0.0, "fraction of the documents that teach filling a gap", type=fraction)

    def check(self, sequence_len: int) -> None:
        super().check(sequence_len)
        if not 2 <= self.block_size <= sequence_len // 2:
            raise UserError(f"--block-size is {self.block_size}. It must be from 2 to half of --max-seq-len.")

    def to_json(self) -> RecipeJson:
        """Without what is off, so that such a checkpoint keeps format 1, and older releases open it."""
        stored = super().to_json()
        for name in ("draft_head", "fim_share"):
            if not stored[name]:
                del stored[name]
        return stored


class BlockDiffusion(Objective):
    causal = True
    loss_is_bound = True
    extra_tokens = 1  # the mask
    recipes = {"plain": BlockRecipe(draft_head=True, fim_share=0.1)}
    ar_first = 1.0
    controls = ("mode", "order", "steps", "refine", "threshold")
    base_defaults = {"mode": "causal", "order": "entropy"}
    chat_defaults = {"mode": "speculative", "order": "threshold"}
    exact_decoding = {"order": "left-to-right"}
    recipe: BlockRecipe

    @classmethod
    def network_config(cls, shape: GPTConfig, recipe: BlockRecipe) -> GPTConfig:
        config = super().network_config(shape, recipe)
        n_markers = len(fim.Markers._fields) if recipe.fim_share else 0
        return replace(config, extra_tokens=config.extra_tokens + n_markers, draft_head=recipe.draft_head)

    @property
    def mask_id(self) -> int:
        return self.config.vocab_size

    @property
    def _markers(self) -> fim.Markers:
        return fim.Markers(suffix=self.mask_id + 1, text=self.mask_id + 2)

    @cached_property
    def causal_stream(self) -> Autoregressive:
        return Autoregressive(self.config, Recipe())

    @cached_property
    def _denoiser(self) -> Denoiser:
        return Denoiser(self.config, self.mask_id, self.recipe.shift, self.recipe.block_size)

    @property
    def title(self) -> str:
        parts = [f"blocks of {self.recipe.block_size}", f"{self.recipe.loss_weight} weight"]
        if self.recipe.shift:
            parts.append("shift")
        if self.recipe.ar_share:
            parts.append(f"{100 * self.recipe.ar_share:.3g}% AR")
        if self.recipe.draft_head:
            parts.append("draft head")
        if self.recipe.fim_share:
            parts.append(f"{100 * self.recipe.fim_share:.3g}% FIM")
        return ", ".join(parts)

    def row_flops(self) -> RowFlops:
        size = self.recipe.block_size
        length = self.config.sequence_len
        n_copies = noisy_blocks(length, size)
        denoising = n_copies * size * self.config.flops_per_token(ahead=size)
        if self.recipe.draft_head:  # how many copies are wholly masked is random, so this is its mean
            wholly_masked = two_streams.wholly_masked_fraction(size, self.recipe.loss_weight == "uniform")
            n_blocks = n_copies * wholly_masked + len(draft.unmasked_starts(length, size))
            denoising += round(n_blocks * (size - 1) * draft.flops_per_token(self.config))
        return RowFlops(next_token=self.causal_stream.row_flops().next_token, denoising=denoising)

    # Training

    def training_rows(self, rows: Tensor, noise: Noise) -> Tensor:
        if not self.recipe.fim_share:
            return rows
        return fim.rearrange(rows, self._markers, self.recipe.fim_share, seed=[noise.seed, noise.step])

    def training_batch(self, rows: Tensor, noise: Noise) -> Batch:
        """Some blocks of a grid. The grid's offset is random, because a prompt can end anywhere."""
        size = self.recipe.block_size
        length = rows.size(1) - 1
        rng = noise.shared()
        grid = np.arange(1 + rng.integers(size), length - size + 2, size)
        starts = np.sort(rng.choice(grid, noisy_blocks(length, size), replace=False))
        return self._pretraining_batch(rows, starts, noise, validation=False)

    def validation_batch(self, rows: Tensor, noise: Noise) -> Batch:
        """Every block once, so that their ELBOs add up to the row's."""
        starts = np.arange(1, rows.size(1), self.recipe.block_size)
        return self._pretraining_batch(rows, starts, noise, validation=True)

    def _pretraining_batch(self, rows: Tensor, starts: np.ndarray, noise: Noise, validation: bool) -> Batch:
        size = self.recipe.block_size
        clean = self.causal_stream.training_batch(rows, noise)
        # Target i is token i + 1. The last block may run past the row.
        padded = np.pad(clean.targets, ((0, 0), (1, size)), constant_values=IGNORE)
        clean_per_noisy = clean.targets.size(1) / (len(starts) * size)
        blocks = Blocks(starts[None], padded[:, starts[:, None] + np.arange(size)], clean_per_noisy)
        draws = noise.uniform(len(rows), len(starts) * (size + 2)).numpy().reshape(len(rows), len(starts), size + 2)
        return self._join(clean, blocks, draws, validation)

    def _join(self, clean: Batch, blocks: Blocks, draws: np.ndarray, validation: bool) -> Batch:
        uniform_weight = self.recipe.loss_weight == "uniform" and not validation
        weights = two_streams.draw_masks(blocks, draws, uniform_weight)
        batch = two_streams.join(self._denoiser, clean, blocks, weights, validation)
        if validation or not self.recipe.draft_head:  # the head is no part of the denoiser's ELBO
            return batch
        draft_blocks = draft.training_blocks(clean, batch, self.recipe.block_size, self.mask_id, self.recipe.shift)
        return batch._replace(draft_blocks=draft_blocks)

    def loss(self, network: GPT, batch: Batch) -> Tensor:
        """Both streams' losses are weighted cross-entropies, so one sum has them both."""
        hidden = hidden_states(network, batch)  # (B, T + nK, C)
        loss = weighted_cross_entropy(network, hidden, batch.targets, batch.weights)
        if batch.draft_blocks:
            return loss + draft.distillation_loss(network, hidden, batch)
        return loss

    validation_loss = loss  # this very function, whatever a subclass adds to its own `loss`

    def parallel_stream(self, with_masks: bool) -> Objective | None:
        return draft.ParallelStream(self._denoiser, with_masks) if self.recipe.draft_head else None

    def chat_examples(
        self, tokens: np.ndarray, loss_mask: np.ndarray, length: int, rng: np.random.Generator, validation: bool
    ) -> list[Example]:
        return self.causal_stream.chat_examples(tokens, loss_mask, length, rng, validation)

    def chat_batches(
        self, packed: Batch, end_tokens: Collection[int], rng: np.random.Generator, validation: bool
    ) -> list[Batch]:
        size = self.recipe.block_size
        if validation:
            groups = two_streams.all_reply_blocks(packed, size)
        else:
            count = noisy_blocks(packed.inputs.size(1), size)
            groups = [two_streams.random_reply_blocks(packed, size, count, end_tokens, rng)]
        batches = []
        for blocks in groups:
            draws = rng.random((*blocks.tokens.shape[:2], size + 2))
            batches.append(self._join(packed, blocks, draws, validation))
        return batches

    # Scoring, as a denoiser. `causal_stream` scores as an AR model.

    def scoring_requests(self, span: Span, scoring: Scoring) -> Iterator[ScoringRequest]:
        return mdlm_scoring.scoring_requests(self._denoiser, span, scoring)

    def describe_scoring(self, scoring: Scoring) -> str:
        return mdlm_scoring.describe(self._denoiser, scoring)

    def is_greedy(self, scorer: Scorer, spans: Sequence[Span], scoring: Scoring) -> list[bool]:
        return mdlm_scoring.is_greedy(self._denoiser, scorer, spans, scoring)

    def prompt_passes(self, span: Span, scoring: Scoring) -> int:
        """The prompt is causal, so a prefix tree feeds it once. The ELBO's draws fill several trees."""
        return 1 if scoring.method == "chain" else scoring.draws

    def causal_tokens(self, span: Span) -> int:
        """With `shift`, a block's first token is predicted by the clean token before it."""
        if not self.recipe.shift:
            return 0
        block_starts = range(span.origin or span.start, len(span.tokens), self.recipe.block_size)
        return sum(start >= span.start for start in block_starts)

    # Decoding

    def fim_prompt(self, bos: int, prefix: list[int], suffix: list[int]) -> list[int] | None:
        return fim.prompt(bos, self._markers, prefix, suffix) if self.recipe.fim_share else None

    @property
    def modes(self) -> tuple[str, ...]:
        return MODES if self.recipe.draft_head else ("causal", "diffusion", "speculative")

    def decoding_defaults(self, is_chat: bool) -> SamplingDefaults:
        defaults = super().decoding_defaults(is_chat)
        return defaults | {"mode": "auto"} if self.recipe.draft_head else defaults

    @property
    def lookahead(self) -> int:
        return self.recipe.block_size

    def next_input(self, state: SequenceState) -> ForwardInput:
        mode = state.request.sampling.mode
        if mode not in self.modes:
            raise UserError(f"The mode {mode} needs a draft head. Use speculative, or train with --draft-head.")
        if mode == "causal":
            return self.causal_stream.next_input(state)
        if mode == "diffusion":
            return self._denoising_input(state)
        if self.recipe.draft_head:
            return speculation.with_masks(self._denoiser, state, speculation.checking_input(state))
        if state.drafted:
            return speculation.checking_input(state)
        return speculation.denoiser_drafting_input(self._denoiser, state)

    def commit(self, state: SequenceState, sampled: list[SampledToken]) -> None:
        mode = state.request.sampling.mode
        if mode == "causal":
            self.causal_stream.commit(state, sampled)
        elif mode == "diffusion":
            unmasking.reveal(state, sampled)
            mdlm.plan_step(state, "linear")
        elif self.recipe.draft_head:
            last_choice = speculation.accept(state, sampled)
            state.draft_input = speculation.head_input(self._denoiser, state, last_choice)
        elif state.drafted:
            speculation.accept(state, sampled)
        else:  # the first token is the clean stream's, and the others are the denoiser's
            speculation.accept(state, sampled[:1])
            speculation.propose(state, sampled[1:])

    def commit_draft(self, state: SequenceState, drafted: list[SampledToken]) -> None:
        if state.request.sampling.mode == "parallel":
            speculation.write(state, drafted)
        else:
            speculation.propose(state, drafted)

    def _output_position(self, state: SequenceState, position: int) -> int:
        """The index, in the whole text, of the denoiser's output for a position of the response."""
        index = len(state.request.prompt) + position
        return index - 1 if self.recipe.shift else index

    def _denoising_input(self, state: SequenceState) -> ForwardInput:
        """The diffusion mode: MDLM's decoding, a block at a time."""
        size = self.recipe.block_size
        if state.window is None:
            start = len(state.tokens)
            state.tokens += [MASK] * min(size, state.room)
            state.window = Window(list(range(start, len(state.tokens))))
            mdlm.plan_step(state, "linear")
        window = state.window
        text = state.request.prompt + [self.mask_id if token == MASK else token for token in state.tokens]
        text += [self.mask_id] * (size - len(window.positions))  # the network has only ever seen whole blocks
        positions = [self._output_position(state, position) for position in window.to_predict]
        return ForwardInput(text, positions, window.to_predict, noisy=size, attempt=state.passes)
