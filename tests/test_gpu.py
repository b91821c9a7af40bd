"""Each CUDA path against plain fp32 on the CPU. These need neither rustbpe nor any data.

Heads are 128 wide, as in every preset for a card: the kernels are compiled for each width apart.
"""

import asyncio
import json
import sys
from dataclasses import replace

import pytest
import torch
from helpers import CPU, one_step, torchrun

from nanochat.common import runtime
from nanochat.common.runtime import Runtime
from nanochat.engine import Engine
from nanochat.inference.sampling import SamplingParams
from nanochat.inference.scoring import Scoring, Span
from nanochat.inference.sequence import GenerationRequest
from nanochat.model import backends, graphs, speedups
from nanochat.model.config import GPTConfig
from nanochat.model.gpt import GPT
from nanochat.objectives import OBJECTIVES
from nanochat.objectives.language_model import LanguageModel
from nanochat.objectives.noise import Noise
from nanochat.serve.memory import default_budget
from nanochat.serve.scheduler import Scheduler
from nanochat.serve.worker import Worker
from nanochat.train.optimizer import LearningRates, Optimizer, Schedule
from nanochat.train.step import LossScale, StepResult

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", ["ar", "diffusion", "block"])]
CUDA = torch.device("cuda")
HEAD_DIM = 128
VOCABULARY = 256  # fp8 leaves an output layer under 128 rows alone
ROWS = torch.randint(VOCABULARY, (4, 513), generator=torch.Generator().manual_seed(0))


def wide_model(name, where, length=512):
    """Two layers of two heads, the first with a window. Every weight is random, and the same on any device."""
    kind = OBJECTIVES[name]
    shape = GPTConfig(length, VOCABULARY, 2, 2, 2, 2 * HEAD_DIM, "S")
    config = kind.network_config(shape, kind.recipes["plain"])
    network = GPT(config, where.device, where.dtype)
    rng = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in network.parameters():
            mean = 0.7 if parameter.ndim == 1 else 0.0
            parameter.copy_(mean + 0.07 * torch.randn(parameter.shape, generator=rng))
    return LanguageModel(network, kind(config, kind.recipes["plain"]))


def fp8_twin(model, compiled):
    return LanguageModel(speedups.fp8_twin(model.network, "tensorwise", compiled), model.objective)


def check_fast_kernels(network, compiled):
    """A kernel that fails its trial only slows a run down, but it must fail a test."""
    if network.device.type != "cuda" or torch.cuda.get_device_capability() < (8, 0) or network.dtype == torch.float32:
        return
    assert network.sparse_masks == compiled
    if runtime.is_hopper() and backends.flash3_allowed():
        assert network.flash3, "FlashAttention 3 was not loaded: run `bash install.sh fa3`, or set NANOCHAT_FA3=0"


def losses_of_four_steps(name, where, compiled, fp8=False):
    model = wide_model(name, where)
    network = model.network
    assert speedups.accelerate(network, model.objective.causal, compiled, print, where) == compiled
    check_fast_kernels(network, compiled)
    if fp8:
        model = fp8_twin(model, compiled)
    optimizer = Optimizer(network, LearningRates(0.01, 0.01, 0.01, 0.01), where, compiled)
    scale = LossScale(where)
    scale.value.clamp_(max=256)
    results = []
    is_cuda = where.device.type == "cuda"
    try:
        for step in range(4):
            if is_cuda and step == 2:
                torch.cuda.set_sync_debug_mode("error")
            with torch.compiler.set_stance("fail_on_recompile" if step >= 2 else "default"):
                results.append(one_step(model, optimizer, scale, ROWS, Schedule(1, 0.9, 0.1), step))
    finally:
        if is_cuda:
            torch.cuda.set_sync_debug_mode("default")
    return [StepResult(*result.tolist()).loss for result in results]


def skip_without_fp8():
    if torch.cuda.get_device_capability() < speedups.FP8_FROM:
        pytest.skip("needs a card with fp8")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_training_follows_the_cpu_without_waiting(name, dtype, compiled):
    torch.compiler.reset()
    ours = losses_of_four_steps(name, Runtime(CUDA, dtype), compiled)
    assert ours == pytest.approx(losses_of_four_steps(name, CPU, False), rel=0.02)


def test_scores_follow_the_cpu(name):
    spans = [Span(ROWS[0, :length].numpy(), length - 3) for length in (5, 200, 513)]
    on_cpu = wide_model(name, CPU, 256).scorer.log_probs(spans, Scoring())
    on_cuda = wide_model(name, Runtime(CUDA), 256).scorer.log_probs(spans, Scoring())
    assert on_cuda == pytest.approx(on_cpu, abs=0.02)


