"""Bits per byte: a loss that does not depend on the vocabulary.

bpb is sum(nats) / (ln 2 * sum(bytes)) over the tokens of a text. Special tokens count neither nats nor bytes.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanochat.common import timings
from nanochat.common.errors import UserError
from nanochat.common.runtime import Runtime
from nanochat.data.loader import Loader
from nanochat.data.tokenizer import Tokenizer
from nanochat.inference.scoring import Scoring, Span
from nanochat.model.gpt import IGNORE
from nanochat.objectives.batch import Batch
from nanochat.objectives.language_model import LanguageModel
from nanochat.objectives.noise import Noise

SEED = 0  # of the noise and the positions: the same for every model and every step
SPANS_AT_ONCE = 512  # whose requests are in memory together. Each holds a copy of the row up to its position.
DOCUMENT_KEY_TOKENS = 32  # documents that begin with as many equal tokens are taken for copies


class Estimate(NamedTuple):
    value: float
    standard_error: float


class PositionBits(NamedTuple):
    """For each sampled position, over all ranks. Models that were scored on the same rows have the same positions."""

    bits: list[float]
    n_bytes: list[int]

    def estimate(self) -> Estimate:
        return ratio_of_sums(np.array(self.bits), np.array(self.n_bytes))

    def minus(self, other: "PositionBits") -> Estimate:
        """Paired: how hard a position is for both models adds nothing to the standard error."""
        return ratio_of_sums(np.subtract(self.bits, other.bits), np.array(self.n_bytes))


def show(value: float, is_bound: bool) -> str:
    return f"≤ {value:.4f}" if is_bound else f"{value:.4f}"


def count_batches(tokens: int, batch_size: int, seq_len: int, world_size: int, flag: str) -> int:
    """How many whole batches each rank gets of `tokens`, which the user set with `flag`."""
    tokens_a_batch = batch_size * seq_len * world_size
    if tokens < tokens_a_batch:
        raise UserError(
            f"{flag}={tokens} is less than one batch of {batch_size} rows x {seq_len} tokens x "
            f"{world_size} rank(s). Use {flag}={tokens_a_batch}, or lower --device-batch-size."
        )
    return tokens // tokens_a_batch


def read_rows(
    tokenizer: Tokenizer, split: str, tokens: int, batch_size: int, seq_len: int, runtime: Runtime, flag: str
) -> Tensor:
    """(batches, B, T+1): this rank's shard of about `tokens` tokens, from the start of the split."""
    n_batches = count_batches(tokens, batch_size, seq_len, runtime.world_size, flag)
    loader = Loader(tokenizer, split, batch_size, seq_len, runtime.rank, runtime.world_size)
    rows = empty_rows(tokenizer, n_batches, batch_size, seq_len)
    for batch in rows:
        batch[:] = next(loader).numpy()
    return torch.from_numpy(rows)


def empty_rows(tokenizer: Tokenizer, n_batches: int, batch_size: int, seq_len: int) -> np.ndarray:
    """Rows are all that grows with the budget, so they take two bytes a token where the vocabulary allows."""
    dtype = np.int16 if tokenizer.vocab_size <= 2**15 else np.int32
    return np.empty((n_batches, batch_size, seq_len + 1), dtype)


def validation_batches(model: LanguageModel, rows: Tensor, runtime: Runtime) -> Iterator[Batch]:
    """The rows of all ranks are noised as one large batch, so that their timesteps are stratified over all of them."""
    n_batches, batch_size, _ = rows.shape
    rows_a_rank = n_batches * batch_size
    total_rows = runtime.world_size * rows_a_rank
    for index in range(n_batches):
        first_row = runtime.rank * rows_a_rank + index * batch_size
        yield model.objective.validation_batch(rows[index].long(), Noise(SEED, 0, first_row, total_rows))


def bits_per_byte(model: LanguageModel, rows: Tensor, tokenizer: Tokenizer, runtime: Runtime) -> float:
    """Exact for AR. For a diffusion model it comes from the ELBO under fixed noise, and estimates an upper bound."""
    return of_batches(model, validation_batches(model, rows, runtime), tokenizer, runtime)


@torch.no_grad()
def of_batches(model: LanguageModel, batches: Iterable[Batch], tokenizer: Tokenizer, runtime: Runtime) -> float:
    """The bpb of the targets in all ranks' batches."""
    # Floats, not tensors. A small tensor that outlives its batch lies among the batch's freed activations. That can
    # keep the allocator from reusing them whole, so that the heap grows with every batch.
    batch_nats = []
    n_bytes = 0
    with timings.measure("bpb", runtime) as timing:
        for batch in runtime.until_stopped(batches):
            target_bytes = tokenizer.token_bytes[batch.targets].masked_fill(batch.targets == IGNORE, 0)  # (B, T)
            is_ordinary = target_bytes > 0
            ordinary = batch._replace(weights=batch.weights * is_ordinary)
            batch_nats.append(model.objective.validation_loss(model.network, ordinary).item())
            n_bytes += int(target_bytes.sum())
            timing.amount += len(batch.inputs) * runtime.world_size  # rows
        nats = math.fsum(batch_nats)
        total_nats, total_bytes = np.sum(runtime.gather((nats, n_bytes)), axis=0)
    return float(total_nats / (math.log(2) * total_bytes))


