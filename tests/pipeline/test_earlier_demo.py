"""The speedrun on a base directory whose chat models learned other conversations than the demo now has."""

import re
import shutil

import pytest
from helpers import launching_only

from nanochat.checkpoint import catalog
from nanochat.data import world_unknown
from nanochat.pipeline import processes
from scripts import speedrun


def test_it_names_the_folders_to_move_and_changes_nothing(config, base, monkeypatch, capsys):
    monkeypatch.setattr(processes, "launch", launching_only("tok_train", "base_train", "chat_sft"))
    flags = [str(config), "--objectives=ar"]
    speedrun.main(flags)
    (base / "chatrl_checkpoints" / "d2").mkdir(parents=True)
    conversations = (base / "demo_chat" / "train.jsonl").read_bytes()
    capsys.readouterr()
    speedrun.main([*flags, "--dry-run"])
    assert re.search(r"Fine-tune d2: .*done already", capsys.readouterr().out)

    monkeypatch.setattr(world_unknown, "REPLY", "No idea.")
    with pytest.raises(SystemExit, match="conversations have changed") as refusal:
        speedrun.main(flags)
    assert (base / "demo_chat" / "train.jsonl").read_bytes() == conversations
    assert catalog.find("sft/d2").is_whole()

    folders = re.findall(r"^  (/.*)$", str(refusal.value), re.MULTILINE)
    assert folders == [str(base / "chatsft_checkpoints" / "d2"), str(base / "chatrl_checkpoints" / "d2")]
    for folder in folders:
        shutil.rmtree(folder)
    speedrun.main([*flags, "--dry-run"])
    plan = capsys.readouterr().out
    assert re.search(r"Pretrain d2: .*done already", plan)
    assert not re.search(r"Fine-tune d2: .*done already", plan)
