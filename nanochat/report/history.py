"""The speedruns and evaluations behind the models of a base directory, kept so that a report can give their commands.

A training run needs no such record, for its checkpoints hold all its settings.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from nanochat.checkpoint.checkpoint import Checkpoint, newest
from nanochat.common.files import base_dir, json_digest, write_json
from nanochat.common.invocation import Invocation
from nanochat.evals import evaluated_model, store


class SpeedrunRecord(TypedDict):
    invocation: Invocation
    runs: list[str]  # the `_fingerprint` of each run that it trained, or found trained as it would have


class EvaluationRecord(TypedDict):
    invocation: Invocation
    models: list[str]  # the names of all that it loaded


def _speedruns_path() -> Path:
    return base_dir() / "speedruns.json"


def speedruns() -> list[SpeedrunRecord]:
    """From the earliest to the latest."""
    path = _speedruns_path()
    return json.loads(path.read_bytes()) if path.exists() else []


def record_speedrun(invocation: Invocation, run_folders: Iterable[Path]) -> None:
    """Note that this speedrun makes the runs that are now in these folders."""
    runs = [fingerprint for fingerprint in map(_fingerprint, run_folders) if fingerprint]
    others = [record for record in speedruns() if record["invocation"] != invocation]
    write_json(_speedruns_path(), [*others, SpeedrunRecord(invocation=invocation, runs=runs)])


def speedrun_of(model: Checkpoint) -> Invocation | None:
    """The latest speedrun that makes this model's run. There is none if the run has since been trained otherwise."""
    fingerprint = _fingerprint(model.folder)
    return next((record["invocation"] for record in reversed(speedruns()) if fingerprint in record["runs"]), None)


def _fingerprint(run_folder: Path) -> str | None:
    last = newest(run_folder)
    return json_digest([run_folder.name, last.meta]) if last else None


def record_evaluation(invocation: Invocation, models: list[Checkpoint]) -> None:
    """It is kept beside each model's results, and goes out of date with them."""
    record = EvaluationRecord(invocation=invocation, models=[model.name for model in models])
    settings = [invocation["command"], invocation["arguments"]]
    for model in models:
        store.record(evaluated_model.identity(model), "command", settings, record)


def evaluations_of(model: Checkpoint) -> list[EvaluationRecord]:
    return store.recorded(evaluated_model.identity(model), "command")
