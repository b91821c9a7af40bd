"""A report says what its models are and what diffusion gained, and its charts can be read."""

import itertools
import re
from types import SimpleNamespace

from matplotlib.figure import Figure
from matplotlib.text import Text

from nanochat.report import dot_labels, html_report, looks, passes
from nanochat.report.dot_labels import DotLabel


def decoded(way, tokens_a_pass, accuracy, batch_size=8):
    figures = {"tokens_a_pass": tokens_a_pass, "accuracy": accuracy, "tokens_a_second": 100 * tokens_a_pass}
    return figures | {"way": way, "batch_size": batch_size}


def test_the_gain_in_passes_is_against_ar_of_the_same_stage_and_comes_with_its_cost():
    models = {
        "rl/ar": SimpleNamespace(objective="ar", source="rl"),
        "sft/ar": SimpleNamespace(objective="ar", source="sft"),
        "sft/new": SimpleNamespace(objective="diffusion", source="sft"),
    }
    ways = [decoded("steps=4", 4, 0.7), decoded("steps=2", 8, 0.5, batch_size=1), decoded("default", 5, 0.9)]
    results = {"rl/ar": [decoded("default", 1, 0.1)], "sft/ar": [decoded("default", 1.25, 1.0)], "sft/new": ways}
    default, fewest = passes.sentences(results, models)
    assert default == (
        "With its default decoding, sft/new wrote 5.00 tokens a forward pass, and sft/ar (AR) 1.25: it needed 25% of "
        "AR's passes a token. 90.0% of its replies were exactly right, and 100.0% of AR's. "
        "It wrote 500 tokens a second, and AR 125."
    )
    assert fewest.startswith("With steps=2") and "50.0% of its replies" in fewest
    assert "a second" not in fewest  # the batches differ
    [alone] = passes.sentences({"sft/new": ways[-1:], "sft/ar": [decoded("default", 0, 0)]}, models)
    assert alone.endswith("No AR model took this test.")


def test_forty_models_have_forty_colours_and_neighbours_differ_in_shape():
    many = list(looks.in_order(map(str, range(40))).values())
    assert len({look.colour for look in many}) == 40
    assert len({(look.marker, look.line_style) for look in many[:20]}) == 20


def test_a_model_keeps_its_colour_in_charts_that_leave_out_others():
    model_looks = looks.in_order(["first", "second", "block"])
    gap = {"difference": {"value": 0.1, "margin": 0.1}}
    core = {"core": {"name": "CORE", "tasks": {"task": gap}} | gap}
    plots = [html_report._differences_plot({"first": core, "block causal": core}, model_looks)]
    plots += html_report._decoding_plots({"block": [decoded("default", 2, 0.5)]}, model_looks)
    for plot in plots:
        assert set(re.findall("#[0-9a-f]{6}", plot.svg)) & set(looks.COLOURS[:3]) == {model_looks["block"].colour}


def test_the_labels_of_dots_in_one_spot_do_not_overlap():
    axes = Figure(figsize=(4.4, 3.2)).add_subplot(xlim=(0, 1), ylim=(0, 1))
    dot_labels.draw(axes, [DotLabel(0.95, 0.95, f"order=ancestral steps={n}", "black") for n in range(12)])
    axes.figure.draw_without_rendering()
    boxes = [Text.get_window_extent(text) for text in axes.texts]  # without the lines that lead to them
    assert len(boxes) == 12
    assert not any(first.overlaps(other) for first, other in itertools.combinations(boxes, 2))
    assert all(axes.bbox.contains(*corner) for box in boxes for corner in box.get_points())
