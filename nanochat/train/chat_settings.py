"""The settings of fine-tuning and RL. Each field is a flag of chat_sft or chat_rl, with nanochat's name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nanochat.common.flags import fraction, natural, positive, positive_or_all
from nanochat.evals.sandbox import UNSAFE_HELP
from nanochat.objectives import OBJECTIVES
from nanochat.train.settings import CommonSettings, fixed_flag, flag, non_negative


@dataclass(frozen=True)
class SftSettings(CommonSettings):
    """Of fine-tuning. A default of None is the value of the model that it starts from."""

    model_tag: str | None = flag(None, "a base model, sft/TAG or an export; by default the deepest", alias="-g")
    out_tag: str | None = flag(None, "the tag to save under; by default the base model's")
    model_step: int | None = flag(None, "its step; by default the last", type=int)
    objective: str | None = flag(None, "choose among the base models of this objective", choices=OBJECTIVES.keys())
    load_optimizer: int = fixed_flag(1, "start from that model's optimizer state", type=int, choices=(0, 1))
    # The conversations
    data: list[str] | None = flag(None, "JSONL or parquet files with `messages`, instead of the usual tasks", nargs="+")
    val_data: list[str] | None = flag(None, "the same, for validation; by default 5%% of --data", nargs="+")
    mmlu_epochs: int = fixed_flag(3, "copies of MMLU among the usual tasks", type=natural)
    gsm8k_epochs: int = fixed_flag(4, "copies of GSM8K among them", type=natural)
    num_iterations: int = fixed_flag(-1, "optimizer steps; -1 is one epoch", type=positive_or_all)
    left_to_right_share: float | None = fixed_flag(
        None, "diffusion: fraction of conversations learned left to right, not by a window; default 0.5", type=fraction
    )
    # The optimizer
    max_seq_len: int | None = fixed_flag(None, "tokens a row", type=positive)
    device_batch_size: int | None = flag(None, "rows per device and pass; lower it if memory runs out", type=positive)
    total_batch_size: int | None = fixed_flag(None, "tokens per step", type=positive)
    embedding_lr: float | None = fixed_flag(None, "AdamW, for the embeddings", type=non_negative)
    unembedding_lr: float | None = fixed_flag(None, "AdamW, for the output layer", type=non_negative)
    matrix_lr: float | None = fixed_flag(None, "Muon, for the layers", type=non_negative)
    init_lr_frac: float | None = fixed_flag(
        None, "fraction of those rates to use; by default 0.8, and less for a batch under 2^19", type=non_negative
    )
    warmup_ratio: float = fixed_flag(0.0, "fraction of the run with a rising learning rate", type=fraction)
    warmdown_ratio: float = fixed_flag(0.5, "fraction of the run with a falling learning rate", type=fraction)
    final_lr_frac: float = fixed_flag(0.0, "fraction of the learning rate left at the end", type=fraction)
    # Evaluating
    eval_every: int = flag(200, "steps between validations; -1 is only at the end", type=int)
    eval_tokens: int = flag(40 * 2**19, "tokens per validation", type=positive)
    chatcore_every: int | None = flag(None, "steps between ChatCOREs; by default 200, or never with --data", type=int)
    chatcore_max_cat: int = flag(-1, "problems of each choice task for those; -1 is all", type=positive_or_all)
    chatcore_max_sample: int = flag(24, "and of each task that is written out", type=positive_or_all)
    allow_unsafe_code: bool = flag(False, UNSAFE_HELP, action="store_true")
    sample_prompts: list[str] | None = flag(None, "answered at the end, and offered by the chat page", nargs="+")

    @property
    def chatcore_interval(self) -> int:
        """Steps between ChatCOREs, or -1 for never."""
        if self.chatcore_every is not None:
            return self.chatcore_every
        return -1 if self.data else 200

    def differences(self, saved: Mapping[str, Any]) -> list[str]:
        """Without one of these two flags, a saved run goes on with the value that it began with, whatever that was."""
        began = {"left_to_right_share": 0.0, **saved}
        for name in ("init_lr_frac", "left_to_right_share"):
            if getattr(self, name) is None:
                began[name] = None
        return super().differences(began)


@dataclass(frozen=True)
class RlSettings(CommonSettings):
    """Of reinforcement learning."""

    model_tag: str | None = flag(None, "the fine-tuned model; by default the deepest", alias="-g")
    out_tag: str | None = flag(None, "the tag to save under; by default the fine-tuned model's")
    model_step: int | None = flag(None, "its step; by default the last", type=int)
    objective: str | None = flag(None, "choose among the models of this objective", choices=OBJECTIVES.keys())
    # The questions
    data: list[str] | None = flag(None, "conversations that end with the right reply, instead of GSM8K", nargs="+")
    val_data: list[str] | None = flag(None, "the same, for pass@k", nargs="+")
    num_epochs: int = fixed_flag(1, "passes over the questions", type=positive)
    num_iterations: int = fixed_flag(-1, "optimizer steps; -1 goes by --num-epochs", type=positive_or_all)
    examples_per_step: int = fixed_flag(16, "questions a step, over all ranks", type=positive)
    # The rollouts
    num_samples: int = fixed_flag(16, "replies to each question", type=positive)
    max_new_tokens: int = fixed_flag(256, "the most tokens a reply", type=positive)
    temperature: float = fixed_flag(1.0, "of the replies", type=non_negative)
    top_k: int = fixed_flag(50, "draw from this many likeliest tokens; 0 is all", type=natural)
    no_calculator: bool = fixed_flag(False, "give a calculator call no output", action="store_true")
    positions: int = fixed_flag(32, "diffusion: the most tokens of a reply to take a gradient at", type=positive)
    device_batch_size: int = flag(8, "replies per device and pass; lower it if memory runs out", type=positive)
    # The optimizer
    embedding_lr: float = fixed_flag(0.2, "AdamW, for the embeddings", type=non_negative)
    unembedding_lr: float = fixed_flag(0.004, "AdamW, for the output layer", type=non_negative)
    matrix_lr: float = fixed_flag(0.02, "Muon, for the layers", type=non_negative)
    weight_decay: float = fixed_flag(0.0, "Muon's", type=non_negative)
    init_lr_frac: float = fixed_flag(0.05, "fraction of those learning rates to start from", type=non_negative)
    # Evaluating and saving
    eval_every: int = flag(60, "steps between measurements of pass@k; -1 is never", type=int)
    eval_examples: int = flag(400, "questions for those", type=positive)
    save_every: int = flag(60, "steps between permanent checkpoints", type=int)
    sample_prompts: list[str] | None = flag(None, "offered by the chat page; by default the SFT model's", nargs="+")
