"""speedrun --init-from. The published models stand on a mock hub, as tiny networks or as their metadata alone."""

import json
import re
import shlex
import shutil

import pytest
import torch
from earlier_revisions import write_flat
from helpers import launching_only, read_json

from nanochat.checkpoint import catalog
from nanochat.common.files import base_dir, write_jsonl
from nanochat.data import world, world_chat
from nanochat.data.tokenizer import Tokenizer, tokenizer_path
from nanochat.pipeline import base_stages, conversion, processes, training_stages
from nanochat.pipeline import speedrun as pipeline
from nanochat.report import repeat
from nanochat.train.monitor import Monitor
from scripts import chat_web, export, speedrun

D34 = "karpathy/nanochat-d34"
STAGES = ("data_import", "base_train", "compare", "decode_eval", "chat_sft", "generate")
BRIEFLY = [
    *("base_train.num-iterations=4", "base_train.eval-tokens=1024", "base_train.sample-every=-1"),
    *("compare.max-per-task=2", "compare.split-tokens=1024", "compare.chain-positions=16"),
    *("chat_sft.diffusion.num-iterations=1", "chat_sft.block.num-iterations=1", "chat_sft.eval-tokens=1024"),
]


@pytest.fixture(scope="module")
def tokenizer():
    """It is no base directory's own."""
    return Tokenizer.train(world.documents(300, seed=5), 320)


@pytest.fixture
def d34(hub, tokenizer, tmp_path, monkeypatch):
    """The metadata of 34 layers x 2,176. Its weights are those of a tiny network, and must never be fetched."""
    folder = write_flat(tmp_path / "d34", "2025", tokenizer, context=2048)
    meta = read_json(folder / "meta_000150.json")
    meta["model_config"] |= {"n_layer": 34, "n_embd": 2176, "n_head": 17, "n_kv_head": 17}
    meta["user_config"] |= {"matrix_lr": 0.04}
    (folder / "meta_000150.json").write_text(json.dumps(meta))
    hub.publish(D34, folder)
    hub.stand_in(monkeypatch)
    yield folder
    assert [path for path in hub.fetches if path.endswith(".pt")] == []


@pytest.fixture
def planned(monkeypatch):
    """A function from the speedrun's flags to its schedule."""

    def plan(*flags):
        schedules = []
        with monkeypatch.context() as patch:
            patch.setattr(pipeline, "dry_run", lambda plan: schedules.append(plan()))
            speedrun.main([*flags, "--dry-run"])
        return schedules[0]

    return plan


@pytest.fixture(scope="module")
def own_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    documents = list(world.documents(600, seed=0))
    write_jsonl(folder / "text.jsonl", ({"text": "\n".join(documents[i : i + 3])} for i in range(0, 600, 3)))
    write_jsonl(folder / "chat.jsonl", ({"messages": messages} for messages in world_chat.conversations(100, seed=0)))
    return folder


@pytest.fixture
def offline_run(own_files, world_template, monkeypatch):
    """The flags of a brief `laptop` run on the user's own files, whose stages run in this process."""
    monkeypatch.setattr(processes, "launch", launching_only(*STAGES))
    monkeypatch.setattr(base_stages, "JUDGED_TEXTS", 2)
    flags = ["laptop", f"--data={own_files / 'text.jsonl'}", f"--chat-data={own_files / 'chat.jsonl'}"]
    return [*flags, f"--eval-bundle={world_template / 'eval_bundle'}", *(f"--set={each}" for each in BRIEFLY)]


# Planning


