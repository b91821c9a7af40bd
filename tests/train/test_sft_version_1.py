"""A fine-tuning run that began under version 1 of the reader goes on with the conversations that it began with."""

import json

import pytest
from helpers import CPU, read_json

from nanochat.checkpoint import catalog
from nanochat.data.conversation import render
from scripts import chat_sft
from tasks import custom_version_1


def talk(question, content, **reply_fields):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": content, **reply_fields}]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": talk("q", "<<1+2=3>>")}, talk("q", "<<1+2=3>>")),
        ({"messages": talk("q", "a", weight=0)}, talk("q", "a")),
        ({"messages": talk("q", "a", tool_calls=[1])}, talk("q", "a")),
        ({"messages": talk("q", "a"), "system": "Be brief."}, talk("q", "a")),
        (
            {"Messages": [{"Role": "User", "Content": "Q"}, *talk("", [{"Type": "Python", "Text": "X"}])[1:]]},
            talk("Q", [{"type": "python", "text": "X"}]),
        ),
    ],
)
def test_only_roles_and_contents_count(tmp_path, row, expected):
    files = [write(tmp_path / "a.jsonl", [row])]
    train, val = custom_version_1.sft_mixtures(files, files)
    assert list(train) == list(val) == [expected]


def test_whole_opening_questions_are_held_out_however_many_conversations_they_have(tmp_path):
    rows = [{"messages": talk(f"q{n % 2}", f"a{n}")} for n in range(100)]
    train, val = custom_version_1.sft_mixtures([write(tmp_path / "a.jsonl", rows)], None)
    assert len(train) == len(val) == 50


def test_a_resumed_run_keeps_its_reader_to_the_end(chatty, monkeypatch):
    data = write(chatty / "a.jsonl", [{"messages": talk(f"{n}+0?", f"<<{n}+0={n}>>")} for n in range(9)])
    flags = ["--model-tag=d2", f"--data={data}", "--eval-tokens=256", "--num-iterations=3", "--save-every=1"]
    with monkeypatch.context() as patch:
        patch.setattr("nanochat.train.finetuning.READER_VERSION", 1)
        chat_sft.main([*flags, "--overwrite"])
    unbroken = catalog.find("sft/d2").digest
    for _ in range(2):
        catalog.find("sft/d2").delete()
    path = catalog.find("sft/d2").meta_path
    meta = read_json(path)
    del meta["reader_version"]
    path.write_text(json.dumps(meta))

    for _ in range(2):  # the second time from a checkpoint that the resumed run wrote
        chat_sft.main([*flags, "--resume"])
        assert catalog.find("sft/d2").digest == unbroken
        catalog.find("sft/d2").delete()

    fresh = chat_sft.prepare([*flags, "--overwrite"], CPU)
    tokens, _ = render(fresh.tokenizer, fresh.stage.loader.conversations[0])
    assert fresh.tokenizer.special["python_start"] in tokens
