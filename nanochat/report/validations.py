"""The validations that a pretraining run logged as it went."""

from typing import NamedTuple

from nanochat.checkpoint.checkpoint import Checkpoint
from nanochat.train.metrics import read_log


class Validation(NamedTuple):
    """The tokens and FLOPs count those of any model that the run started from."""

    tokens: int
    flops: float
    epochs: float | None
    bpb: float


def read_validations(checkpoint: Checkpoint) -> list[Validation]:
    """Up to this checkpoint."""
    if checkpoint.source != "base":
        return []
    inherited = checkpoint.meta.get("inherited") or {"tokens": 0, "flops": 0}
    validations = []
    for record in read_log(checkpoint.folder):
        step = record["step"]
        # Step 0 is so far above the rest that it would flatten them.
        if "val/bpb" in record and 0 < step <= checkpoint.step:
            tokens = inherited["tokens"] + step * checkpoint.meta["total_batch_size"]
            flops = inherited["flops"] + record["total_training_flops"]
            validations.append(Validation(tokens, flops, _epochs_at(step, checkpoint), record["val/bpb"]))
    return validations


def _epochs_at(step: int, checkpoint: Checkpoint) -> float | None:
    """Counted back from the checkpoint's own epochs, which may include those of the model that it started from."""
    meta = checkpoint.meta
    if "unique_tokens" in meta:
        later_tokens = (checkpoint.step - step) * meta["total_batch_size"]
        return (meta["tokens_served"] - later_tokens) / meta["unique_tokens"]
    epochs = meta.get("epochs")
    return epochs * step / checkpoint.step if epochs and not meta.get("inherited") else None
