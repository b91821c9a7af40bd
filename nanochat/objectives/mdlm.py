"""Masked diffusion: MDLM (Sahoo et al., 2024, arxiv.org/abs/2406.07524), in the paper's notation.

Time t runs from 0 to 1. x_0 is the clean text. In x_t each token survives with probability alpha_t, and is a mask
otherwise. A bidirectional network predicts x_0 from x_t, and is trained on the negative ELBO:

    E_t  -alpha'_t / (1 - alpha_t) * sum over the masked positions i of -log p(x_0[i] | x_t)

The paper's SUBS parameterisation has two rules, and both hold here by construction. The network never predicts a mask,
because its output layer has no row for one. A visible token is carried over, because it is neither scored nor sampled
again. The network is not told t: the masks show it, and the paper finds that it makes little difference.

The functions come first, in the paper's order. The class at the end only connects them to the trainer and the decoder.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from nanochat.common.errors import UserError
from nanochat.common.flags import fraction
from nanochat.inference.sampling import SampledToken
from nanochat.inference.scoring import Scorer, Scoring, ScoringRequest, Span
from nanochat.inference.sequence import MASK, ForwardInput, SequenceState, Window
from nanochat.model.gpt import GPT, IGNORE
from nanochat.model.loss import weighted_cross_entropy
from nanochat.objectives import mdlm_chat, mdlm_scoring, unmasking
from nanochat.objectives.batch import Batch, Example, hidden_states
from nanochat.objectives.masking import mask_exactly
from nanochat.objectives.mdlm_scoring import Denoiser
from nanochat.objectives.noise import Noise
from nanochat.objectives.protocol import Objective, RowFlops
from nanochat.objectives.recipe import Recipe, RecipeJson, ar_share_option, loss_weight_option, option, shift_option

EPS = 1e-3  # training keeps this far from t = 0, where the ELBO's weight is infinite
LAST_T = 1e-5  # where sampling stops. Any mask that is left then takes its likeliest token.


# Training


def draw_t(noise: Noise, n_rows: int, margin: float) -> Tensor:
    """(B,) timesteps, uniform on [EPS, 1). A `margin` leaves out that much at both ends."""
    uniform = margin + (1 - 2 * margin) * noise.stratified(n_rows)
    return EPS + (1 - EPS) * uniform


def mask_probability(t: Tensor, schedule: str) -> Tensor:
    """The noise schedule, as 1 - alpha_t. The linear one is the paper's "log-linear"."""
    if schedule == "cosine":
        return 1 - torch.cos(math.pi / 2 * t)
    return t


def add_noise(x_0: Tensor, t: Tensor, uniform: Tensor, schedule: str, mask_id: int) -> tuple[Tensor, Tensor]:
    """The forward process q(x_t | x_0), for (B, T) tokens and as many uniform draws. Returns (x_t, is_masked)."""
    mask_prob = (1 - EPS) * mask_probability(t, schedule)  # (B,): as in the paper's code, alpha_1 is EPS and not 0
    is_masked = uniform < mask_prob[:, None]  # (B, T)
    return x_0.masked_fill(is_masked, mask_id), is_masked


def elbo_weight(t: Tensor, schedule: str) -> Tensor:
    """(B,): -alpha'_t / (1 - alpha_t), the weight of each masked token's cross-entropy."""
    if schedule == "cosine":
        return math.pi / 2 * torch.sin(math.pi / 2 * t) / mask_probability(t, schedule)
    return 1 / t


def denoising_loss(network: GPT, batch: Batch) -> Tensor:
    """The negative ELBO of a batch whose inputs are x_t, whose targets are x_0, and whose weights are the ELBO's."""
    hidden = hidden_states(network, batch)  # (B, T, C)
    return weighted_cross_entropy(network, hidden, batch.targets, batch.weights)


# Sampling: the reverse process, from all masks at t = 1 to text at t = 0


def step_probabilities(alpha_t: float, alpha_s: float, refine: float) -> tuple[float, float]:
    """For a step from t back to s: the probabilities that a mask is revealed, and that a token is masked again.

    Plain MDLM has refine = 0, and so reveals with (alpha_s - alpha_t) / (1 - alpha_t). Remasking is ReMDM's
    (Wang et al., 2025, arxiv.org/abs/2503.00307). It reveals more masks to make up for those that it adds.
    """
    remask = min(refine, (1 - alpha_s) / alpha_t) if alpha_t > 0 else 0.0
    reveal = (alpha_s - (1 - remask) * alpha_t) / (1 - alpha_t)
    return reveal, remask


