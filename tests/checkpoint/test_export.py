"""An export is a folder, or a hub repository, that works as a model without the base directory that it came from."""

import pytest
import torch
from helpers import QUICK_EVAL, python, read_json

import nanochat
from scripts import base_eval, chat_sft, export, generate


@torch.no_grad()
def logits(model):
    """For the last 40 ids, which include any mask."""
    network = model.network
    tokens = torch.arange(network.config.vocab_size + model.objective.extra_tokens)[None, -40:]
    metadata = network.attention_metadata(40, model.objective.causal)
    return network.logits(network.hidden(tokens, metadata))


@pytest.mark.parametrize("tag", ["d2", "diffusion-d2", "block-d2"])
def test_an_export_stands_alone(chatty, tmp_path, monkeypatch, tag, capsys):
    base_eval.main(["-g", tag, *QUICK_EVAL, "--eval=bpb,core", f"--json={tmp_path / 'scores.json'}"])
    original = nanochat.load(tag)
    out = tmp_path / "out"
    export.main(["-g", tag, f"--out={out}"])
    with pytest.raises(SystemExit, match="never overwritten"):
        export.main(["-g", tag, f"--out={out}"])

    assert {path.suffix for path in out.iterdir()} == {".json", ".md", ".safetensors"}
    assert read_json(out / "config.json")["format_version"] == (2 if tag == "block-d2" else 1)
    for path in out.iterdir():
        if path.suffix != ".safetensors":
            assert str(tmp_path.parent) not in path.read_text()
    scores = read_json(tmp_path / "scores.json")
    card = (out / "README.md").read_text()
    assert f"{scores['core']['score']:.4f}" in card
    assert f"{scores['bpb']['val']:.4f}" in card

    monkeypatch.setenv("NANOCHAT_BASE_DIR", str(tmp_path / "empty"))
    loaded = nanochat.load(out)
    assert torch.equal(logits(loaded.engine.model), logits(original.engine.model))
    assert loaded.engine.model.objective.recipe == original.engine.model.objective.recipe

    capsys.readouterr()
    generate.main(["-g", str(out), "-p", "Mia é", "-m", "9"])
    assert capsys.readouterr().out == f"Mia é{original.generate('Mia é', 9, seed=42)}\n"
    assert not (tmp_path / "empty").exists()

    conversations = chatty / "chat" / "train.jsonl"
    chat_sft.main(["-g", str(out), f"--data={conversations}", "--num-iterations=1", "--eval-tokens=256"])
    assert nanochat.load("sft/out").engine.is_chat


def test_a_hub_repository_is_a_model_too(chatty, tmp_path, hub):
    export.main(["-i", "sft", "-g", "d2", f"--out={tmp_path / 'out'}"])
    for path in (tmp_path / "out").iterdir():
        for revision in ("main", "0" * 40):
            hub.files[f"/someone/model/resolve/{revision}/{path.name}"] = path.read_bytes()
    env = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NANOCHAT_BASE_DIR": str(tmp_path / "empty"),
    }
    done = python("-m", "scripts.generate", "-g", "someone/model", "-p", "Hi", "-m", "6", env=env)
    assert done.stdout == nanochat.load("sft/d2").chat("Hi", 6, seed=42) + "\n"


def test_a_folder_that_is_no_export_is_named(chatty, tmp_path):
    export.main(["-g", "d2", f"--out={tmp_path / 'out'}"])
    (tmp_path / "out" / "model.safetensors").write_bytes(b"half")
    with pytest.raises(nanochat.UserError, match="model.safetensors is missing or damaged"):
        nanochat.load(tmp_path / "out")
    with pytest.raises(nanochat.UserError, match="has neither an export"):
        nanochat.load(chatty)
