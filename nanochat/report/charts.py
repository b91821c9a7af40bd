"""Plots as SVG text, which can stand in a page or be saved as a file.

matplotlib takes long to import, so that waits until a plot is made. pyplot is never imported, and a program's own
figures and settings are left as they were.
"""

import base64
import io
import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from nanochat.report.table import printable

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

WIDTH = 5.6  # inches, as are all sizes here
HEIGHT = 3.4
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's palette
LINE_STYLES = ("-", "--", ":", "-.")  # for when the colours run out
BOUND_NOTE = " (an upper bound)"  # after the name of a series
MARKERS = "os^Dv<>PX*"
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

Legend = list[tuple["Artist", str]]  # what was drawn, and its name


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


class Plot(NamedTuple):
    name: str  # of the file that it is saved as
    svg: str

    @property
    def data_url(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg.encode()).decode()


def curves(title: str, x_label: str, y_label: str, series: dict[str, list[Point]]) -> str:
    """A line through the points of each named series."""
    with _new_axes(title, x_label, HEIGHT) as axes:
        legend: Legend = []
        for index, (name, points) in enumerate(series.items()):
            xs = [point.x for point in points]
            ys = [point.y for point in points]
            [line] = axes.plot(xs, ys, marker="o", color=_colour(index))
            legend.append((line, name))
        axes.set_ylabel(y_label)
        axes.set_xlim(left=0)
        return _to_svg(axes, legend)


def trends(title: str, x_label: str, y_label: str, series: list[Series]) -> str:
    """The dots and the line of each series, against a logarithmic x."""
    from matplotlib import ticker

    with _new_axes(title, x_label, HEIGHT) as axes:
        legend: Legend = []
        for index, each in enumerate(series):
            colour = _colour(index)
            style = LINE_STYLES[index // len(COLOURS) % len(LINE_STYLES)]
            axes.plot([dot.x for dot in each.dots], [dot.y for dot in each.dots], "o", color=colour, alpha=0.5, mew=0)
            xs = [point.x for point in each.line]
            ys = [point.y for point in each.line]
            [line] = axes.plot(xs, ys, linestyle=style, color=colour)
            legend.append((line, each.name))
        axes.set_xscale("log")
        # The usual labels of this scale are mathematical text, which STYLE turns off.
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high / low < 500 else (1,)))
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}".replace("e+", "e"))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        axes.set_ylabel(y_label)
        return _to_svg(axes, legend)


def scatter(title: str, x_label: str, y_label: str, series: dict[str, list[Point]]) -> str:
    """A colour for each named series, and a shape for each of its points, which the legend names by its label."""
    with _new_axes(title, x_label, HEIGHT) as axes:
        legend: Legend = []
        for index, (name, points) in enumerate(series.items()):
            for point, marker in zip(points, itertools.cycle(MARKERS)):
                colour = _colour(index)
                axes.errorbar(point.x, point.y, yerr=point.margin, fmt="none", color=colour)
                [dot] = axes.plot(point.x, point.y, marker, markersize=6, color=colour, clip_on=False)
                legend.append((dot, f"{name}, {point.label}"))
        axes.update_datalim([(0, 0)])  # so that the space beyond the last points is in proportion
        axes.set_ylabel(y_label)
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        return _to_svg(axes, legend)


def intervals(title: str, x_label: str, series: dict[str, dict[str, Interval]]) -> str:
    """A forest plot: named rows from the top down, and in each row an interval for each series."""
    row_names = list(next(iter(series.values())))
    row_height = 0.16 + 0.09 * len(series)
    with _new_axes(title, x_label, height=0.8 + row_height * len(row_names)) as axes:
        axes.axvline(0, color="#555555", linewidth=1)
        legend: Legend = []
        for index, (name, rows) in enumerate(series.items()):
            offset = 0.6 * ((index + 0.5) / len(series) - 0.5)  # the series stand side by side within a row
            heights = [row + offset for row in range(len(row_names))]
            values = [rows[row_name].value for row_name in row_names]
            margins = [rows[row_name].margin for row_name in row_names]
            axes.errorbar(values, heights, xerr=margins, fmt="none", color=_colour(index))
            [dots] = axes.plot(values, heights, "o", color=_colour(index))
            legend.append((dots, name))
        axes.set_yticks(range(len(row_names)), labels=[printable(row_name) for row_name in row_names])
        axes.set_ylim(len(row_names) - 0.5, -0.5)
        axes.grid(False, axis="y")
        return _to_svg(axes, legend)


def _colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


@contextmanager
def _new_axes(title: str, x_label: str, height: float) -> Iterator["Axes"]:
    """Draw and save within this context, where STYLE holds in place of the user's own settings."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(STYLE, after_reset=True), warnings.catch_warnings():
        # matplotlib only measures the text. The viewer draws it, with fonts that may have more characters.
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        axes = Figure(figsize=(WIDTH, height)).add_subplot()
        axes.set_title(printable(title))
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
        text.set_text(printable(name))

    output = io.StringIO()
    metadata = {"Title": axes.get_title(), "Date": None, "Creator": None, "Format": None, "Type": None}
    figure.savefig(output, format="svg", bbox_inches="tight", metadata=metadata)
    document = output.getvalue()
    return document[document.index("<svg") :]  # an XML declaration and a doctype cannot stand in HTML
