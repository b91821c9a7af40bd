"""The only code that knows which objective is which. To add one, subclass Objective and list it here."""

from nanochat.objectives.ar import Autoregressive
from nanochat.objectives.base import Objective
from nanochat.objectives.diffusion import MaskedDiffusion

OBJECTIVES: dict[str, type[Objective]] = {"ar": Autoregressive, "diffusion": MaskedDiffusion}
DEFAULT_OBJECTIVE = "ar"  # also that of every checkpoint written by nanochat itself


def default_tag(objective: str, depth: int) -> str:
    return f"d{depth}" if objective == DEFAULT_OBJECTIVE else f"{objective}-d{depth}"
