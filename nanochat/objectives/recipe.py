"""An objective's options. They are the fields of a frozen dataclass, its recipe.

Each field becomes a flag of base_train and a key of its config table, and is stored in the checkpoint.
"""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

from nanochat.common.errors import UserError
from nanochat.common.flags import fraction

RecipeType = TypeVar("RecipeType", bound="Recipe")
RecipeJson = dict[str, str | float | bool]
# The first version of the checkpoint format knows only these options, and may store them for any objective.
FORMAT_1_KEYS = ("loss_weight", "shift", "ar_share", "t_margin", "block_size")


def option(default: Any, help: str, **argparse_options: Any) -> Any:
    """A field with its flag's help, and `type` or `choices` as argparse takes them.

    The type is by default that of `default`. A bool also gets a --no- flag.
    """
    if not isinstance(default, bool):
        argparse_options.setdefault("type", type(default))
    return field(default=default, metadata={"help": help, **argparse_options})


# Options that masked and block diffusion both have, with defaults of their own.


def loss_weight_option(default: str) -> Any:
    return option(default, "bound is the ELBO's weight; uniform averages over the masks", choices=("bound", "uniform"))


def shift_option(default: bool) -> Any:
    return option(default, "the output at position i - 1 predicts token i, as in AR")


def ar_share_option(default: float) -> Any:
    return option(default, "fraction of the FLOPs for plain AR training of the same weights", type=fraction)


def unknown_option(option: str) -> UserError:
    return UserError(
        f"This model was trained with the option {option}, which this code does not have. "
        "Open it with the version that trained it."
    )


@dataclass(frozen=True)
class Recipe:
    """Has no options. An objective that needs some subclasses it."""

    @property
    def ar_fraction(self) -> float:
        """Of the FLOPs. The trainer mixes in plain AR rows for any recipe that has the option `ar_share`."""
        return getattr(self, "ar_share", 0.0)

    def check(self, sequence_len: int) -> None:
        """Raise a UserError if these values cannot be trained with."""
        if self.ar_fraction == 1:
            raise UserError("--ar-share=1 would never train the denoiser. Lower it, or use --objective=ar.")

    def to_json(self) -> RecipeJson:
        """Every value, so that a later change of a default cannot change how a checkpoint loads."""
        return asdict(self)

    @classmethod
    def from_json(cls: type[RecipeType], stored: RecipeJson) -> RecipeType:
        own = {each.name: each.metadata.get("choices") for each in fields(cls)}
        unknown = [name for name in stored if name not in own and name not in FORMAT_1_KEYS]
        for name, choices in own.items():
            if choices and name in stored and stored[name] not in choices:
                unknown.append(f"{name}={stored[name]}")
        if unknown:
            raise unknown_option(min(unknown))
        return cls(**{name: value for name, value in stored.items() if name in own})
