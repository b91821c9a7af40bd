"""Each CUDA path against plain fp32 on the CPU. These need neither rustbpe nor any data."""

import json

import pytest
import torch
from helpers import CPU, one_step, random_objective, torchrun

from nanochat import runtime
from nanochat.model import backends, graphs, speedups
from nanochat.model.config import GPTConfig
from nanochat.model.gpt import GPT
from nanochat.objectives import OBJECTIVES
from nanochat.objectives.base import Noise
from nanochat.objectives.decoding import Job
from nanochat.objectives.sampling import Sampling
from nanochat.objectives.scoring import Scoring, Span
from nanochat.runtime import Runtime
from nanochat.train.optimizer import LearningRates, Optimizer, Schedule
from nanochat.train.step import LossScale

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", ["ar", "diffusion", "block"])]
ROWS = torch.randint(64, (4, 513), generator=torch.Generator().manual_seed(0))


def losses_of_four_steps(name, where, compiled):
    objective = random_objective(name, vocab_size=64, seq_len=512, pattern="S", runtime=where)
    assert speedups.accelerate(objective.model, objective.causal, compiled, print) == compiled
    assert objective.model.sparse_masks == compiled
    optimizer = Optimizer(objective.model, LearningRates(0.01, 0.01, 0.01, 0.01), where, compiled)
    scale = LossScale(where)
    scale.value.clamp_(max=256)
    results = []
    for step in range(4):
        if where is not CPU and step == 2:
            torch.cuda.set_sync_debug_mode("error")
        results.append(one_step(objective, optimizer, scale, ROWS, Schedule(1, 0.9, 0.1), step))
    torch.cuda.set_sync_debug_mode("default")
    return [result[0].item() for result in results]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_training_follows_the_cpu_without_waiting(name, dtype, compiled):
    torch.compiler.reset()
    ours = losses_of_four_steps(name, Runtime(torch.device("cuda"), dtype), compiled)
    assert ours == pytest.approx(losses_of_four_steps(name, CPU, False), rel=0.02)


def test_scores_follow_the_cpu(name):
    spans = [Span(ROWS[0, :length].numpy(), length - 3) for length in (5, 200, 513)]
    cpu, cuda = (
        random_objective(name, 64, 256, pattern="S", runtime=where).log_probs(spans, Scoring())
        for where in (CPU, Runtime(torch.device("cuda")))
    )
    assert cuda == pytest.approx(cpu, abs=0.02)


@pytest.mark.parametrize("ranks", [1, 2])
def test_nccl(name, ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} cards")
    # Every rank gets the same rows, so their mean is one process's.
    losses = json.loads(torchrun(ranks, __file__, name).stdout.splitlines()[-1])
    assert losses == pytest.approx(losses_of_four_steps(name, CPU, False), rel=0.02)


def test_attention_kernels_follow_plain_sdpa(name):
    objective = random_objective(name, 64, 512, pattern="S", runtime=Runtime(torch.device("cuda"), torch.bfloat16))
    said = []
    chosen = backends.choose(objective.model, objective.causal, True, said.append)  # forward and backward, inside
    assert said == [] and "FlexAttention" in chosen and "flash" in backends.time_sdpa(objective.model, objective.causal)


def test_fp8_follows_bf16(name):
    pytest.importorskip("torchao", reason="needs the fp8 extra")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a card with fp8")
    kind, where = OBJECTIVES[name], Runtime(torch.device("cuda"), torch.bfloat16)
    model = GPT(GPTConfig(512, 256, 2, 2, 2, 128, "L", kind.extra_tokens), where.device, where.dtype).initialize(0)
    batch, gradients = kind(model).training_batch(ROWS, Noise(0, 0, 0, 4)), []
    for each in (model, speedups.fp8_twin(model, "tensorwise", compiled=True)):
        model.zero_grad()
        kind(each).loss(batch, torch.ones((), device=where.device))
        gradients.append(model.lm_head.weight.grad)
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()


def test_graphs_give_the_tokens_of_plain_passes(name, monkeypatch):
    sampling = Sampling(mode="speculative")
    jobs = [Job(ROWS[0, :length].tolist(), 20 + length % 7, sampling) for length in (3, 100, 245)]
    graphed = random_objective(name, 64, 256, pattern="S", runtime=Runtime(torch.device("cuda")))
    results = [[update.tokens for update in graphed.generate(jobs)] for _ in range(2)]
    monkeypatch.setattr(graphs, "GRAPH_DEVICES", ())
    plain = random_objective(name, 64, 256, pattern="S", runtime=Runtime(torch.device("cuda")))
    assert results == [[update.tokens for update in plain.generate(jobs)]] * 2


def test_decoding_follows_the_cpu(name):
    jobs = [Job(ROWS[0, :length].tolist(), 4, Sampling(temperature=0, order="left-to-right")) for length in (3, 200)]
    cpu, cuda = (
        random_objective(name, 64, 256, pattern="S", runtime=where).generate(jobs)
        for where in (CPU, Runtime(torch.device("cuda")))
    )
    assert [update.tokens for update in cuda] == [update.tokens for update in cpu]


if __name__ == "__main__":
    import sys

    with runtime.start("cuda") as this:
        losses = losses_of_four_steps(sys.argv[1], this, False)
    this.print(json.dumps(losses))
