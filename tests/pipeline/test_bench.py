"""The commands that measure speed: bench and infer_bench."""

import json
import shutil

from helpers import TINY, read_json
from pytest import approx

from scripts import bench, infer_bench, speedrun


def test_bench_measures_every_part_and_the_plan_shows_its_hours(chatty, tmp_path, capsys):
    config = tmp_path / "few.toml"
    training_settings = [flag.removeprefix("--") for flag in TINY]
    config.write_text("\n".join(["[tok_train]", "vocab-size = 512", "[base_train]", *training_settings]))
    shutil.rmtree(chatty / "base_checkpoints")
    shutil.rmtree(chatty / "chatsft_checkpoints")

    sizes = ["--repeats=1", "--decode-tokens=4", "--prompt-tokens=4", "--batch-sizes=2", "--max-per-task=1"]
    bench.main([f"--config={config}", *sizes, f"--json={tmp_path / 'out.json'}"])
    results = read_json(tmp_path / "out.json")
    for objective in ("ar", "diffusion", "block"):
        assert results[objective].keys() == {"train", "trained", "core_items_a_second", "decoding", "server"}
        assert [each["clients"] for each in results[objective]["server"]["throughput"]] == [1, 16]
    training = results["ar"]["train"]
    assert training["projected_seconds"] == approx(4 * 256 / training["tokens_a_second"]["median"])

    (chatty / "base_data_climbmix").rename(chatty / "base_data")
    capsys.readouterr()
    speedrun.main([str(config), "--dry-run", "--recipe=best", "--rl"])
    plan = capsys.readouterr().out
    assert plan.count("by bench") == 3
    assert plan.count("scripts.chat_rl") == 3
    assert "diffusion-best-d2" in plan


def test_infer_bench_ends_with_json(chatty, capsys):
    infer_bench.main(["-g", "d2", "--decode-tokens=4", "--batch-sizes=1,2", "--repeats=1"])
    last_line = capsys.readouterr().out.splitlines()[-1]
    results = json.loads(last_line)["results"]
    figures = [(result["batch_size"], result["prompt_tokens"], result["tokens_a_pass"]) for result in results]
    assert figures == [(1, 60, 1), (2, 60, 1)]
