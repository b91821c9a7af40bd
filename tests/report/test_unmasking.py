"""The figure of a decoding."""

from xml.etree import ElementTree

import pytest
from helpers import random_model
from PIL import Image

from nanochat.data.tokenizer import Tokenizer
from nanochat.engine import Engine
from nanochat.inference.sampling import SamplingParams
from nanochat.inference.sequence import MASK, Event, GenerationRequest, Update
from nanochat.report import unmasking
from nanochat.report.unmasking import Part, Piece, pieces_after, write_figure


def engine_of(name):
    return Engine("<b>", random_model(name, vocab_size=265, seq_len=32), Tokenizer.train(["a"], 265), is_chat=False)


def filled_from_the_right(template, text):
    """A part whose passes each fill the last mask with that byte of the text."""
    tokens = list(template)
    updates = [Update(0, [], list(tokens), 0, 0, None)]
    for position in reversed([index for index, token in enumerate(template) if token == MASK]):
        tokens[position] = text[position]
        updates.append(Update(0, [Event(position, text[position], 1.0)], list(tokens), 0, len(updates), None))
    return Part(GenerationRequest([], len(template), SamplingParams(), template=template), updates)


def test_each_token_has_the_pass_that_wrote_it_over_all_parts():
    first = filled_from_the_right([MASK, ord("b"), MASK], b"abc")._replace(after=" and")
    second = filled_from_the_right([MASK, MASK], "é".encode())
    engine = engine_of("diffusion")
    early = [Piece("So"), Piece("a", is_mask=True), Piece("b"), Piece("c", 1), Piece(" and")]
    assert pieces_after(1, engine, "So", [first, second]) == early
    last = [Piece("a", 2), Piece("b"), Piece("c", 1), Piece(" and"), Piece("", 4), Piece("é", 3)]
    assert pieces_after(4, engine, "", [first, second]) == last


def test_markup_stays_text_and_every_line_fits(tmp_path):
    text = b"</text><script>&amp;\x00\x1b\n" + b"x" * 200
    part = filled_from_the_right([MASK] * len(text), text)
    write_figure(tmp_path / "out.svg", engine_of("diffusion"), "\uffff" + "y" * 200, [part])
    svg = ElementTree.parse(tmp_path / "out.svg").getroot()
    assert {element.tag.partition("}")[2] for element in svg.iter()} == {"svg", "g", "rect", "text", "tspan"}
    assert "".join(svg.itertext()).endswith("�" + "y" * 200 + "</text><script>&amp;��↵" + "x" * 200)
    spans = [element for element in svg.iter() if element.tag.endswith("tspan")]
    assert max(int(span.get("x")) + len(span.text) * unmasking.CELL_WIDTH for span in spans) < int(svg.get("width"))


@pytest.mark.parametrize(
    ("name", "options"), [("ar", {}), ("diffusion", {"refine": 0.3}), ("block", {"mode": "speculative"})]
)
def test_a_gif_has_a_frame_for_every_pass(tmp_path, name, options):
    engine = engine_of(name)
    request = GenerationRequest([1, 2], 6, engine.sampling(**options))
    updates = list(engine.model.decode([request]))
    write_figure(tmp_path / "out.gif", engine, "Hi", [Part(request, updates)])
    with Image.open(tmp_path / "out.gif") as image:
        assert image.n_frames == 1 + updates[-1].passes
