"""What a checkpoint stores beside its weights. The names of the fields are the keys in its files."""

from collections.abc import Mapping
from typing import Any, TypedDict

from nanochat.model.config import TODAY, Architecture
from nanochat.objectives.recipe import FORMAT_1_KEYS, RecipeJson

FORMAT_VERSION = 2  # the newest that this code reads. nanochat's own files have none.

UserConfig = dict[str, Any]  # the value of each of a command's flags
DataState = Any  # whatever a rank's loader needs to go on where it was. Only that loader reads it.


def format_version(recipe: RecipeJson, architecture: Architecture) -> int:
    """The oldest format that holds this model, so that as many releases as possible can open the file.

    Format 2 differs from format 1 only in that its recipe may have further keys, and its config an architecture.
    """
    return 1 if recipe.keys() <= set(FORMAT_1_KEYS) and architecture == TODAY else 2


class LoopState(TypedDict, total=False):
    """The trainer's running totals. nanochat's own files have only the first three."""

    min_val_bpb: float | None
    smooth_train_loss: float  # a moving average, without its bias correction
    total_training_time: float  # seconds in steps, without the first few
    flops: int
    next_token_flops: int  # the part of `flops` that went into next-token prediction
    scored_tokens: int
    val_step: int  # of the last validation
    best_step: int | None  # of the lowest validation after step 0
    best_val_bpb: float | None


class Inherited(TypedDict, total=False):
    """The model that --init-from named, and all the training that it had had."""

    tag: str
    source: str
    sha256: str  # of its weights
    step: int
    flops: int
    tokens: int
    unknown: bool  # present if some of that training is on no record. The two counts then leave it out.


class InheritedSettings(TypedDict):
    """What fine-tuning takes from the model that it starts from, unless a flag is given."""

    max_seq_len: int
    device_batch_size: int
    total_batch_size: int
    embedding_lr: float
    unembedding_lr: float
    matrix_lr: float


class Kernels(TypedDict):
    attention: str
    compiled: bool
    fp8: bool


class CheckpointMeta(TypedDict, total=False):
    """meta_<step>.json, or an export's config.json. Any key may be missing from an older file or from nanochat's."""

    # The model
    format_version: int
    step: int
    world_size: int
    model_config: dict[str, Any]  # the fields of GPTConfig
    objective: str
    recipe: RecipeJson
    tokenizer_sha256: str

    # The run
    user_config: UserConfig
    passing: bool  # true for a rolling checkpoint, which later ones replace, and false for a permanent one
    finished: bool
    val_bpb: float | None
    loop_state: LoopState
    epochs: float | None
    provenance: dict[str, Any]  # from common/provenance.py
    kernels: Kernels

    # Pretraining
    device_batch_size: int
    max_seq_len: int
    total_batch_size: int
    inherited: Inherited | None
    shards: dict[str, int]  # each training shard's size in bytes
    deals_by_kind: bool  # see train/mixing.py
    carries_ar_rows: bool  # likewise
    short_share: float  # see train/short_rows.py. It changes only training, so it is no part of `recipe`.
    dataloader_state_dict: Any  # the fields of the loader's Position
    data_seed: int | None  # of the order of the text. None is the order of the shards, which is nanochat's.
    unique_tokens: int  # this and the next are there only for limited data, in place of `dataloader_state_dict`
    tokens_served: int

    # Fine-tuning and RL
    base_sha256: str
    data_sha256: list[str]
    sft_settings: InheritedSettings  # as the last fine-tuning resolved them, for the next one
    reader_version: int  # of data/conversation.py. It is absent for version 1.
    muon_decay: float
    steps: int | None
    supervised_tokens: int

    # Exports
    source: str
    mask_id: int | None


class RankState(TypedDict, total=False):
    """optim_<step>_rank<r>.pt. nanochat's own files have only the first two, which are as in torch.optim."""

    state: dict[int, dict[str, Any]]  # for the number of a parameter, its moments and the count of steps
    param_groups: list[Mapping[str, Any]]
    data: DataState
    loss_scale: list[float] | None  # under fp16, the scale and its growth tracker
