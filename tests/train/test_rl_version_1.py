"""An RL run that release bf1b882 began keeps its questions and its rewards."""

import json

import pytest
from helpers import CPU, read_json

from nanochat.calculator import answer_call
from nanochat.checkpoint import catalog
from nanochat.common.files import write_jsonl
from nanochat.data.tokenizer import Tokenizer
from nanochat.evals import chat
from scripts import chat_rl
from tasks import graded


def row(reply, **fields):
    return {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply}], **fields}


def test_version_1_reads_and_marks_as_the_release_did(tmp_path):
    parts = [{"type": "python", "text": "1+1"}, {"type": "python_output", "text": "2"}, {"type": "text", "text": "Two"}]
    unlearned = row("No")
    unlearned["messages"][-1]["weight"] = 0
    write_jsonl(tmp_path / "q.jsonl", [row("#### 1. Mix it"), row(parts), row("Yes", system="Be brief."), unlearned])
    files = [str(tmp_path / "q.jsonl")]

    old = graded.own_by_version_1(files)
    assert [problem.key for problem in old.problems] == ["#### 1. Mix it", "Two", "Yes", "No"]
    assert {len(problem.messages) for problem in old.problems} == {1}
    assert old.check("#### 1. Mix it", "#### 1")
    assert not graded.own(files).check("#### 1. Mix it", "#### 1")


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_resumes_under_the_rules_that_it_began_with(chatty, tmp_path, monkeypatch, capsys, version):
    write_jsonl(tmp_path / "q.jsonl", [row("#### 1. Mix it")])
    flags = ["-g", "d2", f"--data={tmp_path / 'q.jsonl'}", f"--val-data={tmp_path / 'q.jsonl'}", "--resume"]
    flags += ["--examples-per-step=1", "--num-samples=2", "--max-new-tokens=2", "--num-epochs=2", "--save-every=1"]
    chat_rl.main([*flags, "--eval-every=-1"])
    folder = chatty / "chatrl_checkpoints" / "d2"
    for path in folder.glob("*_000002*"):
        path.unlink()
    if version == 1:
        meta = read_json(folder / "meta_000001.json")
        del meta["reader_version"]
        (folder / "meta_000001.json").write_text(json.dumps(meta))

    tokenizer = Tokenizer.load()
    call = [tokenizer.special["python_start"], *tokenizer.encode("1,5*2")]
    assert answer_call(tokenizer, call) == []
    seen = set()
    reply_request = chat._reply_request

    def watched_request(*args):
        request = reply_request(*args)
        seen.add(tokenizer.decode(request.tool.call(call)[1:-1]))
        return request

    monkeypatch.setattr(chat, "_reply_request", watched_request)
    trainer = chat_rl.prepare([*flags, "--eval-every=-1"], CPU)
    trainer.train()
    assert seen == {"30" if version == 1 else ""}
    assert trainer.stage.train_task.check("#### 1. Mix it", "#### 1") == (version == 1)
    assert ("earlier release" in capsys.readouterr().out) == (version == 1)
    assert catalog.find("rl/d2").meta["reader_version"] == version
