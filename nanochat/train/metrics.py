"""A run's figures: one JSON line a step in metrics.jsonl, and wandb if the run has a name."""

import json
from pathlib import Path
from typing import Any

from nanochat.errors import UserError
from nanochat.files import write_text

# For each stage: the wandb project, and the steps between training figures there. Evaluations always go.
WANDB = {"base": ("nanochat", 100), "sft": ("nanochat-sft", 10)}


class Metrics:
    def __init__(self, folder: Path, source: str, first_step: int, config: dict[str, Any]):
        project, self.every = WANDB[source]
        self.wandb = None if config["run"] == "dummy" else _start_wandb(project, config)
        self.path = folder / "metrics.jsonl"
        # Keep what led up to `first_step`. A last line with no newline was cut short.
        lines = self.path.read_text(encoding="utf-8").split("\n")[:-1] if first_step and self.path.exists() else []
        write_text(self.path, "".join(line + "\n" for line in lines if json.loads(line)["step"] < first_step))

    def log(self, record: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        if self.wandb and (record["step"] % self.every == 0 or record.keys() & {"val/bpb", "core_metric"}):
            self.wandb.log(record)

    def finish(self) -> None:
        if self.wandb:
            self.wandb.finish()


def _start_wandb(project: str, config: dict[str, Any]) -> Any:
    import wandb

    try:
        return wandb.init(project=project, name=config["run"], config=config)
    except wandb.Error as error:
        raise UserError(f"wandb did not start ({error}). Run `wandb login`, or set WANDB_MODE=offline.") from error
