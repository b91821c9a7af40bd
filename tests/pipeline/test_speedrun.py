"""The speedrun: its plan, its budget, its checks and its run."""

import itertools
import json
import os
import re
import shlex
import shutil
from types import SimpleNamespace

import pytest
from helpers import FEW_STEPS, ROOT, TINY, launching_only, python, read_json, settings_of, train

from nanochat.common.configs import PRESET_DIR
from nanochat.data import shards, world, world_chat
from nanochat.data.tokenizer import Tokenizer
from nanochat.objectives import OBJECTIVES
from nanochat.objectives.ar import Autoregressive
from nanochat.objectives.protocol import Objective
from nanochat.pipeline import costs, processes, sft_stages
from nanochat.pipeline.machine import this_machine
from nanochat.train.loop import is_due
from nanochat.train.monitor import Monitor
from nanochat.train.plan import make_plan
from scripts import __main__ as cli
from scripts import speedrun
from tasks import standard

NODE = ["node", "--dry-run", "--gpu=h100", "--nproc=8"]


@pytest.fixture
def budget(tmp_path):
    def plan(*flags):
        speedrun.main([*flags, f"--json={tmp_path / 'budget.json'}"])
        return read_json(tmp_path / "budget.json")

    return plan


@pytest.fixture
def launched(monkeypatch):
    """The commands that the speedrun starts. None of them runs."""
    commands = []
    monkeypatch.setattr(processes, "launch", lambda command: commands.append(command) or 0)
    return commands


def stage_of(budget, name):
    return next(stage for stage in budget["stages"] if stage["name"] == name)


def test_the_budget_of_a_node_is_made_without_one(budget, base, capsys):
    whole = budget(*NODE)
    assert "This is an estimate. It assumes an MFU of 40% in training (48% with fp8)" in capsys.readouterr().out
    assert not base.exists()
    assert whole["hours"] == pytest.approx(sum(stage["hours"] for stage in whole["stages"]))
    assert all(stage["hours"] > 0 for stage in whole["stages"])
    steps_alone = make_plan(settings_of("--config=node"), 32768).flops / (0.48 * 8 * 989e12) / 3600
    assert steps_alone < stage_of(whole, "Pretrain d24")["hours"] < 1.25 * steps_alone
    assert whole["download_gb"] == pytest.approx(341 * 0.1 + 1, abs=0.2)
    # The shards, four final checkpoints of 10 GB, two rolling ones, three best copies, chat data and compiled code.
    assert whole["disk_gb"] == pytest.approx(34 + 40 + 20 + 13 + 2 + 2, abs=1)
    assert budget(*NODE, "--gpu=A100", "--nproc=1")["hours"] > 20 * whole["hours"]
    assert budget(*NODE, "--rl")["disk_gb"] > whole["disk_gb"] + 2 * 7 * 10  # RL keeps every 60th step


def test_every_download_comes_before_training(budget):
    stages = budget(*NODE, "--rl", "--recipe=best")["stages"]
    first = next(i for i, stage in enumerate(stages) if stage["name"].startswith("Pretrain"))
    assert "Download the chat data" in [stage["name"] for stage in stages[:first]]
    assert all(stage["download_gb"] == 0 for stage in stages[first:])


def test_the_sets_that_are_downloaded_first_are_those_that_sft_reads(monkeypatch):
    read = []
    monkeypatch.setattr(standard, "ChatSet", lambda name, split, limit=None: read.append((name, split)) or [])
    standard.sft_mixtures(1, 1)
    assert read == sft_stages.SFT_SETS + sft_stages.VALIDATION_SETS


def test_a_checkpoint_is_as_large_as_the_budget_says(small):
    shape = ["--depth=3", "--aspect-ratio=64", "--num-iterations=1", "--device-type=cpu"]
    train(*shape)
    estimator = costs.Estimator(make_plan(settings_of(*TINY, *shape), 512), this_machine("cpu", 1), 1)
    written = sum(path.stat().st_size for path in (small / "base_checkpoints" / "d3").iterdir())
    assert estimator.checkpoint_bytes == pytest.approx(written, rel=0.05)


def test_times_due_counts_as_the_trainer_does():
    for every, done, steps in itertools.product([-1, 1, 3, 4, 50], [-1, 0, 3, 7], [8, 9, 12]):
        assert costs.times_due(every, done, steps) == sum(is_due(s, every, steps) for s in range(done + 1, steps + 1))


