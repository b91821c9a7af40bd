"""nanochat, with a choice of training objective: autoregressive, masked diffusion or block diffusion."""

from os import PathLike
from typing import TYPE_CHECKING

from nanochat.common.errors import UserError

if TYPE_CHECKING:
    from nanochat.api import Model

__all__ = ["UserError", "load"]


def load(name: str | PathLike[str], device_type: str = "", **unknown: object) -> "Model":
    """A base model's tag, sft/TAG, rl/TAG, or a folder or hub repository with an export or nanochat's files."""
    from nanochat import api  # here, so that `import nanochat` does not wait for torch

    return api.load(name, device_type, unknown)
