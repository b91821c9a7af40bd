"""What bpb's budget of tokens costs in memory, and how it is cut to a small split."""

import weakref

import numpy as np
import torch
from helpers import CPU, random_model, read_json, train

from nanochat.data import shards
from nanochat.data.tokenizer import Tokenizer
from nanochat.evals import bpb, one_pass
from nanochat.inference.scoring import Scorer
from scripts import base_eval


def test_no_tensor_outlives_its_batch(small, monkeypatch):
    """Even a scalar that is kept can fragment the heap, which no count of bytes would show."""
    tokenizer = Tokenizer.load()
    model = random_model("ar", vocab_size=tokenizer.vocab_size)
    rows = bpb.read_rows(tokenizer, "val", 10 * 32, batch_size=2, seq_len=16, runtime=CPU, flag="")
    validation_loss = model.objective.validation_loss
    tensors = []
    n_alive = []

    def watched_loss(network, batch):
        n_alive.append(sum(tensor() is not None for tensor in tensors))
        loss = validation_loss(network, batch)
        tensors.extend(weakref.ref(tensor) for tensor in (loss, batch.inputs, batch.weights))
        return loss

    monkeypatch.setattr(model.objective, "validation_loss", watched_loss)
    bpb.bits_per_byte(model, rows, tokenizer, CPU)
    assert n_alive == [0] * 10
    assert rows.element_size() == 2


def test_a_small_split_is_read_once_and_a_large_one_as_the_loader_packs_it(small):
    tokenizer = Tokenizer.load()
    rows = one_pass.read_rows(tokenizer, "val", n_batches=1000, batch_size=32, seq_len=32, runtime=CPU)
    whole = np.concatenate([tokenizer.encode_document(text) for text in shards.documents("val")])
    ordinary = whole[whole != tokenizer.bos].tolist()
    read = rows[rows != tokenizer.bos].tolist()
    assert read == ordinary[: len(read)]
    assert len(read) > 0.95 * len(ordinary)
    assert (rows[..., 0] == tokenizer.bos).all()

    train_rows = one_pass.read_rows(tokenizer, "train", n_batches=2, batch_size=4, seq_len=32, runtime=CPU)
    assert torch.equal(train_rows, bpb.read_rows(tokenizer, "train", 256, 4, 32, CPU, flag=""))

    # The text fills one of these rows and a half, and three ranks need a row each.
    padded = np.stack(list(one_pass.rows_in_order(tokenizer, "val", len(whole) * 2 // 3, fewest=3)))
    assert len(padded) == 3
    assert padded[padded != tokenizer.bos].tolist() == ordinary


def test_only_the_default_budget_is_cut_to_one_pass(small, tmp_path):
    train()
    in_split = one_pass.estimate_tokens(Tokenizer.load(), "val")

    def tokens(*flags):
        base_eval.main(["--eval=bpb", "--chain-positions=8", f"--json={tmp_path / 'out.json'}", *flags])
        return read_json(tmp_path / "out.json")["bpb"]["tokens"]

    assert 0.9 * in_split < tokens() <= in_split
    beyond = (in_split // 1024 + 2) * 1024
    assert tokens(f"--split-tokens={beyond}") == beyond
    assert tokens(f"--max-split-tokens={beyond}") <= in_split


def test_sampled_positions_are_scored_in_chunks_and_copy_no_row_before(small, monkeypatch):
    tokenizer = Tokenizer.load()
    model = random_model("diffusion", vocab_size=tokenizer.vocab_size)
    rows = bpb.read_rows(tokenizer, "val", 4 * 32, batch_size=2, seq_len=16, runtime=CPU, flag="")
    spans = bpb.sample_positions(rows, tokenizer, 20, CPU)
    assert all(np.shares_memory(span.tokens, rows.numpy()) for span in spans)
    at_once = bpb.left_to_right(model, spans, tokenizer, CPU).bits

    sizes = []
    run = Scorer.run
    monkeypatch.setattr(Scorer, "run", lambda scorer, requests: sizes.append(len(requests)) or run(scorer, requests))
    monkeypatch.setattr(bpb, "SPANS_AT_ONCE", 8)
    assert np.allclose(bpb.left_to_right(model, spans, tokenizer, CPU).bits, at_once, atol=1e-4)
    assert sizes == [8, 8, 4]
