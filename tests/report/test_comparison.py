"""What the tables and the verdicts say about made-up results."""

import re
from types import SimpleNamespace

import numpy as np
from pytest import approx

from nanochat.evals.bundle import CoreTask
from nanochat.report import chat_table, comparison, decoding_table, html_report, looks, verdicts


def bpb(chain):
    """A `chain` of None is that of an objective without scoring."""
    return {
        "val": 1.5,
        "is_bound": True,
        "chain": chain,
        "chain_standard_error": None if chain is None else 0.01,
        "chain_4": None,
        "chain_4_standard_error": None,
        "causal_share": 0,
        "unigram": 2.0,
        "tokens": 1024,
        "rows": "same",
        "distinct_share": 1.0,
        "chain_positions": 64,
        "ranks": 1,
        "seed": 0,
    }


def core(score):
    task = {"accuracy": score, "centered": score, "n": 4, "over_context": 0}
    facts = {"name": "CORE", "method": "exact", "causal_share": 0, "baselines_sha256": "0" * 64}
    return {"score": score, "tasks": {"task": task}, **facts}


def base_result(**figures):
    return {"objective": "ar", "recipe": "AR", "context": 16, **figures}


def chat_result(accuracy, names=("GSM8K",), n=100):
    task = {"accuracy": accuracy, "n": n, "problems_sha256": "0", "tokens_a_pass": None, "over_context": 0}
    decoding = {"mode": "diffusion", "steps": 2, "temperature": 0, "max_tokens": 8, "samples": 3, "calculator": False}
    tasks = dict.fromkeys(names, task)
    return {"recipe": "AR", "decoding": decoding, "choices": "exact", "tasks": tasks, "chatcore": None}


def shown_rows(table):
    return {row[0]: [str(cell) for cell in row[1:]] for row in table.rows}


def test_the_verdict_tells_a_win_from_noise():
    def result(gap, bpb_gap):
        on_tasks = {"name": "CORE", "score": gap, "difference": {"value": gap, "margin": 0.02}}
        on_text = bpb(1 + bpb_gap) | {"difference": {"value": bpb_gap, "margin": 0.02}}
        return base_result(core=on_tasks, bpb=on_text)

    sentences = verdicts.base_verdicts({"a": result(0, 0), "b": result(0.03, 0.1), "c": result(-0.01, -0.01)}, {})
    b_on_tasks, b_on_bpb, c_on_tasks, c_on_bpb = sentences
    assert "b is ahead of a" in b_on_tasks
    assert "a is ahead of b" in b_on_bpb
    assert "could be noise" in c_on_tasks
    assert "could be noise" in c_on_bpb


def test_a_model_without_scoring_keeps_its_column_and_its_report(tmp_path):
    results = {
        "unscored": base_result(bpb=bpb(None)),
        "a": base_result(bpb=bpb(1.0), core=core(0.25)),
        "b": base_result(core=core(0.75)),
    }
    bundle = SimpleNamespace(tasks=[CoreTask("task", "schema", 0, " ", 0.0, tmp_path)])
    comparison.add_differences(bundle, results, [[], [np.array([1.0, 0, 0, 0])], [np.array([1.0, 1, 1, 0])]])

    table = comparison.make_table(results)
    rows = shown_rows(table)
    assert table.header == ["", "items", "unscored", "a", "b", "b − a"]
    assert rows["validation bpb"] == ["", "≤ 1.5000", "≤ 1.5000", "n/a", ""]
    assert rows["left-to-right bpb"] == ["", "n/a", "1.0000 ± 0.0196", "n/a", ""]
    assert rows["CORE"][:4] == ["4", "n/a", "0.2500", "0.7500"]
    assert rows["CORE"][4].startswith("+0.5000 ± ")
    assert rows["tasks won"] == ["", "n/a", "0", "1", ""]

    provenance = dict.fromkeys(["command", "hardware", "dtype", "torch", "commit"], "")
    asked = {"command": "compare", "arguments": {}}
    page = html_report.html(html_report.Contents([], [], results, {"unscored": []}, provenance, asked))
    [verdict] = re.findall("<li>(.*?)</li>", page)
    assert verdict.startswith("On the tasks (CORE), a and b")
    assert "Each model minus a" in page
    assert "This model has no samples." in page


