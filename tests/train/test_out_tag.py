"""One model has several children, and a chat model is fine-tuned again."""

import json
import shutil

import pytest
from helpers import CPU, read_json, tiny_run

from nanochat.checkpoint import catalog, lineage
from nanochat.train.chat_settings import SftSettings
from nanochat.train.finetuning import init_lr_frac
from nanochat.train.inheritance import handed_down, inherit
from scripts import chat_rl, chat_sft, export


@pytest.fixture
def sft_flags(chatty):
    return [f"--data={chatty / 'chat' / 'train.jsonl'}", "--eval-tokens=256", "--num-iterations=2", "--save-every=1"]


@pytest.fixture
def rl_flags(chatty):
    questions = chatty / "q.jsonl"
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "1"}]
    questions.write_text(json.dumps({"messages": messages}))
    rollouts = ["--examples-per-step=1", "--num-samples=2", "--max-new-tokens=2"]
    return [f"--data={questions}", f"--val-data={questions}", "--eval-every=-1", *rollouts]


def forget_sft_settings(name):
    """As in the files of nanochat and of earlier releases."""
    path = catalog.find(name).meta_path
    meta = read_json(path)
    del meta["sft_settings"]
    path.write_text(json.dumps(meta))


def test_children_and_their_children_are_found_whatever_their_tags(sft_flags, rl_flags):
    first_child = catalog.find("sft/d2").digest
    chat_sft.main(["-g", "d2", "--out-tag=second", "--matrix-lr=0.01", *sft_flags])
    chat_rl.main(["-g", "second", "--out-tag=rewarded", *rl_flags])
    chat_sft.main(["-g", "rl/rewarded", "--out-tag=again", *sft_flags])
    family = lineage.with_descendants([catalog.find("d2")])
    assert [model.name for model in family] == ["d2", "sft/d2", "sft/second", "rl/rewarded", "sft/again"]
    assert family[1].digest == first_child
    assert family[-1].meta["sft_settings"] == family[2].meta["sft_settings"]
    assert family[-1].meta["sft_settings"]["matrix_lr"] == 0.01


def test_a_parent_is_never_written_over(sft_flags, rl_flags):
    chat_rl.main(["-g", "d2", *rl_flags])
    parent = catalog.find("sft/d2").digest
    for flags, message in [
        (["-g", "sft/d2", "--overwrite"], "--out-tag=d2-2"),
        (["-g", "sft/d2", "--out-tag=d2", "--resume"], "saved over sft/d2"),
        (["-g", "rl/d2", "--overwrite"], "saved over sft/d2"),
        (["-g", "d2"], "already holds a run.*--out-tag"),
        (["-g", "d2", "--out-tag=sft/new"], "not a plain name"),
        (["-g", "d2", "--out-tag=", "--overwrite"], "not a plain name"),
    ]:
        with pytest.raises(SystemExit, match=message):
            chat_sft.main([*flags, *sft_flags])
    assert catalog.find("sft/d2").digest == parent


def test_a_chat_models_child_resumes_bit_for_bit(sft_flags):
    forget_sft_settings("sft/diffusion-d2")
    flags = ["--out-tag=child", "--resume", *sft_flags]
    chat_sft.main(["-g", "sft/diffusion-d2", *flags])
    last = catalog.find("sft/child")
    unbroken = last.digest
    last.delete()
    shutil.rmtree(catalog.find("diffusion-d2").folder)
    chat_sft.main(["-g", "sft/diffusion-d2", *flags])
    assert catalog.find("sft/child").digest == unbroken
    with pytest.raises(SystemExit, match="the model that it starts from"):
        chat_sft.main(["-g", "sft/d2", *flags])


def test_an_older_chat_model_hands_down_its_base_models_settings(sft_flags, rl_flags):
    chat_rl.main(["-g", "d2", *rl_flags])
    expected = catalog.find("sft/d2").meta["sft_settings"]
    for name in ("sft/d2", "rl/d2"):
        forget_sft_settings(name)
        assert chat_sft.prepare(["-g", name, "--out-tag=child", *sft_flags], CPU).stage.inherited == expected


def test_an_exported_chat_model_is_fine_tuned(sft_flags, tmp_path):
    export.main(["-g", "sft/d2", f"--out={tmp_path / 'talker'}"])
    chat_sft.main(["-g", str(tmp_path / "talker"), "--total-batch-size=256", "--device-batch-size=4", *sft_flags])
    child = catalog.find("sft/talker")
    assert child.meta["base_sha256"] == catalog.find(str(tmp_path / "talker")).digest
    assert child.meta["sft_settings"]["max_seq_len"] == 64


def test_the_guard_goes_by_lineage_and_not_by_tag(sft_flags, rl_flags):
    chat_sft.main(["-g", "sft/d2", "--out-tag=second", *sft_flags])
    chat_rl.main(["-g", "second", "--model-step=1", "--out-tag=block-d2", *rl_flags])
    rewarded = catalog.find("rl/block-d2")
    for ancestor in ("second", "d2"):
        with pytest.raises(SystemExit, match=f"saved over sft/{ancestor}, which"):
            chat_sft.main(["-g", rewarded.name, f"--out-tag={ancestor}", "--overwrite", *sft_flags])
    chat_sft.main(["-g", rewarded.name, "--overwrite", *sft_flags])  # sft/block-d2 only has its tag
    assert catalog.find("sft/block-d2").meta["base_sha256"] == rewarded.digest


def older_export(name, folder):
    """Its settings, and the rates' fraction, as a run from it resolves them."""
    forget_sft_settings(name)
    export.main(["-g", name, f"--out={folder}"])
    values = inherit(SftSettings(), handed_down(catalog.find(str(folder))))
    return values, init_lr_frac(SftSettings(), values["total_batch_size"], None)


@pytest.mark.parametrize("name", ["sft/d2", "sft/diffusion-d2", "sft/block-d2"])
def test_an_older_export_gets_the_batch_that_it_was_fine_tuned_with(chatty, tmp_path, name):
    expected = catalog.find(name).meta["sft_settings"]
    values, lr_frac = older_export(name, tmp_path / "talker")
    assert values["total_batch_size"] == expected["total_batch_size"] == values["device_batch_size"] * 64
    assert lr_frac < 0.02


def test_an_older_rl_export_gets_the_batch_of_its_size(rl_flags, tmp_path):
    chat_rl.main(["-g", "d2", *rl_flags])
    values, lr_frac = older_export("rl/d2", tmp_path / "talker")
    assert values["total_batch_size"] == tiny_run("--total-batch-size=-1", "--model-tag=other").stage.setup.batch_size
    assert lr_frac < 0.8
