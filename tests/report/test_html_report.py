"""The HTML report, as `compare` writes it."""

import base64
import json
import re
from xml.etree import ElementTree

from helpers import QUICK_EVAL

from nanochat.checkpoint import catalog
from scripts import chat_eval, compare, decode_eval

HEADINGS = [
    "The models",
    "Which model won",
    "What diffusion gained in passes",
    "What the terms mean",
    "Validation during training",
    "The table",
    "Chat",
    "Quality against forward passes",
    "Samples, at temperature 0",
    "To repeat this",
]
SVG_LINK = "data:image/svg+xml;base64,"


def test_the_report_has_every_part_and_keeps_text_as_text(chatty):
    catalog.find("diffusion-d2").amend(user_config={"sample_prompts": ["<script>"]})
    folder = (chatty / "base_checkpoints" / "d2").rename(chatty / "base_checkpoints" / "<b>")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 4, "val/bpb": 2.5, "total_training_flops": 1e9}) + "\n")
    questions = chatty / "chat" / "tuning.jsonl"
    questions.write_text("".join(questions.read_text().splitlines(keepends=True)[:3]))
    chat_eval.main(["-g", "block-d2", f"--data={questions}", "-m", "3"])
    ways = ["--ways", "mode=causal", "steps=2"]
    decode_eval.main(["block-d2", "-i", "sft", f"--questions={questions}", "-m", "3", *ways])

    compare.main(["<b>", "diffusion-d2", "block-d2", *QUICK_EVAL])
    [path] = (chatty / "base_eval").glob("*.html")
    page = path.read_text()
    assert re.findall("<h2>(.*?)</h2>", page) == HEADINGS
    assert "<strong>&lt;b&gt;</strong>: autoregressive (AR), a base model" in page
    assert "<strong>sft/block-d2</strong>: block diffusion, a chat model" in page
    assert "With steps=2, sft/block-d2 wrote" in page or "With mode=causal, sft/block-d2 wrote" in page
    assert "Bits per byte (bpb) is" in page
    assert str(chatty) not in page
    assert "<script" not in page and "&lt;script&gt;" in page
    assert "<b>" not in page

    # It loads nothing: a reference is either to a part of the page or a plot's own link.
    assert "src=" not in page
    assert all(target.startswith("#") for target in re.findall(r"url\((.*?)\)", page))
    links = [target for target in re.findall(r'href="(.*?)"', page) if not target.startswith("#")]
    assert len(links) == 5
    for link in links:
        assert link.startswith(SVG_LINK)
        svg = base64.b64decode(link.removeprefix(SVG_LINK))
        assert ElementTree.fromstring(svg).tag.endswith("svg")
