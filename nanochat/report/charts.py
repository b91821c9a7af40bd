"""Plots as SVG text, which can stand in a page or be saved as a file.

matplotlib takes long to import, so that waits until a plot is made. pyplot is never imported, and a program's own
figures and settings are left as they were.
"""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from nanochat.report import dot_labels
from nanochat.report.dot_labels import DotLabel
from nanochat.report.looks import Look, Looks, in_order
from nanochat.report.table import printable

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

WIDTH = 4.4  # inches, as are all sizes here. Its text can still be read when a phone shrinks it.
HEIGHT = 3.2
LINE_CHARACTERS = 48  # of a title, or of a name in a legend
BOUND_NOTE = " (an upper bound)"  # after the name of a series
STYLE: dict[str, Any] = {
    "text.parse_math": False,  # a model's name may have dollar signs
    "svg.fonttype": "none",  # text is written as text, not as outlines
    "svg.hashsalt": "nanochat",  # the same data gives the same bytes
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 5),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "lines.markersize": 4,
    "legend.frameon": False,
}

Legend = list[tuple["Artist | tuple[Artist, ...]", str]]  # what was drawn, and its name


class Point(NamedTuple):
    x: float
    y: float
    # For a scatter plot:
    margin: float = 0.0  # of y, each way
    label: str = ""


class Interval(NamedTuple):
    value: float
    margin: float  # each way


class Series(NamedTuple):
    name: str
    dots: list[Point]  # what was measured
    line: list[Point]  # their mean, or a fit to them
    look: Look


class Plot(NamedTuple):
    name: str  # of the file that it is saved as
    svg: str

    @property
    def data_url(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg.encode()).decode()


def curves(title: str, x_label: str, y_label: str, series: dict[str, list[Point]], looks: Looks | None = None) -> str:
    """A line through the points of each named series."""
    looks = looks or in_order(series)
    with _new_axes(title, x_label, HEIGHT) as axes:
        legend: Legend = []
        for name, points in series.items():
            look = looks[name]
            xs = [point.x for point in points]
            ys = [point.y for point in points]
            [line] = axes.plot(xs, ys, marker=look.marker, linestyle=look.line_style, color=look.colour)
            legend.append((line, name))
        axes.set_ylabel(y_label)
        axes.set_xlim(left=0)
        return _to_svg(axes, legend)


def trends(title: str, x_label: str, y_label: str, series: list[Series]) -> str:
    """The dots and the line of each series, against a logarithmic x."""
    from matplotlib import ticker

    with _new_axes(title, x_label, HEIGHT) as axes:
        legend: Legend = []
        for each in series:
            look = each.look
            xs = [dot.x for dot in each.dots]
            ys = [dot.y for dot in each.dots]
            [dots] = axes.plot(xs, ys, look.marker, color=look.colour, alpha=0.6, mew=0, markersize=5)
            xs = [point.x for point in each.line]
            ys = [point.y for point in each.line]
            [line] = axes.plot(xs, ys, linestyle=look.line_style, color=look.colour)
            legend.append(((line, dots), each.name))
        axes.set_xscale("log")
        # The usual labels of this scale are mathematical text, which STYLE turns off.
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high / low < 500 else (1,)))
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}".replace("e+", "e"))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        axes.set_ylabel(y_label)
        return _to_svg(axes, legend)


def scatter(title: str, x_label: str, y_label: str, series: dict[str, list[Point]], looks: Looks) -> str:
    """Each point has its label beside it, and the legend names the series."""
    with _new_axes(title, x_label, HEIGHT) as axes:
        legend: Legend = []
        labels = []
        for name, all_points in series.items():
            look = looks[name]
            points = [point for point in all_points if math.isfinite(point.x) and math.isfinite(point.y)]
            xs = [point.x for point in points]
            ys = [point.y for point in points]
            axes.errorbar(xs, ys, yerr=[point.margin for point in points], fmt="none", color=look.colour)
            [dots] = axes.plot(xs, ys, look.marker, markersize=6, color=look.colour, clip_on=False)
            legend.append((dots, name))
            labels += [DotLabel(point.x, point.y, printable(point.label), look.colour) for point in points]
        axes.update_datalim([(0, 0)])  # so that the space beyond the last points is in proportion
        axes.margins(0.12)
        axes.set_ylabel(y_label)
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        dot_labels.draw(axes, labels)
        return _to_svg(axes, legend)


def intervals(title: str, x_label: str, series: dict[str, dict[str, Interval]], looks: Looks) -> str:
    """A forest plot: named rows from the top down, and in each row an interval for each series."""
    row_names = list(next(iter(series.values())))
    row_height = 0.16 + 0.09 * len(series)
    with _new_axes(title, x_label, height=0.8 + row_height * len(row_names)) as axes:
        axes.figure.subplots_adjust(left=0.35)  # the rows' names need the room
        axes.axvline(0, color="#555555", linewidth=1)
        legend: Legend = []
        for index, (name, rows) in enumerate(series.items()):
            offset = 0.6 * ((index + 0.5) / len(series) - 0.5)  # the series stand side by side within a row
            heights = [row + offset for row in range(len(row_names))]
            values = [rows[row_name].value for row_name in row_names]
            margins = [rows[row_name].margin for row_name in row_names]
            axes.errorbar(values, heights, xerr=margins, fmt="none", color=looks[name].colour)
            [dots] = axes.plot(values, heights, looks[name].marker, color=looks[name].colour)
            legend.append((dots, name))
        axes.set_yticks(range(len(row_names)), labels=[printable(row_name) for row_name in row_names])
        axes.set_ylim(len(row_names) - 0.5, -0.5)
        axes.grid(False, axis="y")
        return _to_svg(axes, legend)


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), LINE_CHARACTERS, break_on_hyphens=False)


@contextmanager
def _new_axes(title: str, x_label: str, height: float) -> Iterator["Axes"]:
    """Draw and save within this context, where STYLE holds in place of the user's own settings."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(STYLE, after_reset=True), warnings.catch_warnings():
        # matplotlib only measures the text. The viewer draws it, with fonts that may have more characters.
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        axes = Figure(figsize=(WIDTH, height)).add_subplot()
        axes.set_title(_wrapped(title))
        axes.set_xlabel(x_label)
        yield axes


def _to_svg(axes: "Axes", legend: Legend) -> str:
    """Add a legend under the axes, and return the <svg> element. It grows to fit long names."""
    figure = cast("Figure", axes.figure)
    axes_height = axes.get_position().height * figure.get_figheight()
    below_x_label = (0, -0.45 / axes_height)  # as fractions of the axes
    artists = [artist for artist, _ in legend]
    box = axes.legend(artists, [""] * len(legend), loc="upper left", bbox_to_anchor=below_x_label)
    # The names are set afterwards, because `axes.legend` may drop one that starts with an underscore.
    for text, (_, name) in zip(box.get_texts(), legend, strict=True):
        text.set_text(_wrapped(name))

    output = io.StringIO()
    metadata = {"Title": axes.get_title(), "Date": None, "Creator": None, "Format": None, "Type": None}
    figure.savefig(output, format="svg", bbox_inches="tight", metadata=metadata)
    document = output.getvalue()
    return document[document.index("<svg") :]  # an XML declaration and a doctype cannot stand in HTML
