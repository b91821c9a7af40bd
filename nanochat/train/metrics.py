"""A run's figures: one JSON line a step in metrics.jsonl, and wandb if the run has a name."""

import json
import os
import uuid
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from nanochat.checkpoint.meta import UserConfig
from nanochat.common.errors import UserError
from nanochat.common.files import write_json, write_jsonl
from nanochat.train.settings import CommonSettings

# A step's line is made of the four records below, in their order. The last line has only the first two.

LogLine = dict[str, Any]
LOG_FILE = "metrics.jsonl"

# Where the run stands before the update.
Standing = TypedDict(
    "Standing",
    {"step": int, "total_training_time": float, "total_training_flops": int, "val/bpb": float},
    total=False,
)

# The stage's evaluations of those weights. Their keys, such as pass@4 or chatcore/MMLU, depend on the flags.
Evaluations = dict[str, float | dict[str, float] | None]

# The update itself.
StepMetrics = TypedDict(
    "StepMetrics",
    {
        "train/loss": float,  # a moving average
        "train/loss_step": float,
        "train/lrm": float,  # the learning rates' multiplier
        "train/dt": float,  # seconds
        "train/epoch": int,
        "train/peak_memory": int,  # bytes
        "train/tok_per_sec": float,  # this and the next are left out in RL
        "train/mfu": float,  # percent
    },
    total=False,
)


class RolloutMetrics(TypedDict):
    """Of the replies that a step of RL learns from."""

    reward: float
    sequence_length: float
    lrm: float


class WandbProject(NamedTuple):
    name: str
    every: int  # steps between the lines that are sent. A line with one of ALWAYS_SENT is sent too.


WANDB_PROJECTS = {
    "base": WandbProject("nanochat", every=100),
    "sft": WandbProject("nanochat-sft", every=10),
    "rl": WandbProject("nanochat-rl", every=1),
}
ALWAYS_SENT = {"val/bpb", "core_metric", "chatcore_metric"}


class WandbState(TypedDict):
    """wandb.json. wandb cannot take steps back, so a resumed run, which repeats them exactly, skips what was sent."""

    id: str
    step: int  # the last that was sent
    project: NotRequired[str]  # older files lack this and the next
    settings: NotRequired[UserConfig]


class MetricsLog:
    """Only rank 0 has one."""

    def __init__(self, folder: Path, source: str, first_step: int, settings: CommonSettings):
        self.path = folder / LOG_FILE
        self.project = WANDB_PROJECTS[source]
        self.sent_path = folder / "wandb.json"
        project = os.environ.get("WANDB_PROJECT") or self.project.name
        self.sent = WandbState(id=uuid.uuid4().hex[:12], step=-1, project=project, settings=settings.to_json())
        continues_a_run = (first_step > 0 or settings.resume) and not settings.overwrite
        if continues_a_run and self.sent_path.exists():
            earlier: WandbState = json.loads(self.sent_path.read_bytes())
            if earlier.get("project", self.project.name) == project and _repeats_steps(earlier, settings):
                self.sent["id"] = earlier["id"]
                self.sent["step"] = earlier["step"]
        self.wandb = None if settings.run == "dummy" else _start_wandb(project, self.sent["id"], settings)
        earlier_lines = read_log(folder) if first_step > 0 else []
        write_jsonl(self.path, [line for line in earlier_lines if line["step"] < first_step])

    def log(self, line: LogLine) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        step = line["step"]
        is_wanted = step % self.project.every == 0 or not ALWAYS_SENT.isdisjoint(line)
        if self.wandb and is_wanted and step > self.sent["step"]:
            self.sent["step"] = step
            write_json(self.sent_path, self.sent)
            self.wandb.log(line, step=step, commit=True)

    def close(self) -> None:
        if self.wandb:
            self.wandb.finish()


def _repeats_steps(earlier: WandbState, settings: CommonSettings) -> bool:
    """Whether these settings make the very steps that the earlier wandb run has. If not, they need a new one."""
    if "settings" in earlier:
        return not settings.differences(earlier["settings"])
    return settings.resume  # which refuses any change


def read_log(folder: Path) -> list[LogLine]:
    """Of a run that may be writing it, or may have none."""
    path = folder / LOG_FILE
    if not path.exists():
        return []
    lines = path.read_text(encoding="utf-8").split("\n")[:-1]  # a last line with no newline was cut short
    return [json.loads(line) for line in lines]


def _start_wandb(project: str, run_id: str, settings: CommonSettings) -> Any:
    import wandb  # here, because a run without a name does not need it

    try:
        return wandb.init(project=project, name=settings.run, config=settings.to_json(), id=run_id, resume="allow")
    except wandb.Error as error:
        raise UserError(f"wandb did not start ({error}). Run `wandb login`, or set WANDB_MODE=offline.") from error