@pytest.mark.parametrize(
    "mistake",
    [
        "--set compare.split-tokens=1000",
        "--set compare.device-batch-size=2048 --set compare.split-tokens=100_000_000",
        "--set chat_sft.total-batch-size=1000",
        "--set chat_sft.diffusion.eval-tokens=10",
        "--set chat_sft.device-batch-size=64",
        "--set chat_sft.diffusion.device-batch-size=3",
        "--set base_train.eval-tokens=10",
        "--set base_train.total-batch-size=1000",
        "--set base_train.diffusion.device-batch-size=64",
        "--set base_train.fp8=true --gpu a100",
        "--set compare.device-type=mps",
        "--device-batch-size 64",
        "--rl --set chat_rl.device-batch-size=4096",
    ],
)
def test_a_bad_setting_of_any_stage_has_a_cure_that_works_as_typed(mistake):
    flags = [*NODE, *shlex.split(mistake)]
    with pytest.raises(SystemExit) as refusal:
        speedrun.main(flags)
    cure = re.search(r"Use (--.+?)(, or |\.$)", str(refusal.value))[1]
    speedrun.main([*flags, *shlex.split(cure)])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("--set compare.max-per-tsk=1", "Did you mean max-per-task"),
        ("--set compare.tasks=copa,piqua", "Did you mean piqa"),
        ("--set compare.only=chat", "compare.only=chat leaves"),
        ("--set chat_sft.init-lr-frac=-1", "expected a number of 0 or more"),
        ("--set chat_sft.data=nowhere.jsonl", "nowhere.jsonl is not"),
        ("--set chat_sft.out-tag=other", "chat_sft.out-tag is not for the speedrun"),
        ("--set chat_sft.val-data=a.jsonl", "chat_sft.val-data goes with chat_sft.data"),
        ("--set chat_sft.overwrite=true", "would delete the run"),
        ("--set chat_eval.task-name=MMLV", "Did you mean MMLU"),
        ("--set chat_eval.order=entropy", "d24 has no order"),
        ("--set chat_rl.tempreature=1", "Did you mean temperature"),
        ("--rl --set chat_rl.num-samples=1", "chat_rl.num-samples.*--set TABLE.KEY=VALUE"),
        ("--rl --set chat_rl.temperature=500", "from 0 to 100"),
        ("--set chat_eval.json=/dev/null/out.json", "cannot be written"),
        ("--set tok_train.vocab-size=9", "tok_train.vocab-size must be at least"),
        ("--gpu h100", "Add --dry-run"),
        ("--gpu h10 --dry-run", "Did you mean h100"),
        ("--gpu t4 --dry-run --set base_train.depth=40", "even at one row"),
        ("--json out.json", "Add --dry-run or --rehearse"),
        ("--dry-run --rehearse", "not allowed with"),
    ],
)
def test_a_mistake_stops_the_speedrun_before_anything_starts(gpus, launched, base, mistake, message):
    gpus(8)
    with pytest.raises(SystemExit, match=message):
        speedrun.main(["node", *shlex.split(mistake)])
    assert not launched and not base.exists()


@pytest.mark.parametrize("mode", [[], ["--rehearse"]])
def test_too_little_disk_or_no_compiler_stops_it_too(launched, base, monkeypatch, mode):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1e8))
    monkeypatch.setenv("CXX", "/nowhere/g++")
    with pytest.raises(SystemExit, match="g\\+\\+") as refusal:
        speedrun.main(["laptop", *mode])
    cure = shlex.split(str(refusal.value).partition("without it, add ")[2])
    with pytest.raises(SystemExit, match="of disk in .* which has 100 MB free"):
        speedrun.main(["laptop", *mode, *cure])
    assert not launched and not base.exists()


