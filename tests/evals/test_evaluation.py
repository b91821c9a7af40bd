"""base_eval and compare, from their flags to their files."""

import csv
import io

import pytest
import torch
from helpers import CPU, QUICK_EVAL, read_json, train
from pytest import approx

from nanochat.checkpoint import catalog
from nanochat.evals.hf import HuggingFaceModel
from nanochat.evals.progress import progress_bar
from nanochat.evals.results import BaseResult, BpbResult, CoreResult, TaskResult
from nanochat.inference.scoring import Scoring, Span
from scripts import base_eval, compare


def assert_has_the_keys_of(record_type, record):
    assert record_type.__required_keys__ <= record.keys() <= record_type.__annotations__.keys()


def test_the_table_says_how_each_number_was_made(small, tmp_path, capsys):
    train("--max-seq-len=16")
    train("--max-seq-len=16", "--objective=diffusion", "--num-iterations=8")
    capsys.readouterr()
    compare.main(["d2", "diffusion-d2", *QUICK_EVAL, "--scoring=bound", f"--json={tmp_path / 'out.json'}"])
    results = read_json(tmp_path / "out.json")
    ar = results["d2"]
    diffusion = results["diffusion-d2"]

    out = capsys.readouterr().out
    assert out.startswith("Estimated cost")
    assert "CORE" not in out
    assert "bound, 16 draws, seed 0" in out
    assert f" ≤ {diffusion['bpb']['val']:.4f}" in out
    assert f"  {ar['bpb']['val']:.4f}" in out

    assert (ar["bpb"]["is_bound"], diffusion["bpb"]["is_bound"]) == (False, True)
    assert (ar["tokens"], diffusion["tokens"]) == (1024, 2048)
    assert diffusion["core"]["scoring"] == "bound"
    assert diffusion["core"]["difference"]["value"] == approx(diffusion["core"]["score"] - ar["core"]["score"])
    leads = [diffusion["core"]["tasks"][label]["accuracy"] - t["accuracy"] for label, t in ar["core"]["tasks"].items()]
    assert ar["core"]["wins"] == sum(lead < 0 for lead in leads)
    assert diffusion["core"]["wins"] == sum(lead > 0 for lead in leads)

    stem = small / "base_eval" / "compare_d2_diffusion-d2_max8_bound"
    rows = {row[0]: row for row in csv.reader(io.StringIO(stem.with_suffix(".csv").read_text()))}
    assert rows["validation bpb"][4:6] == [f"{diffusion['bpb']['val']:.4f}", "upper bound"]
    assert rows["demo_stories"][3] == "prompts over context"
    assert rows["demo_sums"][1] == "8"
    assert "| recipe |  | AR | plain MDLM |" in stem.with_suffix(".md").read_text()


@pytest.mark.parametrize("objective", ["ar", "diffusion"])
def test_base_eval_writes_its_json_and_a_csv_named_for_the_model(small, tmp_path, objective):
    train(f"--objective={objective}")
    base_eval.main([*QUICK_EVAL, f"--json={tmp_path / 'out.json'}"])
    result = read_json(tmp_path / "out.json")
    assert result["objective"] == objective
    assert len(result["samples"]) == 15
    assert result["core"]["scoring"] == "chain"
    assert_has_the_keys_of(BaseResult, result)
    assert_has_the_keys_of(BpbResult, result["bpb"])
    assert_has_the_keys_of(CoreResult, result["core"])
    for task in result["core"]["tasks"].values():
        assert_has_the_keys_of(TaskResult, task)
        assert task["seconds"] > 0
        assert task["input_tokens"] > task["n"]

    base_eval.main(["--eval=core", "--max-per-task=2"])
    assert len(list(small.glob(f"base_eval/base_model_{catalog.find().tag}_000004_max*.csv"))) == 2


def test_a_hugging_face_model_stands_in_the_table(small, tmp_path, capsys):
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    words = ByteLevelBPETokenizer()
    words.train_from_iterator(["a b"], special_tokens=["<s>"], show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words._tokenizer, bos_token="<s>").save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=257, n_positions=24, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)

    model = HuggingFaceModel(str(tmp_path), CPU)
    tokens = torch.arange(40)
    logits = model.network(tokens[None, -24:]).logits[0]  # of as many tokens as fit
    loss = torch.nn.functional.cross_entropy(logits[-4:-1], tokens[-3:], reduction="sum")
    spans = [Span(tokens.numpy(), 37), Span(tokens[:9].numpy(), 2)]
    assert model.scorer.log_probs(spans, Scoring())[0] == approx(-loss.item(), abs=1e-4)

    train()
    compare.main(["d2", *QUICK_EVAL, "--tasks=demo_facts", f"--hf-path={tmp_path}"])
    assert "exact, last 24 tokens" in capsys.readouterr().out


def test_a_table_of_bpb_alone_needs_no_tasks(small, capsys):
    train()
    train("--objective=diffusion")
    compare.main(["d2", "diffusion-d2", *QUICK_EVAL, "--only=bpb", "--eval-bundle=nowhere"])
    out = capsys.readouterr().out
    assert "left-to-right bpb" in out
    assert "tasks won" not in out


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, True), (True, False), (False, True)])
def test_the_progress_bar_is_drawn_only_on_a_terminal(monkeypatch, capsys, is_terminal, shown):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    with progress_bar("[/label]", total=10, done=3, shown=shown) as advance:
        advance(2)
        print("a line")
    out, err = capsys.readouterr()
    assert out == "a line\n"
    if is_terminal and shown:
        assert "[/label]" in err
        assert "5/10" in err
    else:
        assert err == ""