@pytest.mark.parametrize("preset", ["gpu", "node", "laptop"])
def test_the_parent_and_the_card_decide_the_run_whatever_the_preset(d34, planned, preset):
    schedule = planned(preset, f"--init-from={D34}", "--gpu=h100", "--recipe=best")
    diffusion, block = (model.plan for model in schedule.setup.models)
    assert (diffusion.config.n_layer, diffusion.config.n_embd, diffusion.config.sequence_len) == (34, 2176, 2048)
    assert diffusion.recipe.shift and diffusion.recipe.ar_share == 0.5
    assert diffusion.batch_size == 2**19 and diffusion.learning_rates.matrix == pytest.approx(0.3 * 0.04)
    assert block.flops == pytest.approx(diffusion.flops, rel=0.01)
    assert diffusion.flops == pytest.approx(8 * 3600 * 0.4 * 989e12, rel=0.05)
    assert max(stage.memory for stage in schedule.stages) < schedule.setup.machine.memory
    assert not any("tokenizer" in stage.name for stage in schedule.stages)


def test_the_budget_counts_the_download_and_follows_the_cards(d34, planned, tmp_path):
    speedrun.main([f"--init-from={D34}", "--dry-run", "--gpu=a100", f"--json={tmp_path / 'budget.json'}"])
    stages = {stage["name"]: stage for stage in read_json(tmp_path / "budget.json")["stages"]}
    assert stages["Fetch nanochat-d34"]["download_gb"] == (d34 / "model_000150.pt").stat().st_size / 1e9
    assert 8 < stages["Convert to diffusion-from-nanochat-d34"]["hours"] < 10  # its validations and saves come on top
    [model] = planned(f"--init-from={D34}", "--gpu=h100", "--nproc=7").setup.models
    assert model.plan.tokens == pytest.approx(2 * model.plan.config.scaling_params, rel=0.02)
    assert model.plan.divides(7)


