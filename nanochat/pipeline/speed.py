"""Speed, as the median and range of repeats. The first runs, which compile and fill caches, are timed apart."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NotRequired, TypedDict

import torch

from nanochat.common.files import json_digest
from nanochat.common.runtime import Runtime
from nanochat.data import shards
from nanochat.data.loader import Loader
from nanochat.data.tokenizer import Tokenizer
from nanochat.evals import core, samples
from nanochat.evals.bundle import Bundle
from nanochat.inference.sampling import SamplingParams
from nanochat.inference.scoring import Scoring
from nanochat.inference.sequence import GenerationRequest
from nanochat.model import speedups
from nanochat.model.loss import skipped_flops
from nanochat.objectives.batch import Batch
from nanochat.objectives.language_model import LanguageModel
from nanochat.objectives.noise import Noise
from nanochat.train.loop import will_compile
from nanochat.train.optimizer import Optimizer
from nanochat.train.plan import Plan
from nanochat.train.step import LossScale, train_step

WARM_UP_STEPS = 3
LOADED_TOKENS = 2**17  # in one timed call of the loader


class Spread(TypedDict):
    median: float
    min: float
    max: float


class TrainingSpeed(TypedDict):
    compiled: bool
    warm_up_seconds: float
    tokens_a_second: Spread
    flops_a_second: Spread  # that were computed, and so without the logits of unscored positions
    mfu: float | None  # None for a device whose peak is unknown
    peak_bytes: int
    budget_flops_a_second: float  # as a plan counts them
    projected_seconds: float  # of the plan's whole run, without evaluation
    sdpa_seconds: NotRequired[dict[str, float]]  # on CUDA, by kernel


class DecodingSpeed(TypedDict):
    batch_size: int
    prompt_tokens: int
    decode_tokens: int
    first_token_ms: Spread
    tokens_a_second: Spread  # of all rows, with the time to read the prompt
    tokens_a_pass: float


def spread(values: list[float]) -> Spread:
    return Spread(median=statistics.median(values), min=min(values), max=max(values))


def show(figure: Spread, form: str = ",.0f") -> str:
    return f"{figure['median']:{form}} ({figure['min']:{form}} to {figure['max']:{form}})"


def timed(work: Callable[[], object]) -> float:
    """Seconds. `work` must wait for the device."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _random_batches(plan: Plan, step: int, rng: torch.Generator, runtime: Runtime) -> list[Batch]:
    """This rank's micro-batches of one step, all of the objective's own kind."""
    n_rows = plan.settings.device_batch_size
    batches = []
    for first_row in range(runtime.rank * n_rows, plan.rows, runtime.world_size * n_rows):
        rows = torch.randint(plan.config.vocab_size, (n_rows, plan.config.sequence_len + 1), generator=rng)
        batches.append(plan.objective.training_batch(rows, Noise(0, step, first_row, plan.rows)))
    return batches


def training(model: LanguageModel, plan: Plan, repeats: int, runtime: Runtime) -> TrainingSpeed:
    """Whole optimizer steps on random tokens, with the kernels that base_train would use."""
    settings = plan.settings
    network = model.network
    wants_compile = will_compile(settings, plan.flops, runtime.device.type)
    compiled = speedups.accelerate(network, model.objective.causal, wants_compile, runtime.print, runtime)
    if settings.fp8 and speedups.fp8_applies(runtime.device, compiled, runtime.print):
        model = LanguageModel(speedups.fp8_twin(network, settings.fp8_recipe, compiled), model.objective)
    optimizer = Optimizer(network, plan.learning_rates, runtime, compiled)
    loss_scale = LossScale(runtime)
    if runtime.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()

    rng = torch.Generator().manual_seed(runtime.rank)
    step_flops = plan.rows * model.objective.row_flops().total
    batch_tokens = settings.device_batch_size * plan.config.sequence_len
    seconds = []
    computed_flops = []
    for step in range(WARM_UP_STEPS + repeats):
        batches = _random_batches(plan, step, rng, runtime)
        started = time.perf_counter()
        train_step(model, optimizer, loss_scale, batches, plan.schedule(0), batch_tokens).tolist()
        seconds.append(time.perf_counter() - started)
        skipped = runtime.world_size * sum(skipped_flops(network, batch.weights) for batch in batches)
        computed_flops.append(step_flops - skipped)

    steady_seconds = seconds[WARM_UP_STEPS:]
    speeds = [flops / each for flops, each in zip(computed_flops[WARM_UP_STEPS:], steady_seconds, strict=True)]
    budget_speed = step_flops / statistics.median(steady_seconds)
    return TrainingSpeed(
        compiled=compiled,
        warm_up_seconds=sum(seconds[:WARM_UP_STEPS]),
        tokens_a_second=spread([plan.batch_size / each for each in steady_seconds]),
        flops_a_second=spread(speeds),
        mfu=statistics.median(speeds) / runtime.peak_flops or None,
        peak_bytes=runtime.peak_memory,
        budget_flops_a_second=budget_speed,
        projected_seconds=plan.flops / budget_speed,
    )


