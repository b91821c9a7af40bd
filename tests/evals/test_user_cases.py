"""Defaults and leftovers that must not cost a user the right figure."""

import shutil

import pytest
from helpers import read_json

from nanochat.evals import generation
from scripts import chat_eval, compare, decode_eval
from tasks import graded


@pytest.mark.parametrize(("flags", "temperature"), [([], 0), (["-n", "2"], 1), (["-n", "2", "-t", "0"], 0)])
def test_several_replies_are_drawn_at_a_temperature(chatty, flags, temperature):
    questions = [f"--data={chatty / 'chat' / 'tuning.jsonl'}", "-x", "1", "-m", "1"]
    chat_eval.main(["-g", "d2", *questions, f"--json={chatty / 'out.json'}", *flags])
    assert read_json(chatty / "out.json")["decoding"]["temperature"] == temperature


def test_a_damaged_saved_result_is_computed_again(chatty):
    flags = ["d2", "--only=tasks", "--tasks=demo_sums", "--max-per-task=2", f"--json={chatty / 'out.json'}"]
    chat_eval.main(["-g", "d2", f"--data={chatty / 'chat' / 'tuning.jsonl'}", "-x", "1", "-m", "1"])
    compare.main(flags)
    first = read_json(chatty / "out.json")["d2"]["core"]["score"]
    for path in [*chatty.glob("base_eval/results/*.json"), *chatty.glob("scores/*/*.json")]:
        path.write_bytes(path.read_bytes()[:50])
    compare.main(flags)
    assert read_json(chatty / "out.json")["d2"]["core"]["score"] == first


def test_a_bad_way_stops_decode_eval_before_any_text_is_written(chatty, monkeypatch):
    monkeypatch.setattr(generation, "generate", None)
    with pytest.raises(SystemExit, match="no order 'nope'"):
        decode_eval.main(["diffusion-d2", "--judge=d2", "--samples=2", "-m", "2", "--ways", "default", "order=nope"])


def test_a_way_that_no_model_has_is_named(chatty, capsys):
    decode_eval.main(["d2", "--judge=d2", "--samples=2", "-m", "2", "--ways", "default", "steps=2"])
    assert "None of these models can decode with steps=2." in capsys.readouterr().out


def test_the_passes_that_chat_eval_counts_do_not_depend_on_its_batch(chatty):
    def passes(batch_size):
        shutil.rmtree(chatty / "base_eval", ignore_errors=True)
        questions = [f"--data={chatty / 'chat' / 'tuning.jsonl'}", "-x", "8", "-m", "8", "--mode=auto"]
        chat_eval.main(["-g", "block-d2", *questions, f"--batch-size={batch_size}", f"--json={chatty / 'out.json'}"])
        return read_json(chatty / "out.json")["tasks"]["tuning"]["forward_passes"]

    assert passes(1) == passes(8)


@pytest.mark.parametrize(
    ("right", "written", "is_same"),
    [("2.50", "2.5", True), ("72", "72.0", True), ("0.5", ".5", True), ("1.2.3", "1.2.3", True), ("100", "1", False)],
)
def test_marked_numbers_are_compared_by_value(right, written, is_same):
    assert graded.is_same_answer(f"So:\n#### {right}", f"#### {written}") == is_same
