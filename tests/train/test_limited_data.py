"""The order of the data under a seed, and --unique-tokens and --num-epochs."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import CPU, TINY, metrics, outcome, settings_of, signal_at, tiny_run, train

from nanochat.checkpoint import catalog
from nanochat.data import limited, shards
from nanochat.data.limited import LimitedLoader
from nanochat.data.loader import Loader
from nanochat.data.tokenizer import Tokenizer
from nanochat.train.loop import Trainer
from nanochat.train.pretraining import Pretraining

WITHOUT_HORIZON = [flag for flag in TINY if not flag.startswith("--num-iterations")]


def run_for_epochs(*flags):
    return Trainer(Pretraining(settings_of(*WITHOUT_HORIZON, *flags), CPU))


def next_rows(run):
    return next(run.stage.loader).tolist()


def test_a_seed_changes_the_order_and_the_default_keeps_nanochats(small):
    assert next_rows(tiny_run()) == next(Loader(Tokenizer.load(), "train", 4, 32)).tolist()
    first, again, other = (next_rows(tiny_run(f"--seed={seed}")) for seed in (1, 1, 2))
    assert first == again != other and first != next_rows(tiny_run())


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_shuffled_epoch_has_every_document_once(small, ranks):
    epochs = {1: [], 2: []}
    for rank in range(ranks):
        loader = Loader(Tokenizer.load(), "train", 4, 32, rank, ranks, seed=5)
        texts = loader._read_chunk()
        while loader.position.epoch in epochs:
            epochs[loader.position.epoch] += texts
            texts = loader._read_chunk()
    assert sorted(epochs[1]) == sorted(epochs[2]) == sorted(shards.documents("train"))
    assert epochs[1] != epochs[2]


@pytest.mark.parametrize("flags", [["--seed=1"], ["--unique-tokens=300"]])
def test_a_run_resumes_in_its_order(small, flags):
    train(*flags, "--model-tag=whole")
    signal_at(tiny_run(*flags), 2)
    train(*flags, "--resume")
    assert outcome(small, "d2") == outcome(small, "whole")


def test_a_run_that_began_in_the_order_of_the_shards_keeps_it_under_any_seed(small):
    signal_at(tiny_run(), 2)
    expected = tiny_run("--resume").stage.loader
    saved = catalog.find()
    older = saved.meta | {"user_config": saved.meta["user_config"] | {"seed": 1}}
    del older["data_seed"]
    saved.meta_path.write_text(json.dumps(older))
    resumed = tiny_run("--resume", "--seed=1").stage.loader
    assert all(torch.equal(next(resumed), next(expected)) for _ in range(20))  # which is past the saved pool


@pytest.mark.parametrize("flags", [[], ["--unique-tokens=5000"]])
def test_a_converted_model_reads_on_in_its_parents_order(small, flags):
    train("--seed=1", *flags)
    parent = tiny_run("--seed=1", "--resume-from-step=4", *flags).stage.loader
    child = tiny_run("--seed=2", "--objective=diffusion", "--init-from=d2", *flags).stage.loader
    assert all(torch.equal(next(child), next(parent)) for _ in range(20))


def test_every_epoch_has_each_token_once_on_any_number_of_ranks():
    lengths = [7, 1, 30, 12, 3, 17]
    documents = np.split(np.arange(70), np.cumsum(lengths)[:-1])  # every token is another, and the first is BOS

    def stream(seed, ranks, n_rows):
        loaders = [LimitedLoader(documents, n_rows, 5, seed, rank, ranks) for rank in range(ranks)]
        rows = torch.cat([next(loader) for _ in range(84 // ranks // n_rows) for loader in loaders])
        assert (rows[:, 0] == 0).all() and all(loader.epoch == 6 for loader in loaders)
        return rows[:, 1:].reshape(6, 70).tolist()

    epochs = stream(1, ranks=1, n_rows=4)
    assert all(sorted(epoch) == list(range(70)) for epoch in epochs)
    assert all(epoch[epoch.index(8) :][:30] == list(range(8, 38)) for epoch in epochs)  # a document stays whole
    assert epochs[0] != epochs[1] and epochs != stream(2, ranks=1, n_rows=4)
    assert epochs == stream(1, ranks=3, n_rows=2) == stream(1, ranks=2, n_rows=42)


def test_all_seeds_and_objectives_get_the_first_tokens_of_the_text(small):
    tokenizer = Tokenizer.load()
    text = [token for document in shards.documents("train") for token in tokenizer.encode_document(document)]
    for flags in ([], ["--seed=1"], ["--objective=block"]):
        loader = tiny_run("--unique-tokens=512", *flags).stage.loader
        epoch = torch.cat([next(loader)[:, 1:] for _ in range(4)])
        assert Counter(epoch.flatten().tolist()) == Counter(text[:512])
    assert limited.count_training_tokens() == len(text)
    with pytest.raises(SystemExit, match=f"Use --unique-tokens={len(text)} or fewer"):
        train("--unique-tokens=1e9")


def test_epochs_set_the_length_and_are_counted_exactly(small):
    run_for_epochs("--unique-tokens=512", "--num-epochs=2.5").train()
    saved = catalog.find()
    assert (saved.step, saved.meta["epochs"], saved.meta["unique_tokens"]) == (5, 2.5, 512)
    assert [line["train/epoch"] for line in metrics(small, "d2")[:-1]] == [1, 1, 2, 2, 3]
    assert settings_of("--config=laptop", "--num-epochs=2").num_iterations == -1
    with pytest.raises(SystemExit, match="unique_tokens was 512 and is now 600"):
        train("--unique-tokens=600", "--num-iterations=8", "--resume-from-step=5")


def test_epochs_alone_take_all_the_text_that_there_was_at_the_start(small):
    n_tokens = limited.count_training_tokens()
    run = run_for_epochs("--num-epochs=2")
    assert run.stage.plan.steps == round(2 * n_tokens / 256)
    signal_at(run, 1)
    pq.write_table(pa.table({"text": ["more"]}), shards.read_dir() / shards.shard_name(99))
    assert limited.count_training_tokens() > n_tokens
    assert run_for_epochs("--num-epochs=2", "--resume").stage.plan.unique_tokens == n_tokens