def plan_ancestral_step(state: SequenceState, window: Window, schedule: str) -> None:
    """Choose at random the masks that the next denoising step reveals. A step that reveals none costs no pass."""
    refine = state.request.sampling.refine
    n_steps = unmasking.count_steps(state, window)
    times = torch.from_numpy(np.linspace(1, LAST_T, n_steps + 1))
    alphas = (1 - mask_probability(times, schedule)).tolist()
    alphas[0] = 0.0  # exactly: the window starts as all masks
    while window.step < n_steps:
        reveal, remask = step_probabilities(alphas[window.step], alphas[window.step + 1], refine)
        window.step += 1
        uniform = torch.rand(len(window.positions), generator=state.rng, dtype=torch.float64).tolist()
        draws = dict(zip(window.positions, uniform, strict=True))
        # Under refinement an end token may be masked again, so what follows it may yet count.
        masks = [i for i in window.positions if state.tokens[i] == MASK] if refine else unmasking.open_masks(state)
        window.to_predict = [i for i in masks if draws[i] < reveal]
        window.to_remask = [i for i in window.positions if state.tokens[i] != MASK and draws[i] < remask]
        if window.to_predict:
            return
        unmasking.remask(state, window)
    window.to_predict = unmasking.open_masks(state)
    window.take_best = True


def plan_step(state: SequenceState, schedule: str) -> None:
    """Set the positions that the next pass predicts, under any order. Close the window if there are none."""
    window = state.window
    assert window
    if state.request.sampling.order == "ancestral":
        plan_ancestral_step(state, window, schedule)
    else:
        window.to_predict = unmasking.masks_to_predict(state, window)
    if not window.to_predict:
        state.window = None


# The objective


@dataclass(frozen=True)
class MaskedDiffusionRecipe(Recipe):
    """The defaults are plain MDLM. docs/objectives.md says what each of the others is worth."""

    loss_weight: str = loss_weight_option("bound")
    shift: bool = shift_option(False)
    ar_share: float = ar_share_option(0.0)
    t_margin: float = option(0.0, "train on t from this to 1 less this", type=fraction)
    noise_schedule: str = option("linear", "how the fraction of masks grows with t", choices=("linear", "cosine"))

    def check(self, sequence_len: int) -> None:
        super().check(sequence_len)
        if self.t_margin > 0.5:
            raise UserError(f"--t-margin={self.t_margin} leaves no t to train on. It must be from 0 to 0.5.")

    def to_json(self) -> RecipeJson:
        """Without a linear schedule, so that such a checkpoint keeps format 1, and older releases open it."""
        stored = super().to_json()
        if self.noise_schedule == "linear":
            del stored["noise_schedule"]
        return stored


