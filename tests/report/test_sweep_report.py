"""What the report of a sweep says about made-up runs."""

import re
from dataclasses import replace

import numpy as np
import pytest

from nanochat.evals.bpb import PositionBits
from nanochat.report import epochs
from nanochat.report.charts import Point
from nanochat.report.epochs import EpochCurve
from nanochat.report.repeat import Instructions
from nanochat.report.study import GridCell, ScoredRun, Study
from nanochat.report.sweep_report import SweepReport
from nanochat.report.validations import Validation

BUDGETS = (1e12, 4e12, 16e12)
SETUP = dict.fromkeys(["command", "hardware", "dtype", "torch", "commit"], "")


def scored_run(method, seed, bpb, flops=1e12, budget="", rows="same", item_noise=0.0, curve=()):
    bits = bpb + item_noise * np.array([-1, 1] * 50)
    figures = {"chain": bpb, "val": bpb, "is_bound": method != "ar", "rows": rows, "tokens": 1, "chain_positions": 100}
    return ScoredRun(
        tag=f"{method}-{flops}-{seed}",
        cell=GridCell(method, budget, reference="ar"),
        seed=seed,
        steps=10,
        flops=flops,
        result={
            "objective": "ar" if method == "ar" else "diffusion",
            "step": 10,
            "bpb": figures,
            "core": {"name": "CORE", "score": 3 - bpb},
        },
        positions=PositionBits(bits.tolist(), [1] * 100),
        validations=[Validation(0, 0, epoch, figure) for epoch, figure in enumerate(curve, 1)],
        epochs=len(curve),
        unique_tokens=1000 if curve else None,
    )


def report_of(runs):
    return SweepReport.of("test", Study.of(runs), failures=[])


def verdict_on(ar, other, **options):
    runs = [scored_run("ar", seed, bpb) for seed, bpb in enumerate(ar)]
    runs += [scored_run("new", seed, bpb, **options) for seed, bpb in enumerate(other)]
    return " ".join(report_of(runs).findings.get("Which method won", []))


def series(method, multiplier, seeds=(1, 2)):
    losses = {flops: 1.5 + (flops / multiplier / 1e12) ** -0.3 for flops in BUDGETS}
    return [
        scored_run(method, seed, loss + 0.001 * seed, flops, budget=f"target-flops={flops:g}")
        for flops, loss in losses.items()
        for seed in seeds
    ]


def test_a_verdict_rests_on_the_seeds_and_the_items():
    assert "new is ahead of ar by 0.1000" in verdict_on([2.0, 2.001], [1.9, 1.901])
    assert "cannot be told apart" in verdict_on([2.0, 2.1], [1.9, 2.0])
    assert "cannot be told apart" in verdict_on([2.0, 2.001], [1.9, 1.901], item_noise=1)
    assert "one seed of new, so it ranks these models, not their methods" in verdict_on([2.0, 2.001], [1.9])
    assert verdict_on([2.0], [1.0], rows="of another context") == ""


def test_the_report_has_each_multiplier_and_says_how_far_to_trust_it():
    report = report_of(series("ar", 1) + series("near", 3) + series("far", 20) + series("alone", 3, seeds=[1]))
    near, near_bound, far, _, alone, _ = report.findings["Compute multipliers"]
    assert re.search(r"near needs 3.00 times the FLOPs of ar .*interval: 2.9\d to 3.0\d", near)
    assert "extrapolation" not in near and "upper bound" in near_bound
    assert "far needs 20 times" in far and "an extrapolation" in far and "ar is better than that" in far
    assert "one seed, so no interval" in alone
    assert len(report.table.rows) == 12
    assert max(map(len, report.table.text().splitlines())) <= 120
    assert [plot.name for plot in report.plots] == ["bpb-flops", "val-bpb-flops", "core-flops"]
    assert report.html(SETUP, Instructions("", {}, [])).count("<svg") == 3


def test_a_seed_that_lacks_a_budget_has_no_curve():
    study = Study.of(series("ar", 1) + series("new", 3)[:-1])
    [sentence, _] = SweepReport.of("test", study, ["gone"]).findings["Compute multipliers"]
    assert "one seed, so no interval" in sentence


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ([3.0, 2.7, 2.5, 2.4], "cross at about 3.33 epochs. At 4 epochs b is lower by 0.200"),
        ([3.0, 2.9, 2.8, 2.7, 1.0], "do not cross between 1 and 4 epochs. At 4 epochs a is lower by 0.100"),
        ([2.4, 2.4, 2.3, 2.7], "cross 3 times, last at about 3.5 epochs"),
        ([2.5, 2.3, 2.4, 2.6], "are the same"),
    ],
)
def test_where_two_curves_cross(other, expected):
    def curve(name, figures):
        return EpochCurve(name, [[Point(*pair) for pair in enumerate(figures, 1)]])

    assert expected in epochs.crossing(curve("a", [2.5, 2.3, 2.4, 2.6]), curve("b", other))


def test_a_crossing_with_an_overfitted_curve_is_not_called_a_win():
    ar = scored_run("ar", 1, 2.3, curve=[2.5, 2.3, 2.4, 2.6])
    report = report_of([ar, scored_run("diffusion", 1, 2.4, curve=[3.0, 2.7, 2.5, 2.4])])
    [paragraph] = report.findings["Limited data"]
    assert "The lowest point of ar is 2.300, at 2 epochs. diffusion never gets below that" in paragraph
    assert "one seed" in paragraph and "upper bound" in paragraph
    assert [plot.name for plot in report.plots] == ["bpb-epochs-1000"]


def test_runs_of_several_lengths_are_compared_at_their_ends_and_each_method_at_its_best():
    def run(method, epochs, bpb):
        return scored_run(method, 1, bpb, 1e12 * epochs, f"num-epochs={epochs}", curve=[9] * (epochs - 1) + [bpb])

    ar = [run("ar", 2, 2.5), run("ar", 4, 2.3), run("ar", 8, 2.7)]
    findings = report_of([*ar, run("diffusion", 4, 2.7), run("diffusion", 8, 2.6), run("diffusion", 32, 2.4)]).findings
    assert "ar num-epochs=4 is ahead of diffusion num-epochs=32 by 0.1000" in findings["Which method won"][0]
    assert "ar and diffusion cross at about 7.2 epochs" in findings["Limited data"][0]
    early = replace(ar[2], validations=[Validation(0, 0, 3, 2.1), Validation(0, 0, 8, 2.7)])
    [paragraph] = report_of([*ar[:2], early, run("diffusion", 4, 2.7), run("diffusion", 8, 2.2)]).findings[
        "Limited data"
    ]
    assert "is 2.100, at 3 epochs. diffusion num-epochs=8 never gets below" in paragraph
    assert "has no multiplier" in findings["Compute multipliers"][0]