def test_the_users_own_values_count_except_for_the_shape(d34, planned, tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "demo"\n[base_train]\ndepth = 5\nmatrix-lr = 0.001\n')
    flags = [str(tmp_path / "mine.toml"), f"--init-from={D34}", "--gpu=h100", "--recipe=plain"]
    flags += ["--set=base_train.num-iterations=70", "--set=base_train.head-dim=64", "--set=compare.device-batch-size=2"]
    schedule = planned(*flags)
    plan = schedule.setup.models[0].plan
    assert (plan.steps, plan.settings.matrix_lr, plan.recipe.ar_share) == (70, 0.001, 0)
    assert (plan.config.n_layer, plan.config.head_dim) == (34, 128)
    assert [note.split()[0] for note in schedule.notes if note.startswith("base_train.")] == ["base_train.head-dim"]

    flags = [f"--init-from={D34}", "--gpu=h100"]
    [advice] = re.findall(r"--set \S+=", " ".join(planned(*flags).notes))
    plan = planned(*flags, *shlex.split(advice + "0.01")).setup.models[0].plan
    assert plan.tokens == pytest.approx(0.01 * plan.config.scaling_params, rel=0.01) and plan.steps >= 500


def test_a_parent_that_does_not_fit_is_refused_with_what_would(d34, planned):
    with pytest.raises(SystemExit, match="does not fit. It is a base model of 34 layers x 2176") as refusal:
        planned(f"--init-from={D34}", "--gpu=5090")
    for card in re.search(r"these cards: (.*?)\. ", str(refusal.value))[1].split(", "):
        planned(f"--init-from={D34}", f"--gpu={card}")

    def plan_for(depth):
        meta = read_json(d34 / "meta_000150.json")
        meta["model_config"] |= {"n_layer": depth, "n_embd": 128 * -(-depth // 2)}
        meta["model_config"] |= dict.fromkeys(["n_head", "n_kv_head"], -(-depth // 2))
        (base_dir() / "hub" / "karpathy--nanochat-d34" / "meta_000150.json").write_text(json.dumps(meta))
        return planned(f"--init-from={D34}", "--gpu=5090", "--set=base_train.diffusion.aspect-ratio=64")

    deepest = int(re.search(r"up to (\d+) layers", str(refusal.value))[1])
    plan_for(deepest)
    with pytest.raises(SystemExit, match="does not fit"):
        plan_for(deepest + 1)


def test_rl_gets_a_batch_that_fits_where_the_conversion_does(d34, planned):
    flags = [f"--init-from={D34}", "--rl", "--nproc=2"]
    schedule = planned(*flags, "--gpu=a100-40gb")
    assert max(stage.memory for stage in schedule.stages) < 0.9 * schedule.setup.machine.memory

    def batch_flags(schedule):
        [stage] = [stage for stage in schedule.models if stage.name.endswith("by RL")]
        return [word for word in stage.command if word.startswith("--device-batch-size")]

    assert batch_flags(schedule) == ["--device-batch-size=2"]
    assert batch_flags(planned(*flags, "--gpu=h100")) == []
    assert batch_flags(planned(*flags, "--gpu=a100-40gb", "--set=chat_rl.device-batch-size=4")) == []


def test_too_little_memory_on_the_host_is_refused(d34, gpus, planned, monkeypatch):
    gpus(1)
    monkeypatch.setattr(conversion, "host_memory", lambda: 8e9)
    with pytest.raises(SystemExit, match="of the host's memory, and this machine has 8.0 GB"):
        planned(f"--init-from={D34}")


def test_a_chat_parent_takes_the_chat_tasks_too(hub, tokenizer, planned, tmp_path, monkeypatch):
    hub.publish("someone/chatty", write_flat(tmp_path / "chatty", "2025", tokenizer, stage="sft"))
    hub.stand_in(monkeypatch)
    schedule = planned("gpu", "--init-from=someone/chatty")
    commands = {stage.name: stage.command for stage in schedule.models}
    assert commands["Evaluate the parent"][-2:] == ["-g", "someone/chatty"]
    assert "--only=base" in commands["Compare the models"]


def test_an_outside_parents_tokenizer_keeps_out_of_nanochats_folder(d34, planned, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("NANOCHAT_BASE_DIR")
    planned(f"--init-from={D34}", "--gpu=h100")
    assert base_dir().parent == tmp_path / ".cache" / "nanochat-diffusion"
    assert not (tmp_path / ".cache" / "nanochat").exists()


def test_only_an_ar_model_is_converted(chatty, planned):
    with pytest.raises(SystemExit, match="needs an AR model, and block-d2 is a block model"):
        planned("gpu", "--init-from=block-d2")


# Running


def test_a_published_chat_model_goes_to_the_page_beside_another_tokenizer(
    hub, tokenizer, offline_run, world_template, base, tmp_path, monkeypatch, capsys
):
    shutil.copytree(world_template / "tokenizer", base / "tokenizer")
    own_tokenizer = tokenizer_path().read_bytes()
    hub.publish("someone/tiny", write_flat(tmp_path / "tiny", "2025", tokenizer, stage="sft"))
    hub.stand_in(monkeypatch)
    flags = [*offline_run, "--init-from=someone/tiny", "--objectives=diffusion,block"]
    speedrun.main(flags)
    out = " ".join(capsys.readouterr().out.split())

    assert tokenizer_path().read_bytes() == own_tokenizer
    assert "kind chat model base model" in out and "tiny is a chat model" in out
    assert "training FLOPs ? ? ? ?" in out and "tokens since the parent 2.05K 2.05K 2.05K" in out
    assert "began with the weights of the chat model tiny" in out and "not one at equal compute" in out
    served = chat_web.choose_models(chat_web.build_parser().parse(shlex.split(out.rpartition("chat_web")[2])))
    assert [model.source for model in served] == ["sft", "sft", "base", "base", "sft"]
    assert {model.tokenizer().digest for model in served} == {tokenizer.digest}

    hub.files.clear()
    launched = []
    monkeypatch.setattr(processes, "launch", lambda command: launched.append(command) or 0)
    speedrun.main(flags)
    assert {command[command.index("-m") + 1] for command in launched} == {"scripts.compare", "scripts.decode_eval"}


def test_a_run_resumes_with_its_budget_and_refuses_a_changed_parent(tokenizer, offline_run, tmp_path, monkeypatch):
    def crash_at_the_third_step(self, step):
        if step == 2:
            raise KeyboardInterrupt

    folder = write_flat(tmp_path / "tiny", "2025", tokenizer)
    flags = [flag for flag in offline_run if "base_train.num-iterations" not in flag]
    flags.append("--set=base_train.save-minutes=0")
    monkeypatch.setattr(processes, "launch", launching_only("data_import", "base_train"))
    monkeypatch.setattr(conversion, "FEWEST_ROWS", 40)
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(conversion, "MOST_HOURS", {"cpu": 0})
        patch.setattr(Monitor, "validate", crash_at_the_third_step)
        speedrun.main([*flags, "--init-from=tiny"])
    assert catalog.find("diffusion-from-tiny").step == 2

    # From another directory, and on a machine that would afford more.
    monkeypatch.chdir(folder)
    speedrun.main([*flags, "--init-from=../tiny"])
    converted = catalog.find("diffusion-from-tiny")
    assert converted.meta["finished"] and converted.step == 5

    weights = torch.load(folder / "model_000150.pt")
    torch.save(weights | {"lm_head.weight": 2 * weights["lm_head.weight"]}, folder / "model_000150.pt")
    with pytest.raises(SystemExit, match="holds another run: the weights of .*tiny had SHA-256"):
        speedrun.main([*flags, "--init-from=../tiny"])


def test_a_later_objective_and_the_reports_command_get_the_first_runs_budget(
    tokenizer, offline_run, planned, tmp_path, monkeypatch
):
    flags = [flag for flag in offline_run if "base_train.num-iterations" not in flag]
    flags.append(f"--init-from={write_flat(tmp_path / 'tiny', '2025', tokenizer)}")
    monkeypatch.setattr(processes, "launch", launching_only("data_import", "base_train"))
    with monkeypatch.context() as patch:  # a slow machine
        patch.setattr(conversion, "MOST_HOURS", {"cpu": 0})
        patch.setattr(conversion, "FEWEST_ROWS", 16)
        speedrun.main(flags)
    converted = catalog.find("diffusion-from-tiny")

    control, _ = planned(*flags, "--objectives=ar,diffusion", "--gpu=h100").setup.models
    assert control.plan.settings.target_flops == converted.meta["user_config"]["target_flops"]

    script = repeat.for_comparison([converted], {"command": "compare", "arguments": {}}).script
    assignments = re.findall(r"--set (\S+)", script)
    monkeypatch.setenv("NANOCHAT_BASE_DIR", str(tmp_path / "of a reader"))
    [model] = planned(*flags, "--gpu=h100", *(f"--set={each}" for each in assignments)).setup.models
    assert (model.plan.steps, model.plan.batch_size) == (converted.step, converted.meta["total_batch_size"])
    assert planned(*flags, "--gpu=h100").setup.models[0].plan.steps > converted.step


def test_a_conversion_of_ones_own_chat_model_rehearses(chatty, offline_run, monkeypatch, capsys):
    shutil.rmtree(chatty / "base_data_climbmix")
    before = sorted(chatty.glob("*_checkpoints/*/*"))
    monkeypatch.setattr(training_stages, "MOST_REHEARSED_STEPS", 4)
    speedrun.main([*offline_run, "--init-from=sft/d2", "--rehearse"])
    out = capsys.readouterr().out
    assert "Serving: the server loaded 3 model(s)" in out and "The rehearsal passed" in out
    assert sorted(chatty.glob("*_checkpoints/*/*")) == before


def test_the_table_counts_what_an_export_had_been_trained_on(chatty, offline_run, tmp_path, monkeypatch, capsys):
    export.main(["-i", "base", "-g", "d2", f"--out={tmp_path / 'shared'}"])
    shutil.rmtree(chatty)
    monkeypatch.setattr(processes, "launch", launching_only("data_import", "base_train", "compare"))
    flags = [flag for flag in offline_run if not flag.startswith(("--chat-data", "--eval-bundle"))]
    speedrun.main([*flags, f"--init-from={tmp_path / 'shared'}"])
    out = " ".join(capsys.readouterr().out.split())
    assert "tokens 1.02K 3.07K" in out and "tokens since the parent 2.05K" in out
    assert "the base model shared" in out and "unknown (?)" not in out