@pytest.mark.parametrize("how", ["plain", "compiled", "fp8"])
@pytest.mark.parametrize("ranks", ["one rank", "all cards"])
def test_nccl(name, ranks, how):
    """With fp8 on all cards, this is the node's step: fp8, compiled, the fast attention kernels and NCCL together."""
    if ranks == "all cards" and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 cards")
    if how == "fp8":
        skip_without_fp8()
    world_size = torch.cuda.device_count() if ranks == "all cards" else 1
    # Every rank gets the same rows, so their mean is one process's.
    output = torchrun(world_size, __file__, name, how).stdout
    losses = json.loads(next(line for line in output.splitlines() if line.startswith("[")))
    tolerance = 0.06 if how == "fp8" else 0.02  # emulated on a CPU, fp8 strays by up to 3% in these large steps
    assert losses == pytest.approx(losses_of_four_steps(name, CPU, False), rel=tolerance)


@pytest.mark.parametrize("flash3", ["0", "1"])
def test_attention_kernels_follow_plain_sdpa(name, flash3, monkeypatch):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a card with bf16")
    if flash3 == "0":
        monkeypatch.setenv("NANOCHAT_FA3", "0")
    torch.compiler.reset()
    where = Runtime(CUDA, torch.bfloat16)
    model = wide_model(name, where)
    network = model.network
    causal = model.objective.causal
    said = []
    speedups.accelerate(network, causal, True, said.append, where)  # forward and backward, inside
    assert not any("failed" in line for line in said), said
    check_fast_kernels(network, True)
    if flash3 == "0":
        assert backends.describe(network, causal).startswith(("SDPA (flash)", "SDPA (cuDNN)"))
    assert "flash" in backends.time_sdpa(network, causal)


def test_fp8_follows_bf16(name):
    skip_without_fp8()
    torch.compiler.reset()
    model = wide_model(name, Runtime(CUDA, torch.bfloat16))
    batch = model.objective.training_batch(ROWS, Noise(0, 0, 0, 4))
    gradients = []
    for each in (model, fp8_twin(model, compiled=True)):
        model.network.zero_grad()
        each.loss(batch).backward()
        gradients.append(model.network.lm_head.weight.grad)
    exact, rounded = gradients
    assert 0 < (rounded - exact).norm() < 0.15 * exact.norm()  # emulated on a CPU, 0.07 to 0.09


@pytest.mark.parametrize("mode", ["speculative", "parallel"])
def test_graphs_give_the_tokens_of_plain_passes(name, mode, monkeypatch):
    sampling = SamplingParams(0.8, top_k=50, mode=mode)
    requests = [GenerationRequest(ROWS[0, :length].tolist(), 20 + length % 7, sampling) for length in (3, 100, 245)]
    graphed = wide_model(name, Runtime(CUDA), 256)
    results = [[update.tokens for update in graphed.generate(requests)] for _ in range(2)]
    monkeypatch.setattr(graphs, "GRAPH_DEVICES", ())
    plain = wide_model(name, Runtime(CUDA), 256)
    assert results == [[update.tokens for update in plain.generate(requests)]] * 2


def test_decoding_follows_the_cpu(name):
    requests = [
        GenerationRequest(ROWS[0, :length].tolist(), 4, SamplingParams(temperature=0, order="left-to-right"))
        for length in (3, 200)
    ]
    on_cpu = wide_model(name, CPU, 256).generate(requests)
    on_cuda = wide_model(name, Runtime(CUDA), 256).generate(requests)
    assert [update.tokens for update in on_cuda] == [update.tokens for update in on_cpu]


def test_the_servers_batches_give_the_tokens_of_lone_requests(name):
    model = wide_model(name, Runtime(CUDA), 256)
    device = model.network.lm_head.weight.device
    engine = Engine(name, model, tokenizer=None, is_chat=False)
    scheduler = Scheduler([Worker(0, device, {name: engine}, max_batch=3, max_bytes=default_budget(device))], 8)
    sampling = replace(engine.sampling(), logprobs=2)
    requests = [
        GenerationRequest(ROWS[0, :length].tolist(), 5 + length % 13, replace(sampling, seed=length))
        for length in (3, 100, 245, 9, 200, 30)
    ]

    async def ask():
        frames = scheduler.submit(name, requests, asyncio.Event().wait)
        return {frame.update.row: frame.update.tokens async for frame in frames}

    served = asyncio.run(ask())
    assert served == {row: model.generate([request])[0].tokens for row, request in enumerate(requests)}


if __name__ == "__main__":
    name, how = sys.argv[1:]
    with runtime.start_runtime("cuda") as started:
        losses = losses_of_four_steps(name, started.for_training(), compiled=how != "plain", fp8=how == "fp8")
    started.print(json.dumps(losses))
