"""From --depth to everything else: width, tokens, batch size, learning rates, decay and their schedules."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from nanochat.checkpoint.meta import CheckpointMeta
from nanochat.common.errors import UserError
from nanochat.common.gpus import GIB
from nanochat.common.runtime import Runtime
from nanochat.data.limited import count_training_tokens
from nanochat.data.tokenizer import Tokenizer
from nanochat.model.config import Architecture, GPTConfig, round_up
from nanochat.objectives import OBJECTIVES
from nanochat.objectives.protocol import Objective, RowFlops
from nanochat.objectives.recipe import Recipe
from nanochat.train.mixing import ArRows, FlopsByKind, plan_ar_rows
from nanochat.train.optimizer import LearningRates, Schedule
from nanochat.train.settings import Settings
from nanochat.train.short_rows import ShortRows, cut_flops

REFERENCE_DEPTH = 12  # where nanochat's hyperparameters were tuned
REFERENCE_BATCH = 2**19
BATCH_EXPONENT = 0.383  # the best batch size grows as this power of the token budget
MOMENTUM_WARMUP_STEPS = 400

# For the estimate of memory
COMPILED_ACTIVATIONS = 20  # widths that a layer keeps of each token for the backward pass
EAGER_ACTIVATIONS = 40
USABLE_MEMORY = 0.9  # of a device; the rest is for the CUDA context, NCCL's buffers and fragmentation


def row_flops(settings: Settings, config: GPTConfig, recipe: Recipe) -> FlopsByKind:
    objective = OBJECTIVES[settings.objective](config, recipe)
    return FlopsByKind(ar=config.sequence_len * config.flops_per_token(), own=objective.row_flops().total)


def network_shape(settings: Settings, depth: int, vocab_size: int) -> GPTConfig:
    width = round_up(depth * settings.aspect_ratio, settings.head_dim)
    n_heads = width // settings.head_dim
    return GPTConfig(
        sequence_len=settings.max_seq_len,
        vocab_size=vocab_size,
        n_layer=depth,
        n_head=n_heads,
        n_kv_head=n_heads,
        n_embd=width,
        window_pattern=settings.window_pattern,
        architecture=settings.architecture,
    )


def count_micro_batches(batch_size: int, rows: int, length: int, world_size: int) -> int:
    """How many passes of `rows` x `length` tokens each rank makes in a step."""
    pass_tokens = rows * length * world_size
    if batch_size % pass_tokens == 0:
        return batch_size // pass_tokens
    nearest = max(1, round(batch_size / pass_tokens)) * pass_tokens
    advice = f"Use --total-batch-size={nearest}"
    dividing = [fewer for fewer in range(1, rows) if batch_size % (fewer * length * world_size) == 0]
    if dividing:
        advice += f", or --device-batch-size={dividing[-1]}"
    raise UserError(
        f"The total batch of {batch_size} tokens is not a multiple of --device-batch-size {rows} x "
        f"--max-seq-len {length} x {world_size} rank(s) = {pass_tokens}. {advice}."
    )


@dataclass(frozen=True)
class Plan:
    """All that follows from the settings of pretraining. It needs no device, and only --num-epochs reads data."""

    settings: Settings
    config: GPTConfig
    recipe: Recipe
    ar_mix: ArRows
    short_rows: ShortRows
    batch_size: int  # tokens a step
    steps: int
    unique_tokens: int | None  # of an epoch, if the data is limited
    learning_rates: LearningRates
    weight_decay: float

    @cached_property
    def objective(self) -> Objective:
        return OBJECTIVES[self.settings.objective](self.config, self.recipe)

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_size

    @property
    def rows(self) -> int:
        """Of a step."""
        return self.batch_size // self.config.sequence_len

    @property
    def ar_warmup_steps(self) -> int:
        return int(self.ar_mix.warmup * self.steps)

    def ar_rows(self, step: int) -> int:
        """How many of the step's rows are trained as plain AR."""
        if step < self.ar_warmup_steps:
            return self.rows
        return self.ar_mix.in_later_step(step - self.ar_warmup_steps, self.rows)

    def step_flops(self, ar_rows: int, pieces: int) -> RowFlops:
        """Of a step with so many AR rows, whose other rows are cut into `pieces`."""
        own_rows = self.rows - ar_rows
        own = self.objective.row_flops()
        ar_flops = ar_rows * self.config.sequence_len * self.config.flops_per_token()
        return RowFlops(
            next_token=ar_flops + own_rows * cut_flops(self.config, own.next_token, pieces),
            denoising=own_rows * cut_flops(self.config, own.denoising, pieces),
        )

    @cached_property
    def flops(self) -> int:
        """Of the whole run."""
        kinds = Counter((self.ar_rows(step), self.short_rows.pieces(step)) for step in range(self.steps))
        return sum(count * self.step_flops(ar_rows, pieces).total for (ar_rows, pieces), count in kinds.items())

    def with_device_batch(self, rows: int) -> "Plan":
        return replace(self, settings=replace(self.settings, device_batch_size=rows))

    def fitted_to(self, runtime: Runtime) -> "Plan":
        """`fitted`, for the smallest of these ranks' devices. All ranks call it together."""
        memory = min(runtime.gather(runtime.memory))
        fp16 = runtime.dtype == torch.float16
        mps = runtime.device.type == "mps"
        return self.fitted(runtime.world_size, memory, runtime.dtype.itemsize, fp16, mps)

    def fitted(self, world_size: int, memory: float, entry_bytes: int, fp16: bool = False, mps: bool = False) -> "Plan":
        """With the largest device batch that divides the batch and should fit `memory` bytes, if none was given.

        Raises if not even one row should fit. The other arguments are those of `peak_bytes`.
        """
        if self.settings.device_batch_size > 0:
            return self
        usable = USABLE_MEMORY * memory
        for rows in (32, 16, 8, 4, 2):
            plan = self.with_device_batch(rows)
            if plan.divides(world_size) and plan.peak_bytes(world_size, entry_bytes, fp16, mps) < usable:
                return plan
        smallest = self.with_device_batch(1)
        needed = smallest.peak_bytes(world_size, entry_bytes, fp16, mps)
        if needed >= usable:
            raise UserError(
                f"Depth {self.config.n_layer} with a context of {self.config.sequence_len} needs about "
                f"{needed / GIB:.1f} GiB a device even at one row a pass, and {usable / GIB:.1f} of this device's "
                f"{memory / GIB:.1f} GiB are usable. Take a smaller preset or a lower depth. "
                "To try in spite of this estimate, pass --device-batch-size=1."
            )
        return smallest

    def peak_bytes(self, world_size: int, entry_bytes: int, fp16: bool = False, mps: bool = False) -> float:
        """An estimate of a rank's memory, for a compute dtype of `entry_bytes`.

        Under `fp16` the embeddings stay in fp32. On `mps` nothing is compiled, and attention keeps its probabilities.
        """
        config = self.config
        # Weights, gradients and the optimizer's stacked copy of them; and a rank's shard of the moments.
        matrix_bytes = 4 * config.scaling_params * (3 + 1 / world_size)
        matrix_bytes += 4 * config.draft_head_params * 4  # every rank has all of its moments
        embedding_entry_bytes = 4 if fp16 else entry_bytes
        embedding_bytes = embedding_entry_bytes * config.embedding_params * (2 + 2 / world_size)

        flops = row_flops(self.settings, config, self.recipe)
        row_tokens = config.sequence_len * flops.own / flops.ar  # with any noisy stream
        tokens = self.settings.device_batch_size * row_tokens
        widths = EAGER_ACTIVATIONS if self.settings.no_compile or mps else COMPILED_ACTIVATIONS
        kept = widths * config.n_embd  # entries for each token and layer
        if mps:
            kept += round(config.n_head * row_tokens)
        activation_bytes = tokens * kept * config.n_layer * entry_bytes

        logit_bytes = 14 * min(2**28, tokens / 4 * config.output_rows)  # of one chunk, with their gradients
        return matrix_bytes + embedding_bytes + activation_bytes + logit_bytes

    def divides(self, world_size: int) -> bool:
        return self.batch_size % (self.settings.device_batch_size * self.config.sequence_len * world_size) == 0

    def micro_batches(self, world_size: int) -> int:
        return count_micro_batches(
            self.batch_size, self.settings.device_batch_size, self.config.sequence_len, world_size
        )

    def schedule(self, step: int) -> Schedule:
        """nanochat's: the learning rate is a trapezoid, and the weight decay falls to 0 along a cosine."""
        settings = self.settings
        warmdown_steps = round(settings.warmdown_ratio * self.steps)
        warmdown_left = min(1.0, (self.steps - step) / warmdown_steps) if warmdown_steps else 1.0  # 1 until it starts

        if step < settings.warmup_steps:
            lr_factor = (step + 1) / settings.warmup_steps
        else:
            lr_factor = warmdown_left + (1 - warmdown_left) * settings.final_lr_frac

        if step < MOMENTUM_WARMUP_STEPS:
            momentum = 0.85 + 0.12 * step / MOMENTUM_WARMUP_STEPS  # up to 0.97
        else:
            momentum = 0.97 - 0.07 * (1 - warmdown_left)  # down to 0.90

        weight_decay = self.weight_decay * (1 + math.cos(math.pi * step / self.steps)) / 2
        return Schedule(lr_factor, momentum, weight_decay)


