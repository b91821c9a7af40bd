"""A rehearsal: every stage at its real shape, for a few steps and items, in a scratch base directory."""

import json
import math
import os
import re
import shutil
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from nanochat.checkpoint import catalog, checkpoint
from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.common import timings
from nanochat.common.errors import UserError
from nanochat.common.files import base_dir
from nanochat.common.timings import Timing
from nanochat.pipeline import processes
from nanochat.pipeline.kernels import Comparison
from nanochat.pipeline.schedule import StageSchedule
from nanochat.pipeline.setup import PlannedModel
from nanochat.pipeline.stage import Stage, TrainingRun, python

# What the scratch directory takes from the real one, by links.
INPUTS = ("tokenizer", "base_data_climbmix", "base_data", "eval_bundle", "task_data", "hub")
# Of a loss, between a run and its resumed self. Some of a card's kernels are not deterministic.
RESUME_TOLERANCES = {"cpu": 1e-5, "mps": 0.01, "cuda": 0.01}
REPLY_SECONDS = 600
PROMPT = "Hello"


@dataclass
class Measured:
    """Of one stage's rehearsal."""

    seconds: float  # by the clock, of the run that the projection goes by
    timings: list[Timing] = field(default_factory=list)
    spent: float = 0.0  # on all its runs
    training_speed: str = ""


@dataclass
class Findings:
    """They grow as the rehearsal goes, so that one that fails can still report."""

    stages: dict[str, Measured] = field(default_factory=dict)  # by name
    checks: list[str] = field(default_factory=list)  # a sentence for each that has passed
    epoch_steps: dict[str, int] = field(default_factory=dict)  # of SFT, by tag
    at_work: str = ""  # what is being rehearsed, until all is done


def rehearse_inputs(schedule: StageSchedule, findings: Findings) -> None:
    """These stages run for real, and the real run will find them done."""
    for stage in schedule.inputs:
        if stage.needed_to_rehearse and not stage.done:
            _announce(stage.name, findings)
            started = time.perf_counter()
            processes.run_stage(stage)
            seconds = time.perf_counter() - started
            findings.stages[stage.name] = Measured(seconds, [Timing("download", stage.download, seconds)], seconds)


def rehearse_models(schedule: StageSchedule, findings: Findings) -> None:
    """Run the training and evaluation stages in order, and then generate and serve with what they made."""
    models = {model.tag: model for model in schedule.setup.models}
    with _scratch_base_dir(schedule):
        for stage in schedule.models:
            run = stage.training
            if run and run.source == "base":
                _compare_kernels(models[run.tag], run, schedule, findings)
                _announce(stage.name, findings)
                measured = _train_and_resume(stage, run, schedule, findings)
            else:
                _announce(stage.name, findings)
                measured = _timed_run(stage.name, stage.command + stage.rehearsal_flags)
            findings.stages[stage.name] = measured
            if run:
                measured.training_speed = _training_speed(run)
            if run and run.source == "sft":
                epochs = _last_checkpoint(run).meta["epochs"]
                assert epochs
                findings.epoch_steps[run.tag] = math.ceil(run.rehearsed_steps / epochs)
        _generate(schedule.served[0], schedule, findings)
        _serve(schedule.served, findings)
    findings.at_work = ""


def _announce(name: str, findings: Findings) -> None:
    findings.at_work = name
    print(f"\n== Rehearsal: {name}", flush=True)


@contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    """For this process and those that it starts."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


@contextmanager
def _scratch_base_dir(schedule: StageSchedule) -> Iterator[None]:
    """On the real run's disk. What a killed rehearsal left there is deleted by the next."""
    real = base_dir().absolute()
    scratch = real / "rehearsal.tmp"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        # A model that the config converts is an input too, unless this run makes it.
        named = [model.plan.settings.init_from for model in schedule.setup.models]
        parents = {catalog.split_name(name)[0] for name in named if name} - set(schedule.setup.tags)
        names = list(INPUTS)
        for tag, source in map(catalog.split_source, parents):
            if "/" not in tag:  # which a folder or a repository has
                names.append(f"{checkpoint.root_dir(source).name}/{tag}")
        for name in [name for name in names if (real / name).exists()]:
            (scratch / name).parent.mkdir(exist_ok=True)
            (scratch / name).symlink_to(real / name)
        with _environment("NANOCHAT_BASE_DIR", str(scratch)):
            yield
    finally:
        shutil.rmtree(scratch)  # it follows no links


def _timed_run(name: str, command: list[str]) -> Measured:
    path = base_dir() / "timings.jsonl"
    path.write_bytes(b"")
    started = time.perf_counter()
    with _environment(timings.VARIABLE, str(path)):
        processes.run_stage(Stage(name, command=command))
    seconds = time.perf_counter() - started
    return Measured(seconds, timings.read(path), seconds)


