"""The grid of a sweep, what it refuses before it starts, and where its runs would train."""

import shlex

import pytest
from helpers import FEW_STEPS, read_json, settings_of

from nanochat.pipeline import sweep_grid
from nanochat.pipeline.machine import named_machine
from nanochat.pipeline.sweep_processes import split_machine
from scripts import sweep

NODE = ["--config=sweep-node", "--gpu=h100", "--nproc=8", "--set=base_train.total-batch-size=8388608"]  # few steps


def plan_of(*flags):
    return sweep.make_plan("s", sweep.build_parser().parse(list(flags)))


def grid_of(objectives, *varied, seeds=(1,)):
    entries = [sweep_grid.parse_entry(word) for word in objectives.split(",")]
    return sweep_grid.make_grid("s", entries, sweep_grid.parse_varied(list(varied)), list(seeds))


def test_each_method_is_compared_with_ar_under_the_same_flags():
    grid = grid_of("block,ar", "matrix-lr=0.1,0.2", "depth=2,3", "block-size=4,8", "warmup-steps=5")
    assert len(grid) == 4 + 8  # AR has no block size
    assert {run.cell.budget for run in grid} == {"depth=2", "depth=3"}
    references = {run.cell.method: run.cell.reference for run in grid}
    assert references["block matrix-lr=0.2 block-size=8"] == "ar matrix-lr=0.2"
    assert references["ar matrix-lr=0.2"] == references["ar matrix-lr=0.1"] == "ar matrix-lr=0.1"


def test_an_objective_can_have_budgets_of_its_own():
    grid = grid_of("ar,ar:dropout=0.1,diffusion:num-epochs=8/32", "num-epochs=2,4")
    assert [run.cell.name for run in grid[2:]] == [
        *("ar dropout=0.1 num-epochs=2", "ar dropout=0.1 num-epochs=4"),
        *("diffusion num-epochs=8", "diffusion num-epochs=32"),
    ]
    assert {run.cell.method for run in grid} == {"ar", "ar dropout=0.1", "diffusion"}
    assert {run.cell.reference for run in grid} == {"ar"}


def test_a_larger_grid_keeps_the_tags_of_a_smaller_one():
    smaller = grid_of("diffusion", "depth=2", "dropout=0.1")
    larger = grid_of("ar,diffusion", "dropout=0,0.1", "depth=2,3", seeds=(1, 2))
    assert smaller[0].tag in [run.tag for run in larger]


def test_the_printed_commands_train_what_was_asked_for(small, tmp_path, capsys):
    table = '[sweep]\nobjectives = ["ar", "diffusion:shift=true"]\nvary = ["target-flops=1,2", "depth=3"]\nseeds = [3]'
    (tmp_path / "few.toml").write_text(FEW_STEPS + table)
    flags = [f"--config={tmp_path / 'few.toml'}", "--vary", "target-flops=1e10,2e10", f"--json={tmp_path / 'out.json'}"]
    files = set(small.rglob("*"))
    sweep.main([*flags, "--dry-run"])
    assert set(small.rglob("*")) == files

    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines() if line.startswith("python -m")]
    by_tag = {settings.tag: settings for settings in (settings_of(*command[3:]) for command in commands)}
    runs = read_json(tmp_path / "out.json")["runs"]
    assert len(runs) == len(by_tag) == 4
    for run in runs:
        settings = by_tag[run["tag"]]
        assert (settings.objective, settings.seed, settings.depth) == (run["objective"], 3, 3)
        assert settings.options == ({"shift": True} if run["objective"] == "diffusion" else {})
        assert settings.num_iterations == -1  # the config's would have won over the FLOPs
        assert run["training_flops"] == pytest.approx(run["flags"]["target-flops"], rel=0.05)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--objectives=difusion", "Did you mean diffusion"),
        ("--vary=dept=2,3", "Did you mean depth"),
        ("--vary=depth", "as in --vary depth=4,6"),
        ("--vary=depth=2,x", "depth=x: .* whole number"),
        ("--vary=seed=1,2", "Use --seeds"),
        ("--vary=block-size=4,8", "an option of block"),
        ("--vary num-iterations=2,3 target-flops=1e9", "only one can count"),
        ("--objectives=ar:depth=3:dropout=0.1,ar:dropout=0.1:depth=3", "both be saved as"),
        ("--vary=total-batch-size=512,500", r"=500: The total batch .* Use total-batch-size=512 \(in --vary"),
        ("--vary=overwrite=true", "would delete"),
        ("--gpu=h100", "Add --dry-run"),
        ("--name=../up", "expected letters"),
        ("", "nanochat tok_train --config"),
    ],
)
def test_a_mistake_is_refused_before_any_run_starts(flags, message, config, base):
    with pytest.raises(SystemExit, match=message):
        sweep.main([f"--config={config}", "--set=compare.only=bpb", *flags.split()])
    assert not base.exists()


def test_a_run_that_repeats_its_text_is_validated_often_enough_to_find_its_best(small, config):
    flags = [f"--config={config}", "--objectives=ar", "--set=base_train.eval-every=-1"]
    once, repeated = plan_of(*flags, "--vary", "unique-tokens=-1,8192", "num-iterations=96").runs
    assert once.plan.settings.eval_every == -1
    assert once.plan.settings.eval_tokens == repeated.plan.settings.eval_tokens
    assert repeated.plan.steps // repeated.plan.settings.eval_every == 12
    unsized = plan_of("--config=sweep-laptop", "--objectives=ar", "--vary=unique-tokens=8192")
    assert {run.plan.settings.eval_tokens for run in unsized.runs} == {65_536}


def test_small_runs_get_a_gpu_each_and_those_that_would_outlast_them_get_torchrun():
    plan = plan_of(*NODE, "--objectives=ar,diffusion", "--vary=depth=8,12,24")
    assert {(run.plan.config.n_layer, run.ranks) for run in plan.runs} >= {(8, 1), (24, 8)}
    for run in plan.runs:
        assert run.stage.command[0] == ("torchrun" if run.ranks > 1 else "python")
        assert run.plan.divides(run.ranks)
    assert plan.scoring.command[:4] == ["torchrun", "--standalone", "--nproc-per-node", "8"]

    eight_alike = plan_of(*NODE, "--vary=depth=20")
    assert {run.ranks for run in eight_alike.runs} == {1}
    assert eight_alike.training_seconds() == max(run.stage.seconds for run in eight_alike.runs)


def test_a_run_that_does_not_fit_one_gpu_gets_torchrun():
    flags = ["--objectives=ar", "--vary", "depth=26", "num-iterations=1", "--gpu=4090"]
    assert {run.ranks for run in plan_of(*NODE, *flags).runs} == {8}


def test_lanes_keep_to_the_gpus_that_the_user_allowed(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    lanes = split_machine(named_machine("h100", 3), 2)
    assert [lane["CUDA_VISIBLE_DEVICES"] for lane in lanes] == ["4", "6"]
