"""A verdict compares like with like, pairs what it can, and does not take a seed for a method."""

import numpy as np
import pytest
from helpers import QUICK_EVAL, read_json, train
from pytest import approx

from nanochat.evals.bpb import PositionBits
from nanochat.evals.paired import Difference
from nanochat.report import verdicts
from nanochat.report.seeds import Origin
from scripts import compare


def chat_result(accuracy, task="GSM8K", **options):
    decoding = {"temperature": 1.0, "top_k": 50, "max_tokens": 8, "samples": 1, "calculator": True} | options
    return {"decoding": decoding, "tasks": {task: {"accuracy": accuracy, "n": 100, "problems_sha256": "0"}}}


@pytest.mark.parametrize(
    "unlike", [{"samples": 32}, {"max_tokens": 9}, {"temperature": 0}, {"top_k": 5}, {"calculator": False}]
)
def test_chat_models_are_ranked_only_on_the_same_terms(unlike):
    columns = [("a", chat_result(0.9, **unlike)), ("b", chat_result(0.5))]
    assert verdicts.chat_verdicts(columns, {}) == []
    [sentence] = verdicts.chat_verdicts([*columns, ("a", chat_result(0.1))], {})
    assert "b is ahead of a by 0.4000" in sentence
    choices = [("a", chat_result(0.9, "MMLU", **unlike)), ("b", chat_result(0.5, "MMLU"))]
    assert len(verdicts.chat_verdicts(choices, {})) == 1


def test_a_gap_within_that_of_two_seeds_is_no_win():
    scores = {"a": 0.0, "reseeded": 0.05, "near": 0.04, "far": 0.2}
    contest = verdicts.Contest("Here", scores, {"a": Origin("one", 1), "reseeded": Origin("one", 2)})
    sentences = {name: contest.verdict("a", name, Difference(score, 0.01)) for name, score in scores.items()}
    assert "differ only in their training seed" in sentences["reseeded"]
    assert "cannot be told apart" in sentences["near"]
    assert "far is ahead of a" in sentences["far"]
    assert "not their methods" in sentences["far"]


def test_a_paired_difference_ignores_how_hard_the_positions_are():
    bits = np.random.default_rng(0).exponential(5, 100)
    first = PositionBits(bits.tolist(), [2] * 100)
    second = PositionBits((bits + 0.1).tolist(), [2] * 100)
    assert second.minus(first) == approx((0.05, 0), abs=1e-9)


def test_compare_knows_two_seeds_of_one_configuration_and_pairs_their_bpb(small, tmp_path):
    train()
    train("--seed=1", "--model-tag=reseeded")
    train("--matrix-lr=0.01", "--model-tag=slower")
    compare.main(["d2", "reseeded", "slower", "--only=bpb", *QUICK_EVAL, f"--json={tmp_path / 'out.json'}"])
    [path] = small.glob("base_eval/*.html")
    page = path.read_text()
    assert "d2 and reseeded differ only in their training seed" in page
    assert page.count("differ only in") == 1
    assert "left-to-right − d2" in page
    assert "standard error" not in page

    first, _, slower = [result["bpb"] for result in read_json(tmp_path / "out.json").values()]
    assert slower["difference"]["value"] == approx(slower["chain"] - first["chain"])
    assert slower["difference"]["margin"] < first["chain_standard_error"] / 2