def sample_positions(rows: Tensor, tokenizer: Tokenizer, n_positions: int, runtime: Runtime) -> list[Span]:
    """This rank's shard of a sample of ordinary tokens, each as a span of one token. It depends on the rows alone."""
    tokens = rows.flatten(0, 1).numpy()  # (rows, T+1)
    is_ordinary = tokenizer.token_bytes.numpy() > 0  # (V,)
    # The ordinary targets are numbered through all the rows, without making a list of them.
    counts = [np.count_nonzero(is_ordinary[row[1:]]) for row in tokens]
    first_numbers = np.cumsum([0, *counts])  # (rows + 1,)
    n_candidates = int(first_numbers[-1])
    shard_size = len(range(runtime.rank, n_positions, runtime.world_size))
    rng = np.random.default_rng([SEED, runtime.rank])
    chosen = rng.choice(n_candidates, min(shard_size, n_candidates), replace=False)
    spans = []
    for number in np.sort(chosen).tolist():
        row = int(np.searchsorted(first_numbers, number, side="right")) - 1
        ordinary_positions = 1 + np.flatnonzero(is_ordinary[tokens[row, 1:]])
        position = int(ordinary_positions[number - first_numbers[row]])
        prefix = tokens[row, : position + 1]  # a view
        spans.append(Span(prefix, start=position, prefix_group=row, origin=1))
    return spans


def left_to_right(
    model: LanguageModel, spans: list[Span], tokenizer: Tokenizer, runtime: Runtime, stride: int = 1
) -> PositionBits:
    """The bits of all ranks' one-token spans by the left-to-right likelihood, with `stride` tokens predicted a pass."""
    span_bytes = tokenizer.token_bytes[[int(span.tokens[-1]) for span in spans]].tolist()
    with timings.measure("chain", runtime, amount=len(spans) * runtime.world_size):
        log_probs = []
        for start in range(0, len(spans), SPANS_AT_ONCE):
            # Rows may be stored in two bytes a token, which need not hold the mask's id.
            chunk = [
                span._replace(tokens=span.tokens.astype(np.int32)) for span in spans[start : start + SPANS_AT_ONCE]
            ]
            log_probs += model.scorer.log_probs(chunk, Scoring("chain", stride=stride))
        all_log_probs = np.concatenate(runtime.gather(log_probs))
        all_bytes = np.concatenate(runtime.gather(span_bytes))
    return PositionBits((-all_log_probs / math.log(2)).tolist(), all_bytes.tolist())


def ratio_of_sums(numerators: np.ndarray, denominators: np.ndarray) -> Estimate:
    """The standard error is the delta method's, for independent pairs."""
    ratio = numerators.sum() / denominators.sum()
    residuals = numerators - ratio * denominators
    return Estimate(float(ratio), float(np.linalg.norm(residuals) / denominators.sum()))


def unigram(train_rows: Tensor, val_rows: Tensor, tokenizer: Tokenizer, runtime: Runtime) -> float:
    """The bpb of a model that knows only how often each token occurs (plus one): what any model should beat."""
    train_counts = _count_tokens(train_rows, tokenizer, runtime) + 1  # (V,)
    val_counts = _count_tokens(val_rows, tokenizer, runtime)  # (V,)
    token_bits = -np.log2(train_counts / train_counts.sum())
    token_bytes = tokenizer.token_bytes.numpy()
    total_bits = (val_counts * token_bits)[token_bytes > 0].sum()
    return float(total_bits / (val_counts * token_bytes).sum())


def _count_tokens(rows: Tensor, tokenizer: Tokenizer, runtime: Runtime) -> np.ndarray:
    """(V,): over all ranks, and without each row's first token, which is never a target."""
    counts = np.zeros(tokenizer.vocab_size, np.int64)
    for batch in rows.numpy():
        counts += np.bincount(batch[:, 1:].ravel(), minlength=tokenizer.vocab_size)
    return np.sum(runtime.gather(counts), axis=0)


def distinct_fraction(rows: Tensor, tokenizer: Tokenizer, runtime: Runtime) -> float:
    """How much of these rows is not a repeat. The loader goes round again when a split is short."""
    # A document's copies may be cut at different places, so it is known by its start and counts at its longest.
    longest: dict[bytes, int] = {}
    for batch in rows.numpy():
        tokens = batch.ravel()
        for document in np.split(tokens, np.flatnonzero(tokens == tokenizer.bos)):
            start = document[:DOCUMENT_KEY_TOKENS].tobytes()
            longest[start] = max(len(document), longest.get(start, 0))
    fraction = sum(longest.values()) / rows.numel()
    return float(np.mean(runtime.gather(fraction)))
