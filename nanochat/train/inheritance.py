"""The rows, the batch and the learning rates that fine-tuning takes from the model that it starts from."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nanochat.checkpoint.checkpoint import Checkpoint, newest, tag_dir
from nanochat.checkpoint.meta import InheritedSettings
from nanochat.objectives.protocol import Objective, RowFlops
from nanochat.train.chat_settings import SftSettings
from nanochat.train.plan import REFERENCE_BATCH, make_plan
from nanochat.train.settings import Settings


def step_flops(objective: Objective, n_rows: int, length: int) -> RowFlops:
    """Of rows whose length may not be the one of pretraining."""
    config = replace(objective.config, sequence_len=length)
    row = type(objective)(config, objective.recipe).row_flops()
    return RowFlops(next_token=n_rows * row.next_token, denoising=n_rows * row.denoising)


def handed_down(parent: Checkpoint) -> Mapping[str, Any]:
    """What `inherit` reads, for a base model or a chat model.

    A chat model with no `sft_settings` has the tag of the model that it came from, so they are worked out from that
    one. Where it is gone, as for an export, the batch is `estimate_batch`'s. The rates are then nanochat's, which
    `init_lr_frac` scales to that batch.
    """
    if parent.source == "base":
        if "total_batch_size" in parent.meta:
            return parent.meta
        return {"max_seq_len": parent.config.sequence_len, **parent.meta, **estimate_batch(parent)}
    if "sft_settings" in parent.meta:
        return parent.meta["sft_settings"]
    earlier = newest(tag_dir(parent.tag, "sft" if parent.source == "rl" else "base"))
    values: dict[str, Any] = {"max_seq_len": parent.config.sequence_len}
    if earlier and earlier.config == parent.config:  # another model may have taken the tag
        values |= handed_down(earlier)
    else:
        values |= estimate_batch(parent)
    if parent.source == "rl":  # its own flags are RL's rates
        return values
    flags = parent.meta.get("user_config", {})
    return values | {name: flags[name] for name in InheritedSettings.__annotations__ if flags.get(name) is not None}


def estimate_batch(parent: Checkpoint) -> dict[str, int]:
    """For a model that does not record its batch.

    Fine-tuning counted its FLOPs, and the batch follows from those. RL and nanochat count none. There it is the batch
    that pretraining would choose for a network of this shape.
    """
    config = parent.config
    length = parent.meta.get("user_config", {}).get("max_seq_len") or config.sequence_len
    flops, _ = parent.flops()
    if flops:
        n_rows = round(flops / parent.step / step_flops(parent.make_objective(), 1, length).total)
    else:
        shape = Settings(depth=config.n_layer, aspect_ratio=config.n_embd // config.n_layer, head_dim=config.head_dim)
        n_rows = make_plan(shape, config.vocab_size).batch_size // length
    n_rows = max(1, n_rows)
    return {"total_batch_size": n_rows * length, "device_batch_size": math.gcd(n_rows, Settings.device_batch_size)}


def inherit(settings: SftSettings, base_meta: Mapping[str, Any]) -> InheritedSettings:
    """Each is the flag if that is given, else what the base model's run resolved it to, else that run's own flag."""
    defaults = Settings(total_batch_size=REFERENCE_BATCH).to_json()
    of_base = {**defaults, **base_meta.get("user_config", {}), **base_meta}

    def value(name: str) -> Any:
        given = getattr(settings, name)
        return of_base[name] if given is None else given

    return InheritedSettings(
        max_seq_len=value("max_seq_len"),
        device_batch_size=value("device_batch_size"),
        total_batch_size=value("total_batch_size"),
        embedding_lr=value("embedding_lr"),
        unembedding_lr=value("unembedding_lr"),
        matrix_lr=value("matrix_lr"),
    )