def choose_unique_tokens(settings: Settings, begun: CheckpointMeta | None, tokenizer: Tokenizer | None) -> int | None:
    """The flag's value. Without it, --num-epochs takes all the text that there was when the run began."""
    if settings.unique_tokens > 0:
        return settings.unique_tokens
    if settings.num_iterations > 0 or settings.num_epochs < 0:
        return None
    if begun and "unique_tokens" in begun and begun["user_config"]["unique_tokens"] < 0:
        return begun["unique_tokens"]
    return count_training_tokens(tokenizer)


def make_plan(
    settings: Settings, vocab_size: int, begun: CheckpointMeta | None = None, tokenizer: Tokenizer | None = None
) -> Plan:
    """nanochat's scaling rules, which carry the hyperparameters that were tuned at depth 12 to any other depth.

    `begun` is the metadata of the checkpoint that is resumed. Its run keeps the defaults that it began with.
    `tokenizer` counts the text for --num-epochs, and is by default the base directory's.
    """
    if settings.max_seq_len < 2:
        raise UserError("--max-seq-len=1 leaves room for nothing but BOS. Raise it.")
    if begun:
        stated = begun.get("model_config", {}).get("architecture", {})
        settings = replace(settings, architecture=Architecture(**stated))
    recipe = settings.full_recipe(begun)
    shape = network_shape(settings, settings.depth, vocab_size)
    config = OBJECTIVES[settings.objective].network_config(shape, recipe)
    short_rows = settings.short_rows(begun)

    # The budget of tokens grows with the parameters. The ratio cancels in `growth`, so it may be -1.
    ratio = settings.target_param_data_ratio
    target_tokens = int(ratio * config.scaling_params)
    if target_tokens == 0:
        raise UserError(f"--target-param-data-ratio={ratio} asks for no tokens. Raise it.")
    reference_tokens = ratio * network_shape(settings, REFERENCE_DEPTH, vocab_size).scaling_params
    growth = target_tokens / reference_tokens

    # The batch grows with that budget, to the nearest power of 2.
    batch_size = settings.total_batch_size
    if batch_size == -1:
        batch_size = 2 ** round(math.log2(REFERENCE_BATCH * growth**BATCH_EXPONENT))

    flops = row_flops(settings, config, recipe)
    flops = flops._replace(own=short_rows.mean_flops(config, flops.own))
    carries = begun.get("carries_ar_rows", False) if begun else True
    mix = plan_ar_rows(recipe.ar_fraction, settings.ar_first(), flops, batch_size, config.sequence_len, carries)
    mean_row_flops = mix.row_fraction * flops.ar + (1 - mix.row_fraction) * flops.own
    unique_tokens = choose_unique_tokens(settings, begun, tokenizer)
    steps = count_steps(settings, target_tokens, unique_tokens, batch_size, mean_row_flops / config.sequence_len)

    # Learning rates grow with the square root of the batch. So does the decay, which also shrinks with the budget.
    batch_scale = math.sqrt(batch_size / REFERENCE_BATCH)
    learning_rates = LearningRates(
        embedding=batch_scale * settings.embedding_lr,
        unembedding=batch_scale * settings.unembedding_lr,
        matrix=batch_scale * settings.matrix_lr,
        scalar=batch_scale * settings.scalar_lr,
    )
    weight_decay = settings.weight_decay * batch_scale / growth
    return Plan(
        settings, config, recipe, mix, short_rows, batch_size, steps, unique_tokens, learning_rates, weight_decay
    )


def count_steps(
    settings: Settings, target_tokens: int, unique_tokens: int | None, batch_size: int, flops_per_token: float
) -> int:
    """By the first of the four horizons that is set."""
    if settings.num_iterations > 0:
        steps = settings.num_iterations
    elif settings.num_epochs > 0 and unique_tokens:
        steps = round(settings.num_epochs * unique_tokens / batch_size)
    elif settings.target_flops > 0:
        steps = round(settings.target_flops / (flops_per_token * batch_size))
    else:
        steps = target_tokens // batch_size
    if steps < 1:
        raise UserError(
            f"The horizon is less than one step of {batch_size} tokens. "
            "Set --num-iterations, or raise --num-epochs, --target-flops or --target-param-data-ratio."
        )
    return steps
