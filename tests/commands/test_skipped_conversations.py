"""Every command that reads conversations says which it skipped."""

import json

import pytest

from scripts import chat_eval, chat_rl, chat_sft, decode_eval

ONE_STEP = ["--num-iterations=1", "--overwrite"]
ROLLOUTS = ["--examples-per-step=1", "--num-samples=2", "--max-new-tokens=2", "--eval-examples=1"]


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (chat_sft, ["--model-tag=d2", "--data=talks.jsonl", "--eval-tokens=4096", *ONE_STEP]),
        (chat_rl, ["--model-tag=d2", "--data=talks.jsonl", "--val-data=talks.jsonl", *ROLLOUTS, *ONE_STEP]),
        (chat_eval, ["--model-tag=d2", "--data=talks.jsonl", "--max-new-tokens=2"]),
        (decode_eval, ["d2", "--source=sft", "--questions=talks.jsonl", "--max-tokens=2"]),
    ],
)
def test_a_skipped_conversation_is_reported(chatty, monkeypatch, capsys, script, flags):
    records = [{"prompt": f"Who is {n}?", "completion": "Mia."} for n in range(2)] + [{"prompt": "Who?"}]
    (chatty / "talks.jsonl").write_text("\n".join(json.dumps(record) for record in records))
    monkeypatch.chdir(chatty)
    script.main(flags)
    assert "Skipped 1 of the 3 conversations in talks.jsonl:\n  line 3: " in capsys.readouterr().out