def test_nanochats_csv_has_fixed_widths_and_no_formula():
    result = core(-0.25) | {"name": '=A1,"b"\n'}
    assert comparison.core_csv(result).splitlines() == [
        "Task                               , Accuracy  , Centered  ",
        "task                               , -0.250000 , -0.250000 ",
        "'=A1  b                            ,           , -0.250000 ",
    ]


def test_a_chat_verdict_is_between_the_best_two_on_the_same_problems():
    columns = [
        ("a", chat_result(0.9)),
        ("a", chat_result(0.8)),
        ("b", chat_result(0.5)),
        ("c", chat_result(0.1)),
        ("c", chat_result(1.0, n=5)),
    ]
    [sentence] = verdicts.chat_verdicts(columns, {})
    assert "a is ahead of b by 0.4000" in sentence


def test_chatcores_error_allows_for_the_centring():
    complete = chat_result(0.5, names=chat_table.CHATCORE) | {"chatcore": 0.4}
    table = chat_table.make_table([("a", complete), ("b", chat_result(0.5))])
    rows = {row[0]: row[2:] for row in table.rows}
    assert rows["ChatCORE"][0].margin == approx(1.959964 * 0.05 * (3 / 0.75**2 + 2) ** 0.5 / 5)
    assert rows["ChatCORE"][1] == rows["MMLU"][1] == ""
    assert rows["decoding"][0] == "diffusion, steps 2, t 0, best of 3, no calculator"


def test_a_baseline_has_no_speed_in_the_decoding_tables():
    speed = {"tokens_a_pass": 2.0, "tokens_a_second": 30.0}
    answered = {"kinds": {"sum": 0.5}, "accuracy": 0.5}
    results = {"baseline": answered, "model": answered | speed | {"ended": 1.0}}
    assert shown_rows(decoding_table.exact_table(results, ["sum"] * 4)) == {
        "questions": ["4", "4", "", "", ""],
        "baseline": ["50%", "50.0% ± 49.0%", "", "", ""],
        "model": ["50%", "50.0% ± 49.0%", "100%", "2.00", "30"],
    }
    judged = {"perplexity": 9.0, "perplexity_standard_error": 0.5, "entropy": 3.0, "length": 8.0, "texts": 2}
    assert shown_rows(decoding_table.judged_table({"the real text": judged, "model": judged | speed}, "judge")) == {
        "the real text": ["", "", "9.0 ± 1.0", "3.00", "8.0"],
        "model": ["2.00", "30", "9.0 ± 1.0", "3.00", "8.0"],
    }


def test_only_a_model_with_a_draft_head_has_a_figure_at_one_pass_a_block():
    results = {"ar": base_result(bpb=bpb(1.0))}
    assert "one pass a block" not in comparison.make_table(results).text()
    results["block"] = base_result(bpb=bpb(1.1) | {"parallel": 1.25})
    assert "| exact bpb, one pass a block |  |  | 1.2500 |" in comparison.make_table(results).markdown()


def test_the_plot_of_speed_has_each_entropy_and_does_not_hide_unlike_batches():
    judged = {"perplexity": 9.0, "perplexity_standard_error": 0.5, "entropy": 3.0, "way": "default"}
    result = judged | {"tokens_a_pass": 2.0, "tokens_a_second": 30.0, "batch_size": 1}
    _, alike = html_report._decoding_plots({"a": [result]}, looks.in_order("ab"))
    assert ">default, entropy 3.00<" in alike.svg and "1 text(s) at once" in alike.svg
    _, unlike = html_report._decoding_plots({"a": [result], "b": [result | {"batch_size": 32}]}, looks.in_order("ab"))
    assert ">default, entropy 3.00, 32 at once" in unlike.svg
