"""The first check of an objective: a tiny network learns one passage by heart, and writes it back from BOS alone.

A mask that leaks, targets that are off by one, or a decoder that disagrees with training all fail it within seconds.
It runs on the CPU, with a tokenizer of its own, and saves nothing.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from nanochat.common.errors import UserError
from nanochat.common.runtime import Runtime
from nanochat.data.tokenizer import SPECIAL_TOKENS, Tokenizer
from nanochat.engine import Engine
from nanochat.inference.sequence import GenerationRequest
from nanochat.model.gpt import GPT
from nanochat.objectives.language_model import LanguageModel
from nanochat.objectives.noise import Noise
from nanochat.train.optimizer import LearningRates, Optimizer
from nanochat.train.plan import Plan, make_plan
from nanochat.train.settings import Settings, objectives_with
from nanochat.train.step import LossScale, StepResult, train_step

PASSAGE = (
    "The clockmaker's daughter kept bees on the roof, between the chimney and the great iron bell. Every noon the "
    "hammer fell twelve times, and every noon the swarm rose like smoke, circled the tower once, and settled again. "
    "People in the square said that the honey tasted faintly of brass. One spring the mainspring broke, and for nine "
    "days the town had no hours at all. The baker burned his loaves, the school let out at dusk, and two weddings "
    "arrived at the same door. Only the bees were not confused. At the proper moment they went up, made their circle "
    "and came down, so the mayor sent a boy to watch the roof and shout. When the new part came by barge, nobody was "
    "in a hurry to unpack it. It lies in the cellar still, wrapped in oiled cloth, and visitors who ask the time are "
    "told to look up, keep quiet, and wait for the humming."
)
ROWS = 2  # copies of the passage in a micro-batch
MICRO_BATCHES = 4  # several, because the rows of one share some draws, such as which blocks are noised
MERGES = (512, 256, 128, 64, 0)  # the tokenizer has the most of these that leave the text enough tokens
CHARACTERS_A_TOKEN = 16  # so much of a file is more than enough
LEARNING_RATES = LearningRates(embedding=0.05, unembedding=0.02, matrix=0.03, scalar=0.02)  # for any length
REPORTS = 5  # lines of progress


def tokenize(text: str, n_tokens: int) -> tuple[Tokenizer, list[int]]:
    """A tokenizer of this text alone, and the text's first tokens."""
    text = text[: CHARACTERS_A_TOKEN * n_tokens]
    for n_merges in MERGES:
        tokenizer = Tokenizer.train([text], 256 + n_merges + len(SPECIAL_TOKENS))
        tokens = tokenizer.encode(text)
        if len(tokens) >= n_tokens:
            return tokenizer, tokens[:n_tokens]
    raise UserError(f"The text has {len(tokens)} tokens at most, and --tokens is {n_tokens}. Give a longer text.")


def tiny_plan(objective: str, n_tokens: int, n_iterations: int, vocab_size: int) -> Plan:
    context = 1 + n_tokens  # with BOS
    left_out = [name for name in ("ar_share", "fim_share") if objective in objectives_with(name)]
    settings = Settings(
        objective=objective,
        options=dict.fromkeys(left_out, 0.0),
        depth=2,
        aspect_ratio=32,
        head_dim=32,
        max_seq_len=context,
        window_pattern="L",
        total_batch_size=MICRO_BATCHES * ROWS * context,
        num_iterations=n_iterations,
        warmup_steps=10,
        weight_decay=0.0,
    )
    return make_plan(settings, vocab_size)


def memorize(plan: Plan, tokenizer: Tokenizer, tokens: list[int], say: Callable[[str], None]) -> Engine:
    """Train on the objective's own batches alone, without the plain AR, short or rearranged rows of a real run."""
    runtime = Runtime()
    network = GPT(plan.config, runtime.device, runtime.dtype).initialize(plan.settings.seed)
    model = LanguageModel(network, plan.objective)
    optimizer = Optimizer(network, LEARNING_RATES, runtime)
    loss_scale = LossScale(runtime)
    rows = torch.tensor([[tokenizer.bos, *tokens, tokenizer.bos]] * ROWS)  # (B, T+1)
    for step in range(plan.steps):
        noises = [Noise(seed, step, 0, ROWS) for seed in range(MICRO_BATCHES)]
        batches = [plan.objective.training_batch(rows, noise) for noise in noises]
        on_device = train_step(model, optimizer, loss_scale, batches, plan.schedule(step), plan.batch_size)
        result = StepResult(*on_device.tolist())
        if result.found_inf:
            raise UserError(f"The loss or a gradient was not finite at step {step}. Check the objective's `loss`.")
        if step == 0 or (step + 1) % math.ceil(plan.steps / REPORTS) == 0:
            say(f"step {step + 1} | loss {result.loss:.4f}")
    return Engine("overfit", model, tokenizer, is_chat=False)


def request_from_nothing(engine: Engine, n_tokens: int, n_steps: int) -> GenerationRequest:
    """Greedy tokens after BOS. A denoiser reveals them in random order, with the steps shared among its blocks."""
    objective = engine.model.objective
    block = getattr(objective.recipe, "block_size", n_tokens)
    steps_a_block = max(1, n_steps // math.ceil(n_tokens / block))
    wanted: dict[str, Any] = {"mode": "diffusion", "order": "ancestral", "block": block, "steps": steps_a_block}
    options = {name: value for name, value in wanted.items() if name in objective.controls}
    return GenerationRequest([engine.tokenizer.bos], n_tokens, engine.sampling(temperature=0, **options))