def test_an_interrupted_run_needs_no_more_disk_than_it_had_at_its_start(config, budget, base, monkeypatch):
    def launch(command):
        name, *flags = command[command.index("-m") + 1 :]
        cli.main([name.removeprefix("scripts."), *flags])
        return 0

    def crash_at_the_third_step(self, step):
        if step == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(processes, "launch", launch)
    monkeypatch.setattr(Monitor, "validate", crash_at_the_third_step)
    with pytest.raises(SystemExit):
        speedrun.main([str(config), "--set=base_train.save-minutes=0"])
    folder = base / "base_checkpoints" / "d2"
    assert len(list(folder.glob("model_*.pt"))) == 2
    in_use = sum(path.stat().st_size for path in folder.glob("*.pt"))
    to_resume = budget(str(config), "--dry-run")["disk_gb"]
    shutil.rmtree(folder)
    assert to_resume + in_use / 1e9 == pytest.approx(budget(str(config), "--dry-run")["disk_gb"])


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("laptop --set base_train.target-param-data-ratio=20", "does not apply to diffusion"),
        ("laptop --set base_train.target-flops=1e13 --set base_train.diffusion.num-iterations=9", None),
        ("node --set base_train.num-iterations=100", None),
        ("node --recipe best --set base_train.target-param-data-ratio=4", None),
        ("node --recipe best --set base_train.diffusion.num-iterations=100", "its own num-iterations does not count"),
    ],
)
def test_a_length_that_misses_an_objective_gets_a_note(flags, note, capsys):
    speedrun.main([*shlex.split(flags), "--dry-run", "--gpu=h100"])
    out = capsys.readouterr().out
    assert note in out if note else "does not" not in out


def test_the_config_can_turn_fp8_off(capsys):
    speedrun.main([*NODE, "--set=base_train.diffusion.fp8=false"])
    out = capsys.readouterr().out
    assert "--objective=ar --fp8" in out and "--objective=diffusion --resume" in out


def test_the_budget_follows_the_settings_that_change_the_cost(budget, capsys):
    def figure(name, key, *assignments):
        return stage_of(budget(*NODE, *(f"--set={each}" for each in assignments)), name)[key]

    assert figure("Pretrain d24", "hours", "base_train.no-compile=true") > 2 * figure("Pretrain d24", "hours")
    table = figure("Compare the models", "hours")
    assert figure("Compare the models", "hours", "compare.all-losses=true") > 1.3 * table
    assert figure("Compare the models", "hours", "compare.scoring=bound", "compare.draws=128") > 2 * table
    assert "may not fit" not in capsys.readouterr().out
    assert figure("Fine-tune d24", "memory_gb", "chat_sft.no-compile=true") > 100
    assert "Fine-tune d24 may not fit" in capsys.readouterr().out


def test_an_objective_that_lacks_a_part_is_refused_at_the_start(monkeypatch):
    class Mute(Autoregressive):
        chat_examples = Objective.chat_examples

    monkeypatch.setitem(OBJECTIVES, "mute", Mute)
    with pytest.raises(SystemExit, match="mute has no fine-tuning"):
        speedrun.main([*NODE, "--objectives=ar,mute"])


def test_rl_after_own_text_downloads_nothing(budget, tmp_path):
    (tmp_path / "a.txt").write_text("text")
    world_chat.write_files(tmp_path, 50, seed=0)
    flags = ["laptop", "--dry-run", "--rl", f"--data={tmp_path / 'a.txt'}", f"--chat-data={tmp_path / 'train.jsonl'}"]
    with pytest.raises(SystemExit, match="--set chat_rl.data=TRAIN_FILE"):
        speedrun.main(flags)
    flags.append(f"--set=chat_rl.data={tmp_path / 'rl_train.jsonl'}")
    flags.append(f"--set=chat_rl.val-data={tmp_path / 'sums_test.jsonl'}")
    whole = budget(*flags)
    assert whole["download_gb"] == 0 and stage_of(whole, "Evaluate rl/d4")["hours"] > 0


def test_a_tokenizer_or_a_model_of_other_text_is_not_taken_as_done(config, base, tmp_path, monkeypatch):
    launch = launching_only("data_import", "tok_train", "base_train")

    def run(name, *flags):
        speedrun.main([str(config), "--objectives=ar", f"--data={tmp_path / name}", *flags])

    monkeypatch.setattr(processes, "launch", launch)
    for seed, name in enumerate(["a.jsonl", "b.jsonl"]):
        (tmp_path / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in world.documents(900, seed)))
    run("a.jsonl")
    run("a.jsonl")
    with pytest.raises(SystemExit, match="with doc-cap 10000 .* not 50 "):
        run("a.jsonl", "--set=tok_train.doc-cap=50")
    shutil.rmtree(shards.read_dir())
    with pytest.raises(SystemExit, match="was trained on other text"):
        run("b.jsonl")
    (base / "tokenizer" / "asked.json").unlink()
    with pytest.raises(SystemExit, match="holds another run: a training shard was"):
        run("b.jsonl")


