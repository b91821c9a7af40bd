"""The plots."""

from xml.etree import ElementTree

import matplotlib
import pytest
from helpers import python

from nanochat.report import charts, looks
from nanochat.report.charts import Interval, Point

NAME = r"_$\frac{$ <b>&模型" + "\x1b"
SHOWN = r"_$\frac{$ <b>&模型�"


def texts_of(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


@pytest.mark.filterwarnings("error::UserWarning")
def test_names_stay_text():
    points = {NAME: [Point(1, 2, 0.1, NAME)]}
    assert texts_of(charts.curves(NAME, "x", "y", points)).count(SHOWN) == 2  # the title and the legend
    look = looks.in_order(points)
    assert texts_of(charts.scatter(NAME, "x", "y", points, look)).count(SHOWN) == 3  # and the dot
    assert texts_of(charts.intervals(NAME, "x", {NAME: {NAME: Interval(0, 1)}}, look)).count(SHOWN) == 3  # and the row


def test_a_diverged_run_and_an_empty_series_are_still_plotted():
    series = {"diverged": [Point(1, 2), Point(2, float("nan")), Point(3, float("inf"))], "empty": []}
    assert {"diverged", "empty"} <= set(texts_of(charts.curves("title", "x", "y", series)))
    assert "title" in texts_of(charts.scatter("title", "x", "y", series, looks.in_order(series)))


def test_the_users_settings_neither_change_a_plot_nor_are_changed():
    series = {"a": [Point(1, 2), Point(2, 1)]}
    expected = charts.curves("title", "x", "y", series)
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        assert charts.curves("title", "x", "y", series) == expected
        assert matplotlib.rcParams["font.size"] == 30


def test_matplotlib_is_imported_only_for_a_plot_and_pyplot_never():
    program = """
import sys
from nanochat.report import charts
assert "matplotlib" not in sys.modules
charts.curves("title", "x", "y", {"a": [charts.Point(1, 2)]})
assert "matplotlib.pyplot" not in sys.modules
"""
    python("-c", program)