def _compare_kernels(model: PlannedModel, run: TrainingRun, schedule: StageSchedule, findings: Findings) -> None:
    if not run.compiles and schedule.setup.machine.kind != "cuda":
        findings.checks.append(f"Kernels of {model.tag}: the run uses the plain ones, uncompiled.")
        return
    name = f"Check the kernels of {model.tag}"
    _announce(name, findings)
    path = base_dir() / "kernels.json"
    rows = model.plan.settings.device_batch_size
    command = python("check_kernels", *model.flags, f"--device-batch-size={rows}", f"--json={path}")
    findings.stages[name] = _timed_run(name, command)
    comparison = Comparison(**json.loads(path.read_bytes()))
    findings.checks.append(f"Kernels of {model.tag}, against the plain ones: {comparison.describe()}.")


def _last_checkpoint(run: TrainingRun) -> Checkpoint:
    return Checkpoint(checkpoint.tag_dir(run.tag, run.source), run.rehearsed_steps)


def _step_metrics(run: TrainingRun, key: str) -> list[float]:
    lines = (checkpoint.tag_dir(run.tag, run.source) / "metrics.jsonl").read_bytes().splitlines()
    return [json.loads(line)[key] for line in lines[: run.rehearsed_steps]]


def _training_speed(run: TrainingRun) -> str:
    """Medians of the trainer's own figures. It has no MFU for a device whose peak is unknown."""
    speed = f"{statistics.median(_step_metrics(run, 'train/dt')):.2f} s a step"
    if run.source == "rl":
        return speed
    speed += f", {statistics.median(_step_metrics(run, 'train/tok_per_sec')):,.0f} tokens/s"
    mfu = statistics.median(_step_metrics(run, "train/mfu"))
    return f"{speed}, MFU {mfu:.0f}%" if mfu else speed


def _train_and_resume(stage: Stage, run: TrainingRun, schedule: StageSchedule, findings: Findings) -> Measured:
    """Train, go back to the middle, and train the second half again: its losses must be the same.

    The second run is the one that is measured. Like the real run, it finds the compiler's cache filled.
    """
    middle = run.rehearsed_steps // 2
    command = stage.command + stage.rehearsal_flags
    first = _timed_run(stage.name, [*command, f"--save-every={middle}", "--core-metric-every=-1", "--sample-every=-1"])
    unbroken = _step_metrics(run, "train/loss_step")
    _last_checkpoint(run).delete()

    _announce(f"{stage.name}, resumed", findings)
    second = _timed_run(stage.name, command)
    resumed = _step_metrics(run, "train/loss_step")
    Checkpoint(checkpoint.tag_dir(run.tag), middle).delete()

    difference = max(abs(again - before) / before for again, before in zip(resumed, unbroken, strict=True))
    if difference > RESUME_TOLERANCES[schedule.setup.machine.kind]:
        raise UserError(
            f"After resuming at step {middle}, {run.tag}'s losses were {resumed[middle:]}, and without the break "
            f"{unbroken[middle:]}. A long run would not survive an interruption unchanged. Please report this."
        )
    kernels = _last_checkpoint(run).meta["kernels"]
    findings.checks.append(
        f"Training of {run.tag}: {kernels['attention']}; {'compiled' if kernels['compiled'] else 'not compiled'}"
        f"{'; fp8' if kernels['fp8'] else ''}. The loss went from {unbroken[0]:.3f} to {unbroken[-1]:.3f} in "
        f"{run.rehearsed_steps} steps. Resumed at step {middle}, it differed by at most {difference:.1e}."
    )
    return replace(second, spent=first.seconds + second.seconds)


def _generate(model: str, schedule: StageSchedule, findings: Findings) -> None:
    name = f"Generate with {model}"
    _announce(name, findings)
    path = base_dir() / "generated.json"
    source = "sft" if schedule.setup.request.has_chat else "base"
    flags = ["-i", source, "-g", model, "-p", PROMPT, "-m", "16", f"--json={path}"]
    findings.stages[name] = _timed_run(name, python("generate", *flags))
    result = json.loads(path.read_bytes())
    findings.checks.append(f"Generation: {model} wrote {result['tokens']} tokens in {result['forward_passes']} passes.")


def _serve(models: list[str], findings: Findings) -> None:
    """Start the chat server on a free port of this machine, and ask it for one reply."""
    name = "Serve one request"
    _announce(name, findings)
    started = time.perf_counter()
    command = python("chat_web", "--port=0", *(f"--model-tag={model}" for model in models))
    with processes.start(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            address = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())
            if not address:
                raise UserError("The chat server did not start. The cause is above.")
            reply = _ask(address[0])
        finally:
            server.terminate()
    seconds = time.perf_counter() - started
    findings.stages[name] = Measured(seconds, spent=seconds)
    findings.checks.append(f"Serving: the server loaded {len(models)} model(s), and replied with {reply} tokens.")


def _ask(address: str) -> int:
    """Returns the number of tokens in the reply."""
    body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 16}
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ.get('NANOCHAT_API_KEY', '')}"}
    request = urllib.request.Request(f"{address}/v1/chat/completions", json.dumps(body).encode(), headers)
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(request, timeout=REPLY_SECONDS) as response:
        return json.load(response)["usage"]["completion_tokens"]