def loading(tokenizer: Tokenizer, plan: Plan, repeats: int) -> Spread:
    """Tokens a second that one rank's loader packs."""
    length = plan.config.sequence_len
    n_rows = max(1, LOADED_TOKENS // length)
    loader = Loader(tokenizer, "train", n_rows, length)
    next(loader)  # which fills its pool
    return spread([n_rows * length / timed(lambda: next(loader)) for _ in range(repeats)])


def scoring(
    model: LanguageModel, tokenizer: Tokenizer, bundle: Bundle, max_per_task: int, repeats: int, runtime: Runtime
) -> Spread:
    """Items a second, over all the tasks."""
    tasks = [core.make_items(task, tokenizer.encode_document, max_per_task) for task in bundle.tasks]

    def score_all() -> None:
        for items in tasks:
            core.evaluate(model.scorer, items, Scoring(), runtime)

    if runtime.device.type != "cpu":  # a device loads or compiles each kernel on its first use
        score_all()
    n_items = sum(items.count for items in tasks)
    return spread([n_items / timed(score_all) for _ in range(repeats)])


def prompt_tokens(tokenizer: Tokenizer | None, length: int) -> list[int]:
    """Validation text if there is any, because how many tokens a pass commits depends on what it reads."""
    if tokenizer is None:
        return [index % 256 for index in range(length)]
    texts: Iterable[str] = shards.documents("val") if len(shards.all_paths()) > 1 else samples.PROMPTS
    tokens = (token for text in itertools.cycle(texts) for token in tokenizer.encode_document(text))
    return list(itertools.islice(tokens, length))


def _decode_once(model: LanguageModel, requests: list[GenerationRequest]) -> tuple[float, float, int]:
    """Seconds to the first committed token, seconds to the last, and the passes of all rows."""
    started = time.perf_counter()
    first_token_seconds = 0.0
    passes = 0
    for update in model.decode(requests):
        if update.committed > 0 and not first_token_seconds:
            first_token_seconds = time.perf_counter() - started
        if update.finish:
            passes += update.passes
    return first_token_seconds, time.perf_counter() - started, passes


def decoding(
    model: LanguageModel,
    tokenizer: Tokenizer | None,
    sampling: SamplingParams,
    prompt_lengths: list[int],
    new_tokens: int,
    batch_sizes: list[int],
    repeats: int,
) -> list[DecodingSpeed]:
    """At each prompt length and batch size. Both lengths are cut to fit the context. No end token stops a row."""
    context = model.network.config.sequence_len
    new_tokens = min(new_tokens, context // 2)
    results = []
    for length in dict.fromkeys(min(length, context - new_tokens) for length in prompt_lengths):
        prompt = prompt_tokens(tokenizer, length)
        for n_rows in batch_sizes:
            requests = [GenerationRequest(prompt, new_tokens, replace(sampling, seed=row)) for row in range(n_rows)]
            _, _, passes = _decode_once(model, requests)  # which also warms up
            runs = [_decode_once(model, requests) for _ in range(repeats)]
            result = DecodingSpeed(
                batch_size=n_rows,
                prompt_tokens=length,
                decode_tokens=new_tokens,
                first_token_ms=spread([1000 * first for first, _, _ in runs]),
                tokens_a_second=spread([n_rows * new_tokens / seconds for _, seconds, _ in runs]),
                tokens_a_pass=n_rows * new_tokens / passes,
            )
            results.append(result)
    return results


def saved_speed(home: Path, plan: Plan, device_name: str, ranks: int) -> Path:
    """Where `bench` leaves the training speed of this shape on this hardware, for the speedrun's budget."""
    config = plan.config
    settings = plan.settings
    shape = [config.n_layer, config.n_embd, config.n_head, config.windows, plan.batch_size]
    kernels = [settings.fp8, settings.no_compile, settings.device_batch_size, os.environ.get("NANOCHAT_DTYPE")]
    digest = json_digest([settings.objective, plan.objective.lookahead, shape, kernels, device_name, ranks])
    return home / "bench" / f"{digest[:16]}.json"