def test_the_demo_asks_every_kind_of_question_after_rl_too(capsys):
    speedrun.main(["demo", "--dry-run", "--rl"])
    commands = capsys.readouterr().out
    assert re.findall(r"-i (\w+) --questions \S+/test.jsonl", commands) == ["sft", "rl"]
    assert "--no-calculator" not in commands


def test_a_run_that_ended_without_short_rows_is_done(config, base, tmp_path, monkeypatch, capsys):
    """Short rows cost fewer FLOPs, so today's plan for the same FLOPs has more steps than such a run took."""
    trainings = []

    def launch(command):
        name, *flags = command[command.index("-m") + 1 :]
        if name == "scripts.base_train":
            trainings.append(flags)
            flags = [*flags, "--short-share=0"]
        if name in ("scripts.data_import", "scripts.tok_train", "scripts.base_train"):
            cli.main([name.removeprefix("scripts."), *flags])
        return 0

    monkeypatch.setattr(processes, "launch", launch)
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in world.documents(900, 0)))
    shape = ["max-seq-len=256", "device-batch-size=1", "total-batch-size=256", "eval-every=-1", "target-flops=1e10"]
    flags = [str(config), "--objectives=diffusion", f"--data={tmp_path / 'a.jsonl'}"]
    flags += [f"--set=base_train.diffusion.{setting}" for setting in shape]
    speedrun.main(flags)
    [path] = base.glob("base_checkpoints/*/meta_*.json")
    meta = read_json(path)
    del meta["short_share"], meta["user_config"]["short_share"]
    path.write_text(json.dumps(meta))
    assert f" {meta['step']} steps, " not in capsys.readouterr().out

    speedrun.main(flags)
    assert len(trainings) == 1


def test_set_reaches_the_stages_and_says_where_it_does_not(capsys):
    speedrun.main(["laptop", "--dry-run", "--set=base_train.num-iterations=7", "--set=compare.draws=2"])
    out = capsys.readouterr().out
    assert "AR, 7 steps" in out and "add --set base_train.diffusion.num-iterations=VALUE" in out
    assert "scripts.compare -- d4 diffusion-d4 --config=laptop --set=compare.draws=2\n" in out


@pytest.mark.parametrize(
    ("count", "expected"),
    [
        (0, ["Preset demo", "Using 1 process"]),
        (1, ["Preset gpu", "Using 1 of 1 GPU"]),
        (7, ["Preset gpu", "Using 4 of 7 GPU(s): the most that divide the batch", "--nproc-per-node 4"]),
        (8, ["Preset node", "Using 8 of 8", "d24: AR, 5568 steps", "11136 steps", "Download 8 ", "Download 340 "]),
    ],
)
def test_the_plan_suits_the_machine(gpus, base, capsys, count, expected):
    gpus(count)
    speedrun.main(["--dry-run"])
    out = capsys.readouterr().out
    assert [text for text in expected if text not in out] == [] and not base.exists()


def test_the_full_run_fits_one_gpu_without_edits(gpus, capsys):
    gpus(1)
    speedrun.main(["node", "--device-batch-size=2", "--dry-run"])
    assert capsys.readouterr().out.count("--device-batch-size=2") >= 3
    with pytest.raises(SystemExit, match="8 ranks were asked for, but this machine has 1 GPU"):
        speedrun.main(["node", "--nproc=8"])


def test_small_presets_and_own_text_keep_out_of_nanochats_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    folders = []
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text("text")
    variants = [f"--data={tmp_path / 'a.txt'}", f"--data={tmp_path / 'b.txt'}", "--set=tok_train.max-chars=1000"]
    for argv in (["gpu"], ["demo"], ["laptop"], *(["gpu", flag] for flag in variants)):
        monkeypatch.delenv("NANOCHAT_BASE_DIR", raising=False)
        speedrun.main([*argv, "--dry-run", "--gpu=h100"])
        folders.append(capsys.readouterr().out.splitlines()[0].split(" in ")[1])
    assert folders[0] == str(tmp_path / ".cache" / "nanochat") and len(set(folders)) == 6


def test_a_users_shards_are_left_alone(small, tmp_path):
    with pytest.raises(SystemExit, match="has 512 tokens, and node is made for 32768"):
        speedrun.main(["node"])
    shutil.rmtree(small / "tokenizer")
    before = [path.read_bytes() for path in shards.all_paths()]
    (tmp_path / "a.txt").write_text("text")
    for argv in (["demo"], ["laptop", f"--data={tmp_path / 'a.txt'}"]):
        with pytest.raises(SystemExit, match="never overwritten"):
            speedrun.main(argv)
    assert [path.read_bytes() for path in shards.all_paths()] == before


