"""The settings that base_eval and compare share, and their flags."""

import argparse
from dataclasses import dataclass, fields

from nanochat.common.files import json_digest
from nanochat.common.flags import comma_list, positive, positive_or_all
from nanochat.common.runtime import DEVICE_TYPES
from nanochat.inference.scoring import SCORING_METHODS, Scoring


@dataclass(frozen=True)
class EvalSettings:
    """Each field has the name of its flag, whose help says what it means."""

    # The tasks
    eval_bundle: str | None = None
    tasks: list[str] | None = None
    max_per_task: int = -1
    scoring: str = Scoring.method
    draws: int = Scoring.draws
    all_losses: bool = False
    # bpb
    max_split_tokens: int = 40 * 2**19
    split_tokens: int | None = None
    chain_positions: int = 8192
    device_batch_size: int = 32

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> "EvalSettings":
        return cls(**{field.name: getattr(args, field.name) for field in fields(cls)})

    @property
    def bpb_tokens(self) -> int:
        """Of each split. Without --split-tokens, a smaller validation split lowers it."""
        return self.split_tokens or self.max_split_tokens

    @property
    def bpb_tokens_flag(self) -> str:
        return "--split-tokens" if self.split_tokens else "--max-split-tokens"

    def file_name_words(self) -> list[str]:
        """For a result's file name, so that a quick look does not replace the full result."""
        words = []
        if self.max_per_task != -1:
            words.append(f"max{self.max_per_task}")
        if self.tasks:
            words.append(f"tasks-{json_digest(self.tasks)[:6]}")
        if self.scoring != "chain":
            words.append(self.scoring)
        return words


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Those of EvalSettings, and --device-type and --json."""
    add = parser.add_argument
    default = EvalSettings()
    add("--max-per-task", type=positive_or_all, default=default.max_per_task, help="items a task; -1 is all")
    add("--tasks", type=comma_list, metavar="A,B", help="only these tasks")
    add("--eval-bundle", metavar="PATH", help="the tasks, as a zip or a folder; by default CORE's are downloaded")
    add(
        "--scoring",
        choices=SCORING_METHODS,
        default=default.scoring,
        help="how a diffusion model's answers are scored: by the left-to-right likelihood (chain) or the ELBO (bound)",
    )
    add("--draws", type=positive, default=default.draws, help="maskings of an answer, for --scoring bound")
    add("--all-losses", action="store_true", help="score every option to its end; slower for a diffusion model")
    tokens_help = "tokens of each split for bpb, or fewer if the validation text is shorter"
    add("--max-split-tokens", type=positive, default=default.max_split_tokens, help=tokens_help)
    add("--split-tokens", type=positive, help="this many instead, even if text then repeats, as in nanochat")
    add("--chain-positions", type=positive, default=default.chain_positions, help="positions for left-to-right bpb")
    add("--device-batch-size", type=positive, default=default.device_batch_size, help="rows a pass for bpb")
    add("--device-type", choices=DEVICE_TYPES, default="", help="by default the first present of cuda, mps and cpu")
    add("--json", metavar="FILE", help="also write the figures here")
