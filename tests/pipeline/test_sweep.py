"""Whole sweeps, with real processes."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from helpers import ROOT, metrics, read_json

from nanochat.checkpoint import catalog
from scripts import sweep


def test_one_configuration_under_two_names_finds_no_winner_and_a_failed_run_stops_no_other(small, config, capsys):
    flags = [f"--config={config}", "--objectives=ar:matrix-lr=0.02,ar:embedding-lr=1e38,ar", "--seeds=1,2"]
    flags.append(f"--set=compare.eval-bundle={small / 'eval_bundle'}")
    with pytest.raises(SystemExit, match=r"2 of 6 run\(s\) failed"):
        sweep.main([*flags, "--nproc=2"])
    output = " ".join(capsys.readouterr().out.split())
    assert "was not finite" in output  # from the failed run's log

    record = read_json(small / "sweeps" / "few" / "results.json")
    assert record["failed"] == [f"few_ar_embedding-lr-1e38_seed-{seed}" for seed in (1, 2)]
    bpb = [run["bpb"] for run in record["runs"]]
    assert bpb[:2] == bpb[4:] and bpb[0] != bpb[1] and bpb[2:4] == [None, None]
    assert record["runs"][0]["core"] is not None
    page = (small / "sweeps" / "few" / "report.html").read_text()
    for text in (output, page):
        assert "cannot be told apart" in text and "2 seeds each" in text
        assert "is ahead" not in text
    assert record["failed"][0] in page
    assert "nanochat sweep --config=few.toml" in page and "autoregressive (AR)" in page
    assert str(config.parent) not in page


def test_a_sweep_that_is_killed_and_run_again_ends_with_the_same_results(small, config, tmp_path, monkeypatch, capsys):
    """The longer run overfits, and the shorter one waits while that one is killed."""
    flags = [f"--config={config}", "--objectives=ar", "--vary", "unique-tokens=1024", "num-epochs=1,30"]
    flags += ["--set=base_train.warmup-steps=1", "--set=base_train.unembedding-lr=0.3", "--set=compare.only=bpb"]
    undisturbed = shutil.copytree(small, tmp_path / "undisturbed")
    tag = "few_ar_num-epochs-30_unique-tokens-1024_seed-42"
    log = small / "base_checkpoints" / tag / "metrics.jsonl"

    command = [sys.executable, "-m", "scripts.sweep", *flags]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        while not log.exists() or log.read_text().count("\n") < 5:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.01)
        [worker] = psutil.Process(process.pid).children()
        worker.suspend()  # so that it cannot finish first
        with pytest.raises(SystemExit, match="is running already"):
            sweep.main(flags)
        os.kill(process.pid, signal.SIGKILL)
    worker.resume()
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        psutil.wait_procs([worker], timeout=0.1)
    assert not catalog.find(tag).meta["finished"]
    sweep.main(flags)
    assert "Resuming from step" in (small / "sweeps" / "few" / "logs" / f"{tag}.log").read_text()

    monkeypatch.setenv("NANOCHAT_BASE_DIR", str(undisturbed))
    sweep.main(flags)
    record = read_json(undisturbed / "sweeps" / "few" / "results.json")
    assert record == read_json(small / "sweeps" / "few" / "results.json")

    validations = {line["step"]: line["val/bpb"] for line in metrics(undisturbed, tag)[1:] if "val/bpb" in line}
    assert record["runs"][1]["step"] == min(validations, key=validations.get) < max(validations)
    assert (undisturbed / "sweeps" / "few" / "bpb-epochs-1024.svg").exists()

    # Finished runs are skipped, but not one that was killed between its last checkpoint and its last validation.
    capsys.readouterr()
    sweep.main([*flags, "--dry-run"])
    assert "scripts.base_train" not in capsys.readouterr().out
    log = undisturbed / "base_checkpoints" / tag / "metrics.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    sweep.main([*flags, "--dry-run"])
    assert capsys.readouterr().out.count("scripts.base_train") == 1