def test_the_speedrun_stops_at_the_first_failure(config, tmp_path, world_template, monkeypatch, capfd):
    (tmp_path / "a.jsonl").write_text('{"body": "x"}')
    with pytest.raises(SystemExit, match="Stopped at: Import 1 file"):
        speedrun.main(
            [str(config), f"--data={tmp_path / 'a.jsonl'}", f"--eval-bundle={world_template / 'eval_bundle'}"]
        )
    out, err = capfd.readouterr()
    assert "It has: body" in err and "== [2/" not in out


def test_the_wheel_runs_the_pipeline_and_skips_what_is_done(config, tmp_path, base, monkeypatch, capsys):
    source, site, elsewhere = (tmp_path / name for name in ("source", "site", "elsewhere"))
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", f"--target={site}", source)  # builds a wheel
    assert sorted(os.listdir(site / "nanochat" / "presets")) == sorted(os.listdir(PRESET_DIR))
    (elsewhere / "scripts").mkdir(parents=True)
    (elsewhere / "scripts" / "__init__.py").write_text("raise SystemExit('the current folder shadowed the package')")
    env = {"PYTHONPATH": str(site)}
    out = python(site / "bin" / "nanochat", "speedrun", config, "--nproc=2", cwd=elsewhere, env=env).stdout
    assert "diffusion-d2 − d2" in out and "Demo score (generated data)" in out and "CORE" not in out
    assert "commonest answer" in out and "scripts.chat_web -g diffusion-d2 -g d2 -g base/diffusion-d2" in out
    assert (site / "nanochat" / "serve" / "static" / "js" / "app.js").exists()
    assert "<svg" in (base / "base_eval" / "compare_d2_diffusion-d2_max4.html").read_text()
    assert "on 2 x cpu" in out and read_json(base / "base_checkpoints/diffusion-d2/meta_000006.json")["step"] == 6

    launched = []
    monkeypatch.setattr(processes, "launch", lambda argv: launched.append(argv[argv.index("-m") + 1]) or 0)
    speedrun.main([str(config), "--nproc=2"])
    assert (
        launched == ["scripts.compare", "scripts.decode_eval", "scripts.compare"]
        and "done already" in capsys.readouterr().out
    )
    config.write_text(FEW_STEPS.replace("num-iterations = 3", "num-iterations = 5"))
    with pytest.raises(SystemExit, match="holds another run: base_train.num-iterations was 3 and is now 5"):
        speedrun.main([str(config)])


def test_flops_stay_equal_when_the_text_gives_fewer_tokens_than_were_asked_for(config, monkeypatch):
    config.write_text(FEW_STEPS.replace("= 400", "= 4000").replace("num-iterations = 3", "num-iterations = 300"))
    plans = []

    def launch(argv):
        name, *flags = argv[argv.index("-m") + 1 :]
        if name == "scripts.tok_train":
            cli.main(["tok_train", *flags])
        if name == "scripts.base_train":
            plans.append(make_plan(settings_of(*flags), Tokenizer.load().vocab_size))
        return 0

    monkeypatch.setattr(processes, "launch", launch)
    speedrun.main([str(config), "--recipe=best"])
    assert Tokenizer.load().vocab_size < 1000
    assert [plan.flops for plan in plans] == pytest.approx([plans[0].flops] * 3, rel=0.005)


def test_own_text_skips_fine_tuning_unless_there_are_conversations(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("text")
    flags = ["laptop", "--dry-run", f"--data={tmp_path / 'a.txt'}"]
    speedrun.main(flags)
    out = capsys.readouterr().out
    assert "scripts.chat_sft" not in out and "pass --chat-data" in out
    assert ". Download" not in out and "--only=bpb" in out and "pass --eval-bundle" in out
    world_chat.write_files(tmp_path, 50, seed=0)
    speedrun.main([*flags, f"--chat-data={tmp_path / 'train.jsonl'}"])
    assert capsys.readouterr().out.count(f"--data {tmp_path / 'train.jsonl'}") == 2


def test_the_speedruns_launcher_adds_no_traceback():
    done = python("-m", "scripts.launch", "--standalone", "--nproc-per-node=2", "-m", "scripts.base_train", check=False)
    assert (
        done.returncode == 1 and done.stderr.startswith("error: There is no tokenizer") and done.stderr.count("\n") == 1
    )
