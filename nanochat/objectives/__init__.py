"""The only code that knows which objective is which. To add one, subclass Objective and list it here."""

from nanochat.objectives.ar import Autoregressive
from nanochat.objectives.base import Objective
from nanochat.objectives.block import BlockDiffusion
from nanochat.objectives.diffusion import MaskedDiffusion

OBJECTIVES: dict[str, type[Objective]] = {"ar": Autoregressive, "diffusion": MaskedDiffusion, "block": BlockDiffusion}
DEFAULT_OBJECTIVE = "ar"  # also that of every checkpoint written by nanochat itself


def default_tag(objective: str, recipe: str, depth: int) -> str:
    recipes = OBJECTIVES[objective].recipes
    words = [objective] * (objective != DEFAULT_OBJECTIVE) + [recipe] * (recipes[recipe] != recipes["plain"])
    return "-".join([*words, f"d{depth}"])
