"""Flat folders and hub repositories as names of models."""

import os
import pickle
import shutil
from types import SimpleNamespace

import pytest
import tiktoken
import torch
from earlier_revisions import write_flat
from helpers import train
from mock_hub import COMMIT

import nanochat
from nanochat.checkpoint import catalog
from nanochat.common import downloads
from nanochat.common.errors import UserError
from nanochat.data.tokenizer import Tokenizer
from scripts import base_train, export, generate, models

NAME = "someone/model"


@pytest.fixture(autouse=True)
def mock_hub_only(hub, monkeypatch, tmp_path):
    hub.stand_in(monkeypatch)
    monkeypatch.setattr(downloads, "time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tokenizer(world_template):
    return Tokenizer.read(world_template / "tokenizer" / "tokenizer.pkl", "")


@pytest.fixture
def flat(tokenizer, tmp_path):
    return write_flat(tmp_path / "flat", "2025", tokenizer)


def fetched(hub):
    return sorted(path.rpartition("/")[2] for path in hub.fetches.elements())


def test_a_repository_is_downloaded_once_and_only_as_far_as_needed(hub, flat, base, capsys):
    shutil.copy(flat / "model_000150.pt", flat / "model_000100.pt")
    (flat / "optim_000150_rank0.pt").write_bytes(b"large")
    hub.publish(NAME, flat)

    planned = catalog.find(NAME, weights=False)
    assert base_train.parse([f"--init-from={NAME}"]).architecture == catalog.find("flat").config.architecture
    assert planned.config == catalog.find("flat").config
    assert planned.bytes_to_download == (flat / "model_000150.pt").stat().st_size
    assert fetched(hub) == ["meta_000150.json", "tokenizer.pkl"]

    text = nanochat.load("flat").generate("Mia", 5, temperature=0)
    assert nanochat.load(NAME).generate("Mia", 5, temperature=0) == text
    assert fetched(hub) == ["meta_000150.json", "model_000150.pt", "tokenizer.pkl"]
    assert (base / "hub" / "someone--model" / "model_000150.pt").exists()

    hub.refusals = [{}]  # which any request would take
    generate.main(["-g", f"{NAME}@150", "-p", "Mia", "-m", "5", "-t", "0"])
    assert text in capsys.readouterr().out and hub.refusals
    models.main([])
    assert NAME in capsys.readouterr().out


def test_a_download_that_fails_leaves_no_model_and_can_be_repeated(hub, flat):
    hub.publish(NAME, flat)
    weights = hub.files.pop(f"/{NAME}/resolve/{COMMIT}/model_000150.pt")
    with pytest.raises(UserError, match="Could not download model_000150.pt"):
        catalog.find(NAME)
    assert catalog.find(NAME, weights=False).bytes_to_download
    hub.files[f"/{NAME}/resolve/{COMMIT}/model_000150.pt"] = weights
    assert catalog.find(NAME).digest == catalog.find("flat").digest


def test_an_export_on_the_hub_is_planned_without_its_weights(hub, flat, tmp_path):
    export.main(["-g", "flat", "--out=first"])
    export.main(["-g", "first", "--out=out"])
    hub.publish(NAME, tmp_path / "out")
    assert catalog.find(NAME, weights=False).config == catalog.find("flat").config
    assert fetched(hub) == ["config.json", "nanochat_tokenizer.json"]
    assert nanochat.load(NAME).score("Mia lives") == nanochat.load("flat").score("Mia lives")


def test_another_kind_of_repository_costs_no_download(hub, base, tmp_path):
    (tmp_path / "llama").mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (tmp_path / "llama" / name).write_text("{}")
    hub.publish(NAME, tmp_path / "llama")
    with pytest.raises(UserError, match="has neither an export"):
        catalog.find(NAME)
    with pytest.raises(UserError, match="the hub did not give it"):
        catalog.find("someone/else")
    assert not hub.fetches and not base.exists()


@pytest.mark.parametrize(
    "name", ["base/d99", "sft/d99", "d99", "./flta", "../flta", "~/flta", "/flta/x", "a/b/c", "flat/x", "sft/./flta"]
)
def test_a_mistyped_local_name_stays_off_the_network(hub, flat, name):
    with pytest.raises(UserError, match="no whole checkpoint|no folder"):
        catalog.find(name)
    assert not hub.listings


@pytest.mark.parametrize(
    ("stage", "prefix", "command_source", "expected"),
    [
        ("base", "", "sft", "base"),
        ("sft", "", "base", "sft"),
        ("sft", "base/", "sft", "base"),
        ("rl", "", "base", "base"),
        ("rl", "", "sft", "sft"),
        ("rl", "rl/", "base", "rl"),
    ],
)
def test_base_or_chat(hub, tokenizer, tmp_path, capsys, stage, prefix, command_source, expected):
    folder = write_flat(tmp_path / "flat", "2025", tokenizer, stage)
    hub.publish(NAME, folder)
    for place in (folder, "./flat", NAME):
        assert catalog.find(f"{prefix}{place}", source=command_source).source == expected
        is_guess = stage == "rl" and not prefix
        assert (f"sft/{place}" in capsys.readouterr().err) == is_guess


def test_our_own_checkpoint_can_be_a_flat_folder(small, tmp_path, tokenizer):
    train("--objective=diffusion")
    shutil.copytree(small / "base_checkpoints" / "diffusion-d2", tmp_path / "copy")
    with pytest.raises(UserError, match="has no tokenizer.pkl"):
        catalog.find("copy")
    (tmp_path / "copy" / "tokenizer.pkl").write_bytes(pickle.dumps(tokenizer.truncated(400).encoding))
    with pytest.raises(UserError, match="another tokenizer than copy/tokenizer.pkl"):
        nanochat.load("copy")
    shutil.copy(small / "tokenizer" / "tokenizer.pkl", tmp_path / "copy")
    assert nanochat.load("copy").score("Mia lives") == nanochat.load("diffusion-d2").score("Mia lives")
    copy = catalog.find("copy")
    copy.amend(model_config=copy.meta["model_config"] | {"n_layer": 10**9})
    with pytest.raises(UserError, match="too few for"):
        nanochat.load("copy")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class NamesAnEncoding:
    def __reduce__(self):
        return tiktoken.Encoding, (), "some_encoding"


def test_no_file_runs_code(flat, tmp_path, monkeypatch):
    monkeypatch.setattr("tiktoken.registry.get_encoding", os.mkdir)  # in place of its download
    whole = (flat / "tokenizer.pkl").read_bytes()
    for value in (MakesAFolder(), NamesAnEncoding()):
        (flat / "tokenizer.pkl").write_bytes(pickle.dumps(value))
        with pytest.raises(UserError, match="not a nanochat tokenizer"):
            nanochat.load("flat")
    (flat / "tokenizer.pkl").write_bytes(whole)
    torch.save({"weights": MakesAFolder()}, flat / "model_000150.pt")
    with pytest.raises(UserError, match="more than tensors"):
        nanochat.load("flat")
    assert os.listdir(tmp_path) == ["flat"]


@pytest.mark.parametrize("file_name", ["meta_000150.json", "model_000150.pt", "tokenizer.pkl"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_file_that_was_cut_short_is_named(flat, file_name, kept):
    os.truncate(flat / file_name, int(kept * (flat / file_name).stat().st_size))
    with pytest.raises(UserError, match=file_name):
        nanochat.load("flat")


@pytest.mark.parametrize("path", ["flat/model_000150.pt", "flat/tokenizer.pkl", "out/model.safetensors"])
def test_a_clone_without_git_lfs_is_told_to_pull(flat, tmp_path, path):
    export.main(["-g", "flat", "--out=out"])
    (tmp_path / path).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n")
    with pytest.raises(UserError, match=f"{path} is only a Git LFS pointer.*git lfs pull"):
        nanochat.load(path.partition("/")[0])


def test_a_file_is_not_taken_for_a_folder(flat):
    with pytest.raises(UserError, match="is a file. Name the folder"):
        nanochat.load("flat/model_000150.pt")


def test_metadata_that_an_editor_saved_with_a_bom_is_read(flat):
    expected = catalog.find("flat").meta
    path = flat / "meta_000150.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert catalog.find("flat").meta == expected
