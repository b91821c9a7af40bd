"""A run is never lost: exact resuming, signals, kills, full disks and other numbers of ranks."""

import errno
import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import CPU, ROOT, TINY, metrics, outcome, settings_of, signal_at, tiny_run, torchrun, train

from nanochat.checkpoint import catalog, checkpoint
from nanochat.common.errors import Stopped, UserError
from nanochat.common.runtime import Runtime
from nanochat.data import shards, world_chat
from nanochat.evals import bpb
from nanochat.objectives.batch import hidden_states
from nanochat.train import folder
from scripts import chat_sft

KILLS = int(os.environ.get("NANOCHAT_TEST_KILLS", 3))


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        ("", "float32"),
        ("--objective=diffusion --recipe=best", "float32"),
        ("--objective=block", "float32"),
        ("", "float16"),
    ],
)
def test_pretraining_resumes_bit_for_bit(small, flags, dtype):
    flags = [*flags.split(), "--num-iterations=9", "--eval-every=3", "--resume"]

    def start(tag):
        run = tiny_run(*flags, f"--model-tag={tag}", runtime=Runtime(dtype=getattr(torch, dtype)))
        if run.step == 0 and dtype == "float16":
            run.loss_scale.value.fill_(2.0**24)  # so that it overflows, and moves
        return run

    whole = start("whole")
    whole.train()
    for step in (2, 3, 7):
        signal_at(start("broken"), step)
        assert catalog.find("broken").step == step
    broken = start("broken")
    assert checkpoint.saved_steps(broken.folder) == [3, 7]
    broken.train()
    assert outcome(small, "broken") == outcome(small, "whole")
    assert broken.loss_scale.value == whole.loss_scale.value < 2**24
    assert checkpoint.saved_steps(broken.folder) == [9]
    start("broken").train()  # once more, when it is done
    assert outcome(small, "broken") == outcome(small, "whole")


@pytest.mark.parametrize("name", ["ar", "diffusion", "block"])
def test_fine_tuning_resumes_bit_for_bit_across_an_epoch(small, name):
    train(f"--objective={name}", "--max-seq-len=64")
    world_chat.write_files(small / "chat", 30, seed=0)
    flags = [
        f"--data={small / 'chat' / 'train.jsonl'}",
        "--eval-tokens=256",
        "--init-lr-frac=0.1",
        "--num-iterations=8",
    ]
    chat_sft.main(flags)
    tag = catalog.find().tag
    whole = outcome(small, tag, "sft")
    signal_at(chat_sft.prepare([*flags, "--overwrite"], CPU), 2)
    signal_at(chat_sft.prepare([*flags, "--resume"], CPU), 6)
    chat_sft.main([*flags, "--resume"])
    assert outcome(small, tag, "sft") == whole and whole[2] > 1
    world_chat.write_files(small / "chat", 31, seed=0)
    with pytest.raises(SystemExit, match="its data had SHA-256"):
        chat_sft.main([*flags, "--resume"])


def test_an_epoch_of_the_usual_tasks_resumes_too(upstream, base):
    flags = ["--eval-every=-1", "--eval-tokens=2048", "--chatcore-every=-1", "--mmlu-epochs=0", "--gsm8k-epochs=0"]
    chat_sft.main(flags)
    whole = outcome(base, "d4", "sft")
    signal_at(chat_sft.prepare([*flags, "--overwrite"], CPU), 2)
    chat_sft.main([*flags, "--resume"])
    assert outcome(base, "d4", "sft") == whole


def test_a_signal_in_an_evaluation_saves_and_reports_no_part_of_it(small, monkeypatch):
    run = tiny_run("--eval-every=2")
    batches = bpb.validation_batches

    def signalling_batches(*args):
        if run.step == 2:
            signal.raise_signal(signal.SIGINT)
        return batches(*args)

    monkeypatch.setattr(bpb, "validation_batches", signalling_batches)
    with pytest.raises(Stopped):
        run.train()
    assert catalog.find().step == 2 and [line["step"] for line in metrics(small, "d2")] == [0, 1]


