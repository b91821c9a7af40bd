"""The validations that a pretraining run logged as it went."""

import json
from typing import NamedTuple

from nanochat.checkpoint.checkpoint import Checkpoint


class Validation(NamedTuple):
    """The tokens and FLOPs count those of any model that the run started from."""

    tokens: int
    flops: float
    epochs: float | None
    bpb: float


def read_validations(checkpoint: Checkpoint) -> list[Validation]:
    """Up to this checkpoint."""
    path = checkpoint.folder / "metrics.jsonl"
    if checkpoint.source != "base" or not path.exists():
        return []
    *lines, _unfinished = path.read_text(encoding="utf-8").split("\n")  # the run may be writing its last line
    inherited = checkpoint.meta.get("inherited") or {"tokens": 0, "flops": 0}
    epochs_in_all = checkpoint.meta.get("epochs")
    validations = []
    for record in map(json.loads, lines):
        step = record["step"]
        # Step 0 is so far above the rest that it would flatten them.
        if "val/bpb" in record and 0 < step <= checkpoint.step:
            tokens = inherited["tokens"] + step * checkpoint.meta["total_batch_size"]
            flops = inherited["flops"] + record["total_training_flops"]
            epochs = epochs_in_all * step / checkpoint.step if epochs_in_all else None
            validations.append(Validation(tokens, flops, epochs, record["val/bpb"]))
    return validations
