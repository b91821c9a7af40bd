"""Flags, configs and messages."""

import pytest
from helpers import TINY, python, settings_of

from nanochat.common.configs import PRESET_DIR
from nanochat.train.plan import make_plan
from scripts import __main__ as cli
from scripts import base_eval, compare


def test_flags_beat_an_objectives_table_which_beats_the_commands(config):
    assert settings_of(f"--config={config}").num_iterations == 3
    assert settings_of("--objective=diffusion", f"--config={config}").num_iterations == 6
    assert settings_of("--num-iterations", "9", "--objective=diffusion", f"--config={config}").num_iterations == 9
    plan = make_plan(settings_of("--config=laptop", "--target-flops=1.5e13"), 4096)
    assert plan.flops == pytest.approx(1.5e13, rel=0.01)
    assert settings_of("--config=laptop", "--target-param-data-ratio=12").num_iterations == -1
    config.write_text("[base_train]\r\nobjective = 'diffusion'\r\ndiffusion.head_dim = 8\r\n", encoding="utf-8-sig")
    assert settings_of(f"--config={config}").head_dim == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[base_train]\ndept = 3", "unknown key dept. Did you mean depth"),
        ("[base_train.diffusion]\ndept = 3", "unknown key dept"),
        ("[base_trian]", "Did you mean base_train"),
        ("[base_train.difusion]", "Did you mean diffusion"),
        ("depth = 3", "outside any table"),
        ("[base_train]\ndepth = 2.5", "depth = 2.5 will not do"),
        ("[base_train]\nno-compile = 'no'", "expected true or false"),
        ("[base_train]\nobjective = 'gan'", "expected one of ar, diffusion"),
        ("[base_train]\ndepth =", "not valid UTF-8 TOML"),
    ],
)
def test_a_wrong_config_says_what_to_do(config, text, message):
    config.write_text(text)
    with pytest.raises(SystemExit, match=message):
        cli.main(["base_train", f"--config={config}"])


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("base_train", "no tokenizer .* scripts.tok_train"),
        ("tok_train", "0 shard.* nanochat.dataset .* scripts.data_import"),
        ("base_eval", "no whole checkpoint.* scripts.base_train"),
        ("compare d2", "no whole checkpoint tagged d2"),
        ("compare", "Name each model"),
        ("base_train --dept=3", "Did you mean --depth"),
        ("base_train --depth=0", "--depth: expected a whole number"),
        ("base_train --matrix-lr=nan", "--matrix-lr: expected a number"),
        ("base_train --config=lapto", "Did you mean laptop"),
        ("base_eval --eval=cor", "Did you mean core"),
        ("tok_train --vocab-size=100", "at least 265"),
        ("data_import nowhere", "does not exist"),
        ("speedrun laptop --eval-bundle=nowhere", "neither a folder nor a zip"),
        ("speedrun demo --objectives=ar,difusion", "Did you mean diffusion"),
        ("speedrun demo --nproc=3", "total batch"),
        ("basetrain", "Did you mean base_train"),
    ],
)
def test_a_mistake_says_what_to_do(argv, message, base):
    with pytest.raises(SystemExit, match=message):
        cli.main(argv.split())
    assert not base.exists()


def test_a_mistake_is_one_line_and_no_traceback():
    done = python("-m", "scripts.base_train", *TINY, check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)


def test_what_a_run_will_need_is_checked_before_it_trains(small):
    for flag, message in [("--eval-every=9", "--eval-tokens=1 is less"), ("--core-metric-every=9", "nor a zip")]:
        with pytest.raises(SystemExit, match=message):
            cli.main(["base_train", *TINY, flag, "--eval-tokens=1", "--eval-bundle=nowhere"])
    assert not (small / "base_checkpoints").exists()


@pytest.mark.parametrize("name", sorted(cli.COMMANDS.keys() - {"lm_eval"}))
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit) as exit:
        cli.main([name, "--help"])
    assert exit.value.code == 0 and f"nanochat {name}" in capsys.readouterr().out


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESET_DIR.glob("*.toml") if "sweep" not in path.stem))
def test_presets_give_diffusion_twice_the_tokens_and_nothing_else(preset):
    ar = make_plan(settings_of(f"--config={preset}", "--objective=ar"), 32768)
    diffusion = make_plan(settings_of(f"--config={preset}", "--objective=diffusion"), 32768)
    assert diffusion.tokens == 2 * ar.tokens
    assert (diffusion.batch_size, diffusion.learning_rates) == (ar.batch_size, ar.learning_rates)
    assert diffusion.weight_decay == ar.weight_decay
    of_base_eval = vars(base_eval.build_parser().parse([f"--config={preset}"]))
    of_compare = vars(compare.build_parser().parse([f"--config={preset}"]))
    for key in ("max_per_task", "max_split_tokens", "device_batch_size"):
        assert of_base_eval[key] == of_compare[key]
