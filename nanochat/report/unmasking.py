"""A decoding as a figure: each token is coloured by the pass that wrote it, and masks are grey.

An SVG shows a few of the passes, one under another. A GIF plays them. Both draw the same boxes, on a grid of
monospaced cells.
"""

import argparse
import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from rich.cells import cell_len, chop_cells

from nanochat.common.files import atomic, write_text
from nanochat.engine import Engine
from nanochat.inference.sequence import MASK, GenerationRequest, Update
from nanochat.report.table import printable

SUFFIXES = (".svg", ".gif")
COLUMNS = 92
FONT_SIZE = 15  # pixels, as are the next three
CELL_WIDTH = 9  # monospaced fonts are 0.6 em wide
LINE_HEIGHT = 22
MARGIN = 14
SVG_PASSES = 5
GIF_PASSES = 100  # a longer decoding skips some
GIF_SECONDS = 6
LAST_FRAME_SECONDS = 3
LEGEND_CELLS = 24

INK = "#1a1a1a"
FAINT_INK = "#777777"  # for captions, and for a draft
PAPER = "#ffffff"
MASK_FILL = "#d4d4d4"
PASS_FILLS = np.array([(158, 202, 240), (178, 226, 190), (252, 232, 140), (250, 178, 130)])  # first to last


class Piece(NamedTuple):
    """A token, or a word of the given text."""

    text: str  # for a mask, that of the token which ends up there, so that the lines stay put
    written_in: int | None = None  # the pass. It is None for given text, for a mask and for a draft.
    is_mask: bool = False
    is_draft: bool = False


class Box(NamedTuple):
    line: int
    column: int
    text: str
    fill: str | None = None
    ink: str | None = INK  # None if the text only gives the box its width


class Part(NamedTuple):
    """One request of a decoding. A text with several gaps may take several, one after another."""

    request: GenerationRequest
    updates: Sequence[Update]  # all of them
    after: str = ""  # given text that follows its response


def figure_path(text: str) -> Path:
    """The type of --figure."""
    if Path(text).suffix.lower() not in SUFFIXES:
        raise argparse.ArgumentTypeError(f"expected a file that ends in .svg or .gif, got {text!r}")
    return Path(text)


def write_figure(path: Path, engine: Engine, lead: str, parts: Sequence[Part]) -> None:
    """`lead` is the given text before the first response."""
    if path.suffix.lower() == ".gif":
        heading, panels = _draw(engine, lead, parts, GIF_PASSES)
        _write_gif(path, [_stack([heading, panel]) for panel in panels])
    else:
        write_text(path, svg_figure(engine, lead, parts))


def svg_figure(engine: Engine, lead: str, parts: Sequence[Part]) -> str:
    heading, panels = _draw(engine, lead, parts, SVG_PASSES)
    return _svg(_stack([heading, *panels]))


def _draw(engine: Engine, lead: str, parts: Sequence[Part], most_panels: int) -> tuple[list[Box], list[list[Box]]]:
    """The heading, and a panel for each of some evenly spaced passes."""
    n_passes = sum(part.updates[-1].passes for part in parts)
    shown = np.unique(np.linspace(0, n_passes, most_panels).round()).astype(int)
    panels = []
    for passes in shown.tolist():
        caption = Box(0, 0, f"Pass {passes} of {n_passes}", ink=FAINT_INK)
        panels.append([caption, *_lay_out(pieces_after(passes, engine, lead, parts), n_passes)])
    return _heading(f"{engine.name}: {engine.model.objective.title}", n_passes), panels


# From updates to pieces of text


def pieces_after(passes: int, engine: Engine, lead: str, parts: Sequence[Part]) -> list[Piece]:
    """The whole text as it stood after so many passes."""
    pieces = _words(lead)
    earlier_passes = 0
    for part in parts:
        reached = [update for update in part.updates if earlier_passes + update.passes <= passes]
        if reached:
            pieces += _response(engine, part, reached, earlier_passes)
        pieces += _words(part.after)
        earlier_passes += part.updates[-1].passes
    return pieces


def _words(text: str) -> list[Piece]:
    return [Piece(word) for word in re.findall(r"\s*\S+|\s+", text)]


def _response(engine: Engine, part: Part, reached: list[Update], earlier_passes: int) -> list[Piece]:
    """As the last of the updates that were reached has it."""
    now = reached[-1]
    written_in = {event.position: earlier_passes + update.passes for update in reached for event in update.events}
    template = part.request.template
    final_texts = dict(enumerate(_token_texts(engine, part.updates[-1].tokens)))
    pieces = []
    for position, text in enumerate(_token_texts(engine, now.tokens)):
        if now.tokens[position] == MASK:
            pieces.append(Piece(final_texts.get(position, "  "), is_mask=True))
        elif position >= len(now.tokens) - now.drafted:
            pieces.append(Piece(text, is_draft=True))
        elif template and template[position] != MASK:
            pieces.append(Piece(text))
        else:
            pieces.append(Piece(text, written_in.get(position, earlier_passes + now.passes)))
    return pieces


def _token_texts(engine: Engine, tokens: list[int]) -> list[str]:
    """A character whose bytes lie in several tokens goes to the last of them."""
    utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
    pieces = engine.pieces(tokens)
    texts = []
    for position, piece in enumerate(pieces):
        ends_here = position + 1 == len(pieces) or pieces[position + 1] is None
        texts.append(utf8.decode(piece or b"", final=ends_here))
    return texts


# From pieces to boxes


