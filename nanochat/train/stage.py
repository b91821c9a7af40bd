"""What the trainer asks of a stage: its batches, its schedule and its evaluations.

Pretraining, FineTuning and Reinforcement are the three stages. None of them knows the trainer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.checkpoint.meta import CheckpointMeta, DataState, LoopState
from nanochat.common.runtime import Runtime
from nanochat.data.tokenizer import Tokenizer
from nanochat.objectives.language_model import LanguageModel
from nanochat.objectives.protocol import RowFlops
from nanochat.train.metrics import Evaluations, RolloutMetrics
from nanochat.train.optimizer import LearningRates, Schedule
from nanochat.train.settings import CommonSettings
from nanochat.train.step import Learner


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All that a stage has settled before the first step."""

    source: str  # "base", "sft" or "rl". With the tag, it names the run's folder.
    tag: str
    settings: CommonSettings  # as they are stored in the checkpoints
    runtime: Runtime
    model: LanguageModel
    tokenizer: Tokenizer
    learning_rates: LearningRates
    batch_size: int  # tokens a step
    steps: int | None  # None if the run ends with its data
    flops: float  # of the whole run, or 0 if they are not known
    resume_from: Checkpoint | None  # the model and the loader are restored already, and the trainer does the rest
    data_state: DataState  # before the first step

    title: str | None = None  # of the method, if it says more than the objective's own
    lr_scale: float = 1.0  # of all learning rates
    optimizer_from: Checkpoint | None = None  # another run, whose moments this one starts with
    fp8_recipe: str | None = None
    policy: Learner | None = None  # RL's loss, in place of the model's own
    notes: Sequence[str] = ()  # printed under the run's heading

    @property
    def on_policy(self) -> bool:
        """Whether a step's data depends on the weights. It then cannot be made ahead, and has no fixed shape."""
        return self.policy is not None


class StepData(NamedTuple):
    """One rank's part of a step."""

    micro_batches: list[Any]  # each is an argument of the learner's `loss`
    data_state: DataState  # once they are used
    flops: RowFlops  # of all the step's rows, on all ranks
    epoch: float  # counted from 1
    is_mixed: bool = False  # whether the step has both AR rows and the objective's own
    rollouts: RolloutMetrics | None = None


class Stage(Protocol):
    """`step` is always the number of updates made so far. All ranks call each method together."""

    setup: Setup

    def step_data(self, step: int) -> StepData:
        """Unless the stage is on-policy, this runs in another thread during the step before, and calls no rank."""

    def schedule(self, step: int, data: StepData) -> Schedule:
        """The optimizer's hyperparameters for that data."""

    def progress(self, step: int) -> float:
        """The fraction of the run that is done, the same on every rank. Training ends at 1."""

    def validate(self, step: int, is_last: bool) -> float | None:
        """Validation bpb, if it is due."""

    def evaluate(self, step: int, is_last: bool, totals: LoopState) -> Evaluations:
        """Whatever else is due."""

    def checkpoint_meta(self, step: int, data_state: DataState, totals: LoopState) -> CheckpointMeta:
        """The stage's own keys in a checkpoint's metadata."""
