"""A label beside each dot of a scatter plot, placed where it covers no dot and no other label."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FONT_SIZE = 8  # points, as are the next three
GAP = 7  # between a dot and its label
LINE_HEIGHT = 11
DOT_RADIUS = 4
MOST_LINES_AWAY = 16


class DotLabel(NamedTuple):
    x: float
    y: float
    text: str
    colour: str  # of the line that leads to it


def draw(axes: "Axes", labels: list[DotLabel]) -> None:
    """Call it once the limits of the axes are final. Each label takes the nearest free place, to the right or left."""
    from matplotlib.transforms import Bbox

    pixels = axes.figure.dpi / 72  # a point
    centres = [axes.transData.transform((label.x, label.y)) for label in labels]
    taken = [Bbox([centre, centre]).padded(DOT_RADIUS * pixels) for centre in centres]
    frame = axes.get_window_extent()
    for label, (x, y) in zip(labels, centres, strict=True):
        text = axes.annotate(label.text, (label.x, label.y), (0, 0), textcoords="offset points", fontsize=FONT_SIZE)
        width = text.get_window_extent().width / pixels
        text.remove()

        places = {}  # from the offset of the label's left end, in points, to its box
        for lines in sorted(range(-MOST_LINES_AWAY, MOST_LINES_AWAY + 1), key=abs):
            for left in (GAP, -GAP - width):
                up = lines * LINE_HEIGHT
                corner = (x + left * pixels, y + (up - 0.45 * LINE_HEIGHT) * pixels)
                places[left, up] = Bbox.from_bounds(*corner, width * pixels, 0.9 * LINE_HEIGHT * pixels)

        inside = [offset for offset, box in places.items() if all(frame.contains(*each) for each in box.get_points())]
        left, up = min(inside or places, key=lambda offset: places[offset].count_overlaps(taken))
        taken.append(places[left, up].padded(DOT_RADIUS * pixels, 0))
        _annotate(axes, label, on_the_right=left > 0, up=up)


def _annotate(axes: "Axes", label: DotLabel, on_the_right: bool, up: float) -> None:
    line = {"arrowstyle": "-", "color": label.colour, "linewidth": 0.6, "shrinkA": 0, "shrinkB": 2, "patchA": None}
    line["relpos"] = (0 if on_the_right else 1, 0.5)  # it starts at the label's near end
    axes.annotate(
        label.text,
        (label.x, label.y),
        (GAP if on_the_right else -GAP, up),
        textcoords="offset points",
        fontsize=FONT_SIZE,
        ha="left" if on_the_right else "right",
        va="center",
        arrowprops=line,
    )