def _lay_out(pieces: list[Piece], n_passes: int) -> list[Box]:
    """From line 1 on. A line breaks between words, unless one word is longer than a line."""
    boxes = []
    line = 1
    column = 0
    for word in _group_by_word(pieces):
        if column and column + sum(cell_len(piece.text) for piece in word) > COLUMNS:
            line += 1
            column = 0
        for piece in word:
            for text in _fragments(piece.text):
                if column + cell_len(text) > COLUMNS:
                    line += 1
                    column = 0
                boxes.append(_box(piece, line, column, text.replace("\n", "↵"), n_passes))
                column += cell_len(text)
                if text.endswith("\n"):
                    line += 1
                    column = 0
    return boxes


def _group_by_word(pieces: list[Piece]) -> list[list[Piece]]:
    words: list[list[Piece]] = []
    for piece in pieces:
        if not words or piece.text[:1].isspace():
            words.append([])
        words[-1].append(piece)
    return words


def _fragments(text: str) -> Iterator[str]:
    """Parts that fit a line and can be drawn. A line break ends the part that it is in."""
    for content, line_break in re.findall(r"([^\n]*)(\n?)", text):
        parts = chop_cells(_drawable(content), COLUMNS - 1) or [""]
        parts[-1] += line_break
        yield from filter(None, parts)


def _drawable(text: str) -> str:
    """Without control characters, and without the others that XML forbids."""
    return re.sub("[\ud800-\udfff\ufffe\uffff]", "�", printable(text))


def _box(piece: Piece, line: int, column: int, text: str, n_passes: int) -> Box:
    if piece.is_mask:
        return Box(line, column, text, MASK_FILL, ink=None)
    if piece.written_in is None:
        return Box(line, column, text, ink=FAINT_INK if piece.is_draft else INK)
    return Box(line, column, text, _fill((piece.written_in - 1) / max(1, n_passes - 1)))


def _fill(fraction: float) -> str:
    """Of the way from the first pass to the last."""
    stops = np.linspace(0, 1, len(PASS_FILLS))
    channels = [round(np.interp(fraction, stops, channel)) for channel in PASS_FILLS.T]
    return "#" + bytes(channels).hex()


def _heading(title: str, n_passes: int) -> list[Box]:
    """The title, and under it the key to the colours."""
    boxes = [Box(0, 0, chop_cells(_drawable(title), COLUMNS)[0])]
    key = [("    ", MASK_FILL), (" masked    written in pass 1 ", None)]
    key += [("  ", _fill(fraction)) for fraction in np.linspace(0, 1, LEGEND_CELLS // 2)]
    key.append((f" {n_passes}", None))
    column = 0
    for text, fill in key:
        boxes.append(Box(1, column, text, fill, ink=None if fill else FAINT_INK))
        column += len(text)
    return boxes


def _stack(panels: list[list[Box]]) -> list[Box]:
    """One under another, with a blank line between."""
    boxes: list[Box] = []
    for panel in panels:
        first_line = boxes[-1].line + 2 if boxes else 0
        boxes += [box._replace(line=first_line + box.line) for box in panel]
    return boxes


# From boxes to files


class Rectangle(NamedTuple):
    """In pixels. A gap of one on the right sets each token off from the next."""

    x: int
    y: int
    width: int
    height: int

    @classmethod
    def of(cls, box: Box) -> "Rectangle":
        width = max(1, cell_len(box.text)) * CELL_WIDTH - 1
        return cls(MARGIN + box.column * CELL_WIDTH, MARGIN + box.line * LINE_HEIGHT, width, LINE_HEIGHT - 2)

    @property
    def baseline(self) -> int:
        return self.y + FONT_SIZE


def _page_size(last_line: int) -> tuple[int, int]:
    return 2 * MARGIN + (COLUMNS + 1) * CELL_WIDTH, 2 * MARGIN + (last_line + 1) * LINE_HEIGHT


def _svg(boxes: list[Box]) -> str:
    """ElementTree escapes the text, so whatever a model writes stays text."""
    width, height = _page_size(boxes[-1].line)
    size = {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    svg = Element("svg", size, xmlns="http://www.w3.org/2000/svg")
    SubElement(svg, "rect", width="100%", height="100%", fill=PAPER)
    fills = SubElement(svg, "g")
    font = {"font-family": "DejaVu Sans Mono, Menlo, Consolas, monospace", "font-size": str(FONT_SIZE)}
    text = SubElement(svg, "text", font | {"xml:space": "preserve"})
    for box in boxes:
        place = Rectangle.of(box)
        if box.fill:
            SubElement(fills, "rect", {name: str(value) for name, value in place._asdict().items()}, fill=box.fill)
        if box.ink:
            SubElement(text, "tspan", x=str(place.x), y=str(place.baseline), fill=box.ink).text = box.text
    return tostring(svg, encoding="unicode") + "\n"


def _write_gif(path: Path, frames: list[list[Box]]) -> None:
    """A looping animation that rests on its last frame. Its font is the monospaced one that matplotlib ships."""
    import matplotlib  # here, because only a GIF needs these
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSansMono.ttf"), FONT_SIZE)
    size = _page_size(max(boxes[-1].line for boxes in frames))
    images = []
    for boxes in frames:
        image = Image.new("RGB", size, PAPER)
        draw = ImageDraw.Draw(image)
        for box in boxes:
            place = Rectangle.of(box)
            if box.fill:
                draw.rectangle((place.x, place.y, place.x + place.width - 1, place.y + place.height - 1), box.fill)
            if box.ink:
                draw.text((place.x, place.baseline), box.text, box.ink, font, anchor="ls")
        images.append(image.quantize(method=Image.Quantize.FASTOCTREE))
    frame_seconds = min(0.5, GIF_SECONDS / len(frames))
    milliseconds = [1000 * frame_seconds] * (len(frames) - 1) + [1000 * LAST_FRAME_SECONDS]
    with atomic(path) as temporary:
        images[0].save(temporary, "GIF", save_all=True, append_images=images[1:], duration=milliseconds, loop=0)
