import json
import os
import signal
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from nanochat.checkpoint import catalog
from nanochat.checkpoint.checkpoint import SOURCES
from nanochat.common.errors import Stopped
from nanochat.common.runtime import Runtime
from nanochat.inference.batching import PaddedRows
from nanochat.inference.scoring import Scorer
from nanochat.model.config import GPTConfig
from nanochat.model.gpt import GPT
from nanochat.objectives import OBJECTIVES
from nanochat.objectives.language_model import LanguageModel
from nanochat.objectives.noise import Noise
from nanochat.train.loop import Trainer
from nanochat.train.pretraining import Pretraining
from nanochat.train.step import train_step
from scripts import __main__ as cli
from scripts import base_train

ROOT = Path(__file__).parents[1]
NANOCHAT_FIXTURES = ROOT / "tests" / "fixtures" / "nanochat_92d63d4"
CPU = Runtime()
TINY = [
    *("--depth=2", "--aspect-ratio=16", "--head-dim=16", "--max-seq-len=32"),
    *("--device-batch-size=4", "--total-batch-size=256", "--num-iterations=4", "--warmup-steps=2"),
    *("--eval-every=-1", "--eval-tokens=1024", "--core-metric-every=-1", "--sample-every=-1"),
]
FEW_STEPS = """
[speedrun]
own-base-dir = true
world-documents = 3000
[tok_train]
vocab-size = 400
[base_train]
depth = 2
aspect-ratio = 16
head-dim = 16
max-seq-len = 128
device-batch-size = 2
total-batch-size = 512
num-iterations = 3
eval-tokens = 512
core-metric-every = -1
[base_train.diffusion]
num-iterations = 6
[compare]
max-per-task = 4
split-tokens = 1024
chain-positions = 32
device-batch-size = 4
[chat_sft]
num-iterations = 2
eval-tokens = 512
"""
QUICK_EVAL = ["--split-tokens=1024", "--device-batch-size=4", "--chain-positions=64", "--max-per-task=8"]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def settings_of(*flags):
    return base_train.parse(list(flags))


def tiny_run(*flags, runtime=CPU):
    """A Trainer, ready to train. Its `stage` is the Pretraining."""
    return Trainer(Pretraining(settings_of(*TINY, *flags), runtime))


def jolted_run(*flags, runtime=CPU):
    """A run in which no true gradient is 0, for AdamW would amplify rounding alone into a full step.

    The scalars' gradients are 0 at the initial weights.
    """
    run = tiny_run("--depth=3", *flags, runtime=runtime)
    rng = torch.Generator().manual_seed(0)
    for parameter in run.model.network.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=rng)
    return run


def train(*flags):
    base_train.main([*TINY, *flags])


def metrics(base, tag, source="base"):
    path = base / SOURCES[source][0] / tag / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def outcome(base, tag, source="base"):
    """All that must not depend on interruptions."""
    saved = catalog.find(tag, source=source)
    figures = [
        [
            line.get(key)
            for key in ("step", "train/loss", "train/loss_step", "train/lrm", "val/bpb", "total_training_flops")
        ]
        for line in metrics(base, tag, source)
    ]
    return {name: tensor.tolist() for name, tensor in saved.weights().items()}, figures, saved.meta.get("epochs")


def signal_at(run, step):
    """A real signal, in the middle of that step."""
    loss = run.learner.loss

    def signalling_loss(batch):
        if run.step == step:
            signal.raise_signal(signal.SIGTERM)
        return loss(batch)

    run.learner.loss = signalling_loss
    with pytest.raises(Stopped):
        run.train()


def random_model(name, vocab_size=11, seq_len=16, layers=2, pattern="L", kv_heads=2, runtime=CPU, **recipe):
    """With every weight random: a fresh network has zero projections, so its tokens do not yet see each other."""
    kind = OBJECTIVES[name]
    full_recipe = replace(kind.recipes["plain"], **recipe)
    shape = GPTConfig(
        sequence_len=seq_len,
        vocab_size=vocab_size,
        n_layer=layers,
        n_head=2,
        n_kv_head=kv_heads,
        n_embd=32,
        window_pattern=pattern,
    )
    config = kind.network_config(shape, full_recipe)
    network = GPT(config, runtime.device, runtime.dtype)
    rng = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in network.parameters():
            mean = 0.7 if parameter.ndim == 1 else 0.0  # the lambdas are factors, which should not be near 0
            parameter.copy_(mean + 0.2 * torch.randn(parameter.shape, generator=rng))
    return LanguageModel(network, kind(config, full_recipe))


class Stub(LanguageModel):
    """A diffusion model whose (T, V) probabilities for a row of tokens come from a function."""

    def __init__(self, vocab_size, probabilities, context=512):
        real = random_model("diffusion", vocab_size, seq_len=context)
        super().__init__(real.network, real.objective)
        self.scorer = Scorer(self.objective, PaddedRows(self.logits_of_texts, CPU.device))
        self.probabilities = probabilities
        self.inputs = []  # every text that it has been fed

    def logits_of_texts(self, texts, rows, positions, conditions=None):
        texts = [[int(token) for token in text] for text in texts]
        self.inputs += texts
        tables = [torch.tensor(np.array(self.probabilities(text), np.float32)) for text in texts]
        wanted = [tables[row][position] for row, position in zip(rows, positions, strict=True)]
        return torch.stack(wanted).clamp_min(1e-30).log()

    def new_forward(self):
        def forward(states, inputs):
            rows = [row for row, each in enumerate(inputs) for _ in each.positions]
            positions = [position for each in inputs for position in each.positions]
            return self.logits_of_texts([each.tokens for each in inputs], rows, positions)

        return forward


def scripted_ar(model, wanted_text):
    """Make a byte-level AR model write `wanted_text(tokens so far)`."""

    def forward(states, inputs):
        next_tokens = [wanted_text(each.tokens)[len(each.tokens)] for each in inputs]
        return torch.eye(265)[next_tokens].log()

    model.new_forward = lambda: forward
    return model


def one_step(model, optimizer, scale, rows, schedule, step=0):
    """Returns the fields of a StepResult, on the device."""
    batch = model.objective.training_batch(rows, Noise(0, step, 0, len(rows)))
    return train_step(model, optimizer, scale, [batch], schedule, rows.numel())


def launching_only(*names):
    """A stand-in for `processes.launch` that runs these commands in this process, and skips the others."""

    def launch(command):
        module, *flags = command[command.index("-m") + 1 :]
        name = module.removeprefix("scripts.")
        if name in names:
            cli.main([name, *flags])
        return 0

    return launch


def python(*argv, cwd=ROOT, env=None, check=True):
    done = subprocess.run(
        [sys.executable, *map(str, argv)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def torchrun(ranks, *argv, **options):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}")
    return python(*launcher, *argv, **options)


def unpack_base_dir(fixtures, folder):
    with tarfile.open(fixtures / "base_dir.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
