"""`overfit` passes a sound objective and fails a broken one."""

import pytest
from helpers import read_json

from nanochat.objectives import OBJECTIVES
from nanochat.objectives.mdlm import MaskedDiffusion
from nanochat.train.overfit import PASSAGE, tokenize
from scripts import overfit


class Leaking(MaskedDiffusion):
    """It is shown the tokens that it should predict, so its loss falls faster than that of any sound objective."""

    def training_batch(self, rows, noise):
        return super().training_batch(rows, noise)._replace(inputs=rows[:, :-1])


def result_of(tmp_path, *flags):
    overfit.main(["--tokens=16", "--steps=4", "--num-iterations=90", f"--json={tmp_path / 'out.json'}", *flags])
    return read_json(tmp_path / "out.json")


@pytest.mark.parametrize(("name", "iterations", "passes"), [("ar", 20, 16), ("diffusion", 90, 4)])
def test_a_sound_objective_writes_the_passage_back(tmp_path, base, name, iterations, passes):
    flags = [f"--objective={name}", f"--num-iterations={iterations}", f"--figure={tmp_path / 'out.svg'}"]
    result = result_of(tmp_path, *flags)
    assert result["right"] == result["tokens"] == 16 and result["forward_passes"] <= passes
    assert " clockmaker" in (tmp_path / "out.svg").read_text() and not base.exists()


def test_blocks_share_the_steps(tmp_path):
    assert result_of(tmp_path, "--objective=block", "--num-iterations=1")["forward_passes"] == 4


def test_a_leak_fails(tmp_path, monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "leaking", Leaking)
    assert result_of(tmp_path, "--objective=leaking")["right"] < 8


def test_a_short_text_gets_smaller_tokens_and_bad_input_says_why(tmp_path):
    tokenizer, tokens = tokenize(PASSAGE[:200], 128)
    assert len(tokens) == 128 and PASSAGE.startswith(tokenizer.decode(tokens))
    for content, message in ((b"short", "5 tokens at most"), (b"", "0 tokens at most"), (b"\xff" * 99, "not UTF-8")):
        (tmp_path / "text").write_bytes(content)
        with pytest.raises(SystemExit, match=message):
            overfit.main([str(tmp_path / "text")])
    with pytest.raises(SystemExit, match="ends in .svg or .gif"):
        overfit.main(["--figure=out.png"])
