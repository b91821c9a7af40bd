"""Each CUDA path against plain fp32 on the CPU. These need neither rustbpe nor any data."""

import pytest
import torch
from helpers import CPU, random_objective, torchrun

from nanochat import runtime
from nanochat.model import speedups
from nanochat.objectives.base import Noise
from nanochat.objectives.scoring import Scoring, Span
from nanochat.runtime import Runtime
from nanochat.train.optimizer import LearningRates, Optimizer, Schedule
from nanochat.train.step import LossScale, train_step

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", ["ar", "diffusion"])]
ROWS = torch.randint(64, (4, 513), generator=torch.Generator().manual_seed(0))


def losses_of_four_steps(name, where, compiled):
    objective = random_objective(name, vocab_size=64, seq_len=512, pattern="S", runtime=where)
    assert speedups.accelerate(objective.model, objective.causal, compiled, print) == compiled
    assert objective.model.sparse_windows == compiled
    optimizer = Optimizer(objective.model, LearningRates(0.01, 0.01, 0.01, 0.01), where, compiled)
    scale = LossScale(where)
    scale.value.clamp_(max=256)
    results = []
    for step in range(4):
        if where is not CPU and step == 2:
            torch.cuda.set_sync_debug_mode("error")
        results.append(train_step(objective, optimizer, scale, [(ROWS, Noise(0, step, 0, 4))], Schedule(1, 0.9, 0.1)))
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


def test_nccl_with_one_rank(name):
    assert "nccl" in torchrun(1, __file__, name).stdout


if __name__ == "__main__":
    import sys

    with runtime.start("cuda") as this:
        print(torch.distributed.get_backend(), losses_of_four_steps(sys.argv[1], this, False))
