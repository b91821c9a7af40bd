"""generate, chat_cli and decode_eval."""

import io
import re
import sys

import pytest
from echo_server import BYTES, wanted_text
from helpers import python, random_model, read_json, scripted_ar

from nanochat.engine import Engine
from nanochat.report import terminal
from scripts import __main__ as cli
from scripts import chat_cli, decode_eval, generate

# With these, rich hides and shows the cursor, moves it up, and erases a line.
CURSOR_CODES = re.compile(r"(?:\r|\x1b\[(?:\?25[lh]|1A|2K))+")


@pytest.mark.parametrize("name", ["ar", "diffusion"])
def test_a_pipe_gets_plain_text_and_a_seed_repeats_it(chatty, tmp_path, capsys, name):
    outputs = []
    for seed in (1, 2, 1):
        generate.main([f"--objective={name}", "-p", "Mia", "-m", "20", f"--seed={seed}", f"--json={tmp_path / 'out'}"])
        outputs.append(capsys.readouterr().out)
    result = read_json(tmp_path / "out")
    assert outputs[0] == outputs[2] == f"Mia{result['text']}\n" != outputs[1]
    assert 0 < result["tokens"] <= 20 and result["forward_passes"] > 0 < result["seconds"]


def pretend_terminal(monkeypatch, columns=80, lines=25):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("LINES", str(lines))


def frames_drawn(output):
    """What stood on the screen between one erasure and the next."""
    return [frame for frame in CURSOR_CODES.split(output) if frame]


def echo(text):
    """Show the reply of an AR model that repeats the text."""
    engine = Engine("ar", scripted_ar(random_model("ar", 265, seq_len=512), wanted_text), BYTES, is_chat=True)
    terminal.show(engine, engine.prompt_request(text, 100, engine.sampling()))


def test_a_terminal_sees_the_masks_go(chatty, capsys, monkeypatch):
    pretend_terminal(monkeypatch)
    generate.main(["--objective=diffusion", "--length=12", "--steps=3", "--order=confidence"])
    frames = frames_drawn(capsys.readouterr().out)
    assert [frame.count(terminal.MASK_SIGN) for frame in frames] == [12, 8, 4, 0]


def test_a_models_text_is_neither_markup_nor_commands_to_the_terminal(capsys, monkeypatch):
    pretend_terminal(monkeypatch)
    echo("[red]a[/blue] :smile: 12 \x1b[2J\x07\r\x9b")
    assert frames_drawn(capsys.readouterr().out)[-1] == "[red]a[/blue] :smile: 12 �[2J���\n"


def test_a_text_taller_than_the_screen_is_drawn_whole_only_once(capsys, monkeypatch):
    pretend_terminal(monkeypatch, columns=5, lines=4)
    echo("abcdefgh\n\nijklmnopq")
    *growing, last = frames_drawn(capsys.readouterr().out)
    assert max(len(frame.split("\n")) for frame in growing) == 3
    assert growing[-1] == "ijkl\nmnop\nq"
    assert last == "abcd\nefgh\n\nijkl\nmnop\nq\n"


def test_several_gaps(chatty, tmp_path, capsys):
    flags = ["-g", "diffusion-d2", "-p", "Mia", "--suffix", " and Tom", "--suffix", " too.", "--length", "2,3"]
    generate.main([*flags, f"--json={tmp_path / 'out'}"])
    out = capsys.readouterr().out
    assert out.startswith("Mia") and " and Tom" in out and out.endswith(" too.\n")
    assert read_json(tmp_path / "out")["tokens"] == 5
    for wrong, message in [(["--length=1,2,3"], "3 numbers for 2"), (["-g", "d2"], "Use a diffusion model")]:
        with pytest.raises(SystemExit, match=message):
            generate.main(flags + wrong)
    with pytest.raises(SystemExit, match="several objectives"):
        generate.main([])


@pytest.mark.parametrize("name", ["ar", "diffusion"])
def test_a_chat_goes_on_when_its_history_outgrows_the_context(chatty, capsys, monkeypatch, name):
    forty = "~" * 40  # a token each
    typed = [forty, forty, forty, "~" * 100, "", "clear", forty, "quit", "x"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(typed)))
    chat_cli.main([f"--objective={name}", "-m", "8"])
    out, err = capsys.readouterr()
    assert out.count("Assistant: ") == 4 and err.count("oldest 2 messages") == 2
    assert err.count("error: That message takes 104 tokens. The most is 56") == 1


def test_decode_eval(chatty, tmp_path, capsys):
    common = ["d2", "diffusion-d2", "-m", "8", f"--json={tmp_path / 'out'}", "--ways", "order=confidence,steps=2"]
    decode_eval.main([*common, "--judge=d2", "--samples=4"])
    results = read_json(tmp_path / "out")
    assert [result.get("tokens_a_pass") for result in results.values()] == [None, 1, 4]
    assert "entropy" in capsys.readouterr().out
    decode_eval.main([*common, "-i", "sft", f"--questions={chatty / 'chat' / 'tuning.jsonl'}"])
    results = read_json(tmp_path / "out")
    assert results["commonest answer"]["kinds"]["long reply"] == pytest.approx(1 / 3) and results["d2"]["accuracy"] == 0
    decode_eval.main(
        [*common, "-i", "sft", f"--questions={chatty / 'chat' / 'tuning.jsonl'}", "--judge=d2", "--samples=4"]
    )
    assert all(result["perplexity"] == pytest.approx(512, rel=0.2) for result in read_json(tmp_path / "out").values())


def test_the_list_of_commands_keeps_each_name_apart_from_its_purpose(capsys):
    cli.main([])
    rows = capsys.readouterr().out.splitlines()[2:]
    assert dict(row.split(maxsplit=1) for row in rows) == cli.COMMANDS


def test_importing_nanochat_does_not_load_torch():
    python("-c", "import sys, nanochat; assert 'torch' not in sys.modules")