def test_the_timer_keeps_its_last_two_until_the_run_ends_and_all_that_were_asked_for(small):
    flags = ["--save-minutes=0", "--save-every=3", "--num-iterations=8", "--resume"]
    signal_at(tiny_run(*flags), 7)
    folder = checkpoint.tag_dir("d2")
    assert checkpoint.saved_steps(folder) == [3, 5, 6, 7]
    train(*flags)
    assert checkpoint.saved_steps(folder) == [3, 6, 8]
    assert sorted(path.name for path in folder.glob("optim_*")) == [f"optim_00000{n}_rank0.pt" for n in (3, 6, 8)]
    assert settings_of().save_minutes == 30


def test_a_contradiction_is_refused_with_both_values(small):
    signal_at(tiny_run(), 2)
    for flag, message in [
        ("--matrix-lr=0.5", "--matrix-lr was 0.02 and is now 0.5"),
        ("--seed=1", "was 42 and is now 1"),
        ("--overwrite", "Pass one"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train("--resume", flag)
    first = shards.all_paths()[0]
    pq.write_table(pa.table({"text": ["other"]}), first)
    with pytest.raises(SystemExit, match="a training shard was .* and is now"):
        train("--resume")


@pytest.mark.parametrize("name", ["model_000003.pt", "optim_000003_rank0.pt"])
def test_one_wrong_bit_is_found_and_passed_over(small, name, capsys):
    signal_at(tiny_run("--save-every=2"), 3)
    path = checkpoint.tag_dir("d2") / name
    content = bytearray(path.read_bytes())
    stored = torch.load(path)
    tensor = stored["lm_head.weight"] if "model" in name else stored["state"][0]["exp_avg"]
    content[content.index(tensor.numpy().tobytes()) + 5] ^= 1
    path.write_bytes(content)
    train("--resume", "--save-every=2")
    out, err = capsys.readouterr()
    assert f"step 3 in {path.parent}: {name} is damaged" in err and "Resuming from step 2" in out


@pytest.mark.parametrize("victim", ["optim_000004", "model_000004"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(small, monkeypatch, victim):
    save = torch.save

    def fill_up(value, file):
        if victim in file.name:
            file.write(b"PK")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(value, file)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left.*--resume"):
        patch.setattr(torch, "save", fill_up)
        train("--save-every=2")
    assert [path.name for path in checkpoint.tag_dir("d2").iterdir() if "000004" in path.name] == []
    train("--resume")
    train("--model-tag=whole")
    assert outcome(small, "d2") == outcome(small, "whole")


def test_permanent_weights_outlive_their_optimizer_files(small, monkeypatch):
    train("--save-every=1")
    saved = [catalog.find(step=step) for step in (3, 4)]
    for each in saved:
        each.optimizer_path(0).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", None)
        train("--resume")  # it is finished
    saved[1].delete()
    before = saved[0].model_path.stat()
    train("--resume", "--save-every=1")
    assert saved[0].model_path.stat().st_mtime_ns == before.st_mtime_ns and catalog.find().step == 4
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    with pytest.raises(SystemExit, match="delete this very run each time"):
        train("--overwrite")


def test_a_rank_that_does_not_see_the_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "SHARING_SECONDS", 0)
    with pytest.raises(UserError, match="shared filesystem"):
        folder.check_shared(tmp_path, Runtime(rank=1))  # for which no rank 0 has left a sign


def test_a_checkpoint_that_would_run_code_is_refused(small):
    class Maker:
        def __reduce__(self):
            return open, (str(small / "made"), "w")

    train()
    torch.save({"x": Maker()}, catalog.find().model_path)
    with pytest.raises(UserError, match="holds more than tensors"):
        catalog.find().load(CPU)
    assert not (small / "made").exists()


def test_the_estimate_of_memory_covers_what_a_step_keeps(small):
    run = tiny_run("--depth=4", "--aspect-ratio=32", "--device-batch-size=8", "--no-compile")
    [batch] = run.stage.step_data(0).micro_batches
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        hidden = hidden_states(run.model.network, batch)
    weights = sum(parameter.nbytes for parameter in run.model.network.parameters())
    assert hidden.requires_grad and 1 < run.stage.plan.peak_bytes(1, 4) / (sum(kept.values()) + 3 * weights) < 1.6


# Under real torchrun


def launch(*torchrun_flags, flags, env=None):
    argv = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *torchrun_flags]
    argv += ["-m", "scripts.base_train", "--", *TINY, *flags]
    return psutil.Popen(
        argv, cwd=ROOT, env=os.environ | (env or {}), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.stdout.read()
        time.sleep(0.001)


def newest_step(tag):
    return max(checkpoint.saved_steps(checkpoint.tag_dir(tag)), default=0)


def kill_all(process):
    family = [*process.children(recursive=True), process]
    for each in family:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.communicate()  # the pipe closes when the last of them is gone


def test_restarted_workers_do_not_find_the_dead_ones_addresses():
    out = torchrun(2, "--max-restarts=2", ROOT / "tests" / "restarting_worker.py").stdout
    assert out.splitlines() == [f"met in attempts {[attempt] * 2}" for attempt in range(3)]


def test_two_ranks_come_through_kills_a_signal_and_a_restart_on_two_nodes(small, tmp_path):
    steps = 6 * KILLS + 60
    rng = random.Random(0)
    flags = ["--objective=diffusion", "--recipe=best", f"--num-iterations={steps}", "--resume", "--eval-every=20"]
    torchrun(2, "-m", "scripts.base_train", "--", *TINY, *flags, "--model-tag=whole")
    flags = [*flags, "--model-tag=broken", "--save-minutes=0"]
    folder = checkpoint.tag_dir("broken")
    in_a_save = 0
    for kill in range(KILLS):
        goal = newest_step("broken") + 1
        process = launch("--standalone", "--nproc-per-node=2", flags=flags)
        wait_for(lambda goal=goal: newest_step("broken") >= goal, process)
        time.sleep(rng.uniform(0, 0.05))
        if kill % 2:
            wait_for(lambda: any(folder.glob(".*.pt.*.tmp")), process)
        kill_all(process)
        in_a_save += any(folder.glob(".*.tmp")) or any(
            int(p.name[6:12]) > newest_step("broken") for p in folder.glob("optim_*")
        )
    print(f"{in_a_save} of {KILLS} kills cut a save short")
    assert in_a_save

    before = len(metrics(small, "broken"))
    process = launch("--standalone", "--nproc-per-node=2", flags=flags[:-1])
    wait_for(lambda: (folder / "metrics.jsonl").read_text().count("\n") > before + 2, process)
    process.terminate()
    assert process.wait() != 0
    assert f"Stopped at step {len(metrics(small, 'broken'))}," in process.stdout.read()
    assert newest_step("broken") == len(metrics(small, "broken")) > before

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    nodes = [
        "--nnodes=2",
        "--nproc-per-node=1",
        "--max-restarts=3",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
    ]
    goal = newest_step("broken") + 1
    agents = [launch(*nodes, flags=flags, env={"OMP_NUM_THREADS": "1"}) for _ in range(2)]
    try:
        wait_for(lambda: newest_step("broken") >= goal, agents[0])
        agents[1].children()[0].kill()
        outputs = [agent.communicate(timeout=200)[0] for agent in agents]
    finally:
        for agent in (agent for agent in agents if agent.poll() is None):
            kill_all(agent)
    assert [agent.returncode for agent in agents] == [0, 0] and "".join(outputs).count("Resuming from") == 2, outputs
    assert outcome(small, "broken") == outcome(small, "whole") and not any(folder.glob(".*.tmp"))


def test_a_run_goes_from_two_ranks_to_three_and_to_one_with_no_step_sent_twice(small, tmp_path, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "WANDB_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    flags = [
        *TINY,
        "--total-batch-size=768",
        "--num-iterations=6",
        "--save-every=2",
        "--eval-every=1",
        "--resume",
        "--run=x",
    ]
    for ranks, crash_at in ((2, 2), (3, 4), (1, 6)):
        done = torchrun(ranks, "-m", "scripts.base_train", "--", *flags)
        assert catalog.find().meta["world_size"] == ranks and (ranks == 2 or f"from step {crash_at - 2}" in done.stdout)
        for step in range(crash_at + 2, 7, 2):  # as if it had died before it could save these
            checkpoint.Checkpoint(checkpoint.tag_dir("d2"), step).delete()
    assert [line["step"] for line in metrics(small, "d2")] == list(range(7))
    logs = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1 and len(logs) == 3  # one run, rank 0's alone
    assert [b"total_training_flops" in log.read_bytes() for log in logs] == [True, False, False]
