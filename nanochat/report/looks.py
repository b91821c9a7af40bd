"""How each model is drawn. A report chooses once, so that a model looks the same in all its charts."""

import colorsys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"),  # Okabe and Ito's palette
    *("#882255", "#999933", "#332288", "#888888", "#117733"),  # from Paul Tol's, and a grey
)
# No eye tells many colours apart, so the shape and the line differ too.
MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "*": "★", "P": "✚", "X": "✖"}  # matplotlib's, and as text
LINE_STYLES = ("-", "--", ":", "-.")
SOLID_LINES = 7
GOLDEN_RATIO = 0.618  # steps of this size round the colour wheel never come back to a hue


class Look(NamedTuple):
    number: int  # of the model in its report
    variant: int = 0  # tells apart several series of one model, which share its colour

    @property
    def colour(self) -> str:
        if self.number < len(COLOURS):
            return COLOURS[self.number]
        channels = colorsys.hls_to_rgb(self.number * GOLDEN_RATIO % 1, 0.42, 0.75)
        return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)

    @property
    def marker(self) -> str:
        return list(MARKERS)[(self.number + self.variant) % len(MARKERS)]

    @property
    def symbol(self) -> str:
        return MARKERS[self.marker]

    @property
    def line_style(self) -> str:
        return LINE_STYLES[(self.number // SOLID_LINES + self.variant) % len(LINE_STYLES)]


Looks = Mapping[str, Look]  # by the name of a model or of a series


def in_order(names: Iterable[str]) -> dict[str, Look]:
    return {name: Look(number) for number, name in enumerate(names)}
