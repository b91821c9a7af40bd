"""The fit, the compute multiplier and their intervals, on made-up curves whose multiplier is known."""

import numpy as np
import pytest
from pytest import approx

from nanochat.report import scaling, spread
from nanochat.report.scaling import Observation

BUDGETS = np.array([1e12, 4e12, 16e12])
TRIALS = 600  # so that a coverage of 95% is measured to about 1 point


def true_loss(flops):
    return 1.5 + 1.2 * (flops / 1e12) ** -0.3


def curve_through(losses, budgets=BUDGETS):
    return scaling.fit([Observation(*pair) for pair in zip(budgets, losses, strict=True)])


def exact_curve(multiplier):
    return curve_through(true_loss(BUDGETS / multiplier))


@pytest.mark.parametrize(("degrees", "tabulated"), [(1, 12.706), (2, 4.303), (5, 2.571), (30, 2.042), (1000, 1.962)])
def test_t_quantiles_are_the_tabulated_ones(degrees, tabulated):
    assert spread.t_95(degrees) == approx(tabulated, abs=1e-3)


def test_the_interval_is_welchs_widened_by_that_of_the_items():
    first = [1.0, 2.0, 4.0]
    other = [5.0, 5.5]
    assert spread.difference(first, other) == approx((2.9167, 3.4844), abs=1e-4)  # by scipy's ttest_ind
    assert spread.difference([1, 1], [2, 2], item_margin=0.3) == (1, 0.3)


def test_a_fit_recovers_the_curve():
    budgets = np.geomspace(1e12, 1e14, 5)
    curve = curve_through(true_loss(budgets), budgets)
    assert (curve.offset, curve.exponent) == approx((1.5, 0.3), abs=0.01)
    assert curve.loss(3e12) == approx(true_loss(3e12), abs=1e-3)


@pytest.mark.parametrize("true_multiplier", [0.25, 1, 1.3, 5, 14])
def test_the_multiplier_is_recovered(true_multiplier):
    found = scaling.multiplier([exact_curve(1)], [exact_curve(true_multiplier)])
    assert found["value"] == approx(true_multiplier, rel=0.005)
    assert found["interval"] is None
    assert not found["extrapolated"]


@pytest.mark.parametrize("true_multiplier", [20, 1 / 20])
def test_a_multiplier_beyond_the_span_of_the_budgets_is_an_extrapolation(true_multiplier):
    found = scaling.multiplier([exact_curve(1)], [exact_curve(true_multiplier)])
    assert found["extrapolated"]
    assert found["value"] == approx(true_multiplier, rel=0.02)


def test_a_curve_that_gets_steeper_and_one_of_two_points_pass_through_their_points():
    steeper = curve_through([3.0, 2.9, 2.6])
    assert [steeper.loss(flops) for flops in BUDGETS] == approx([3.0, 2.9, 2.6], abs=1e-3)
    assert np.isfinite(steeper.log_flops_for(5.0))
    line = curve_through([3.0, 2.0], BUDGETS[::2])
    assert line.loss(4e12) == approx(2.5, abs=1e-3)


@pytest.mark.parametrize("losses", [[2.0, 2.1, 2.3], [2.0, 2.0, 2.0]])
def test_a_curve_that_does_not_fall_has_no_multiplier(losses):
    assert scaling.multiplier([exact_curve(1)], [curve_through(losses)]) is None


def test_the_choice_of_items_widens_the_interval_by_the_slope():
    found = scaling.multiplier([exact_curve(1)] * 2, [exact_curve(4)] * 2, item_margin=0.02)
    slope = 0.3 * (true_loss(4e12) - 1.5)
    assert np.log(found["interval"]) == approx(np.log(4) + np.array([-1, 1]) * 0.02 / slope, abs=2e-3)


def coverage(n_seeds, own_noise, shared_noise, trials=TRIALS):
    """`own_noise` is each budget's. A seed's `shared_noise` is the same at all budgets."""
    rng = np.random.default_rng(0)

    def curves(multiplier):
        noise = rng.normal(size=(n_seeds, 3)) * own_noise + rng.normal(size=(n_seeds, 1)) * shared_noise
        return [curve_through(losses) for losses in true_loss(BUDGETS / multiplier) + noise]

    intervals = [scaling.multiplier(curves(1), curves(5))["interval"] for _ in range(trials)]
    return np.mean([low <= 5 <= high for low, high in intervals])


@pytest.mark.parametrize(
    ("n_seeds", "own_noise", "shared_noise"), [(2, 0.01, 0), (3, 0.003, 0.01), (5, [0.03, 0.015, 0.007], 0)]
)
def test_the_interval_covers_the_multiplier_about_95_times_in_100(n_seeds, own_noise, shared_noise):
    highest = 0.99 if n_seeds == 2 else 0.98  # Welch's interval is known to be cautious on the smallest samples
    assert 0.93 <= coverage(n_seeds, own_noise, shared_noise) <= highest