class MaskedDiffusion(Objective):
    causal = False
    loss_is_bound = True
    extra_tokens = 1  # the mask
    recipes = {
        "plain": MaskedDiffusionRecipe(),
        "best": MaskedDiffusionRecipe(loss_weight="uniform", shift=True, ar_share=0.6, t_margin=0.1),
    }
    ar_first = 1 / 3
    left_to_right_share = 0.5
    controls: ClassVar[tuple[str, ...]] = ("order", "block", "steps", "refine", "threshold", "length", "infill")
    base_defaults = {"order": "entropy"}
    chat_defaults = {"order": "threshold"}
    exact_decoding = {"order": "left-to-right"}
    recipe: MaskedDiffusionRecipe

    @property
    def mask_id(self) -> int:
        """The first id past the vocabulary. No text can spell it."""
        return self.config.vocab_size

    @property
    def title(self) -> str:
        recipe = self.recipe
        if recipe == self.recipes["plain"]:
            return "plain MDLM"
        parts = ["MDLM", f"{recipe.loss_weight} weight"]
        if recipe.noise_schedule != "linear":
            parts.append(f"{recipe.noise_schedule} schedule")
        if recipe.shift:
            parts.append("shift")
        if recipe.t_margin:
            parts.append(f"t {recipe.t_margin:g} to {1 - recipe.t_margin:g}")
        if recipe.ar_share:
            parts.append(f"{100 * recipe.ar_share:.3g}% AR")
        return ", ".join(parts)

    def row_flops(self) -> RowFlops:
        length = self.config.sequence_len
        return RowFlops(next_token=0, denoising=length * self.config.flops_per_token(ahead=length))

    def training_batch(self, rows: Tensor, noise: Noise) -> Batch:
        schedule = self.recipe.noise_schedule
        x_0 = rows[:, 1:-1]  # (B, T-1): the leading BOS is never masked, and the last token is there for AR alone
        t = draw_t(noise, len(rows), self.recipe.t_margin)
        x_t, is_masked = add_noise(x_0, t, noise.uniform(*x_0.shape), schedule, self.mask_id)
        if self.recipe.loss_weight == "uniform":  # the mean over the masks: no bound, but less noisy
            return self._batch(rows, x_t, t, weights=is_masked.float(), n_tokens=int(is_masked.sum()))
        return self._batch(rows, x_t, t, weights=is_masked * elbo_weight(t, schedule)[:, None], n_tokens=x_0.numel())

    def validation_batch(self, rows: Tensor, noise: Noise) -> Batch:
        """The same ELBO, whatever the recipe and the schedule, in the form that has the least variance."""
        x_0 = rows[:, 1:-1]
        is_masked, weight = mask_exactly(noise.stratified(len(rows)), noise.uniform(*x_0.shape))
        x_t = x_0.masked_fill(is_masked, self.mask_id)
        t = 1 / weight  # the fraction of masks
        return self._batch(rows, x_t, t, weights=is_masked * weight[:, None], n_tokens=x_0.numel())

    def _batch(self, rows: Tensor, x_t: Tensor, t: Tensor, weights: Tensor, n_tokens: int) -> Batch:
        """Put BOS back in front of (B, T-1) x_t, and each target at the position whose output predicts it."""
        inputs = torch.cat([rows[:, :1], x_t], dim=1)  # (B, T)
        # Token i is predicted at position i, or with `shift` at i - 1. The position left over predicts nothing.
        left_over = (0, 1) if self.recipe.shift else (1, 0)
        targets = torch.nn.functional.pad(rows[:, 1:-1], left_over, value=IGNORE)
        return Batch(inputs, targets, torch.nn.functional.pad(weights.float(), left_over), n_tokens, t=t.float())

    def loss(self, network: GPT, batch: Batch) -> Tensor:
        return denoising_loss(network, batch)

    validation_loss = loss  # this very function, whatever a subclass adds to its own `loss`

    def next_input(self, state: SequenceState) -> ForwardInput:
        request = state.request
        if state.window is None:
            state.window = unmasking.open_window(state, self.config.sequence_len)
            plan_step(state, self.recipe.noise_schedule)
        to_predict = state.window.to_predict
        response = [self.mask_id if token == MASK else token for token in state.tokens]
        text = [*request.prompt, *response, *request.closing]
        offset = len(request.prompt) - 1 if self.recipe.shift else len(request.prompt)
        first = self.config.first_visible(offset + to_predict[0])
        positions = [offset + position - first for position in to_predict]
        return ForwardInput(text[first:], positions, to_predict, attempt=state.passes)

    def commit(self, state: SequenceState, sampled: list[SampledToken]) -> None:
        unmasking.reveal(state, sampled)
        plan_step(state, self.recipe.noise_schedule)

    @property
    def _denoiser(self) -> Denoiser:
        return Denoiser(self.config, self.mask_id, self.recipe.shift, block_size=None)

    def scoring_requests(self, span: Span, scoring: Scoring) -> Iterator[ScoringRequest]:
        return mdlm_scoring.scoring_requests(self._denoiser, span, scoring)

    def describe_scoring(self, scoring: Scoring) -> str:
        return mdlm_scoring.describe(self._denoiser, scoring)

    def is_greedy(self, scorer: Scorer, spans: Sequence[Span], scoring: Scoring) -> list[bool]:
        return mdlm_scoring.is_greedy(self._denoiser, scorer, spans, scoring)

    def needs_pass_per_token(self, scoring: Scoring) -> bool:
        return scoring.method == "chain"

    def prompt_passes(self, span: Span, scoring: Scoring) -> int:
        return len(span.tokens) - span.start if scoring.method == "chain" else scoring.draws

    def chat_examples(
        self, tokens: np.ndarray, loss_mask: np.ndarray, length: int, rng: np.random.Generator, validation: bool
    ) -> list[Example]:
        make = mdlm_chat.validation_examples if validation else mdlm_chat.training_examples
        return make(self._denoiser, tokens, loss_mask, length, rng)

    def left_to_right_examples(self, tokens: np.ndarray, loss_mask: np.ndarray, length: int) -> list[Example]:
        return mdlm_chat.left_to_right_examples(self._denoiser, tokens, loss_mask, length)
