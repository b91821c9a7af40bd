"""Fine-tuning's left-to-right bpb: the same reply tokens for every objective, and an honest standard error."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CPU, metrics, random_model
from pytest import approx

from nanochat.common.runtime import Runtime
from nanochat.data.tokenizer import Tokenizer
from nanochat.evals import bpb
from nanochat.train.chat_loader import ChatLoader
from nanochat.train.chat_validation import reply_bpb, sample_reply_tokens
from scripts import chat_sft

BYTES = Tokenizer.train([""], 265)
LENGTH = 32


def talk(question, *parts):
    content = [{"type": kind, "text": text} for kind, text in parts]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": content}]


TALKS = [
    talk("UU", ("text", "ab"), ("python", "c"), ("python_output", "OO"), ("text", "d")),
    talk("U", ("text", "efg")),
    talk("U" * 25, ("text", "hijLLL")),  # the row ends after the j
]


def sample(conversations=TALKS, budget=10**6):
    return sample_reply_tokens(conversations, BYTES, LENGTH, budget)


def test_only_the_assistants_ordinary_tokens_within_the_context_are_scored():
    assert bytes(span.tokens[span.start] for span in sample()) == b"abcdefghij"


@pytest.mark.parametrize("budget", [100, 1000])
def test_a_diffusion_model_is_fed_no_more_than_the_budget(budget):
    model = random_model("diffusion", 265, seq_len=LENGTH)
    conversations = [talk(f"{n}?", ("text", "a reply")) for n in range(30)]
    reply_bpb(model, sample(conversations, budget), BYTES, CPU)
    assert budget - LENGTH < model.scorer.backend.tokens_fed <= budget


@pytest.mark.parametrize("name", ["ar", "block"])
def test_with_every_token_it_is_a_causal_models_exact_bpb(name):
    model = random_model(name, 265, seq_len=LENGTH)
    exact = model.causal_stream or model
    batches = []
    for messages in TALKS[:2]:  # alone in its row, where it sees no other conversation
        batches += next(ChatLoader([messages], exact.objective, BYTES, (1, LENGTH), 0, CPU, whole_epochs=True))
    expected = bpb.of_batches(exact, batches, BYTES, CPU)
    assert reply_bpb(model, sample(TALKS[:2]), BYTES, CPU).value == approx(expected, rel=1e-5)


@torch.no_grad()
def test_a_diffusion_model_predicts_each_token_at_the_first_of_16_masks():
    model = random_model("diffusion", 265, seq_len=LENGTH)
    network = model.network
    nats = []
    for span in sample():
        tokens = torch.tensor([[*span.tokens[:-1].tolist(), *[265] * 16]])
        hidden = network.hidden(tokens, network.attention_metadata(tokens.size(1), causal=False))
        nats.append(-network.logits(hidden)[0, -16].log_softmax(-1)[span.tokens[-1]].item())
    assert reply_bpb(model, sample(), BYTES, CPU).value == approx(np.mean(nats) / math.log(2), rel=1e-5)


def test_the_standard_error_counts_conversations_and_not_tokens():
    model = random_model("ar", 265, seq_len=LENGTH)
    once = reply_bpb(model, sample(), BYTES, CPU)
    assert reply_bpb(model, 4 * sample(), BYTES, CPU) == approx(once)
    assert reply_bpb(model, sample(4 * TALKS), BYTES, CPU).standard_error == approx(once.standard_error / 2, rel=1e-4)
    assert reply_bpb(model, sample(TALKS[:1]), BYTES, CPU).standard_error is None


def test_ranks_share_the_conversations_even_if_some_get_none(monkeypatch):
    model = random_model("diffusion", 265, seq_len=LENGTH)
    alone = reply_bpb(model, sample(), BYTES, CPU)
    sent = {rank: [] for rank in range(4)}

    def gather(runtime, value):
        """What this rank and those before it have sent. So the last rank gets all."""
        call = len(sent[runtime.rank])
        sent[runtime.rank].append(value)
        return [sent[rank][call] for rank in range(runtime.rank + 1)]

    monkeypatch.setattr(Runtime, "gather", gather)
    results = [reply_bpb(model, sample(), BYTES, replace(CPU, rank=rank, world_size=4)) for rank in range(4)]
    assert results[-1] == approx(alone, rel=1e-4)


def test_every_objective_logs_it_for_the_same_tokens(chatty):
    flags = [f"--data={chatty / 'chat' / 'train.jsonl'}", "--eval-tokens=512", "--num-iterations=2", "--overwrite"]
    samples = []
    for tag, rows in [("d2", 1), ("diffusion-d2", 4)]:
        run = chat_sft.prepare([*flags, f"--model-tag={tag}", f"--device-batch-size={rows}", f"--seed={rows}"], CPU)
        run.train()
        samples.append([span.tokens.tolist() for span in run.stage.val_spans])
        first, middle, last = metrics(chatty, tag, "sft")
        assert last["val/chain_bpb"] == reply_bpb(run.model, run.stage.val_spans, run.tokenizer, CPU).value
        assert first["val/chain_standard_error"] > 0 and "val/chain_bpb" not in middle
    assert samples[0] == samples[1]
