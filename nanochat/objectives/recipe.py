"""The choices in training that are particular to a denoiser. A checkpoint stores them."""

from dataclasses import dataclass

LOSS_WEIGHTS = ("bound", "uniform")


@dataclass(frozen=True)
class Recipe:
    loss_weight: str = "bound"  # 1/t, which makes the loss a bound; or the same for every masked token
    shift: bool = False  # the output at position i - 1 predicts token i, as in AR
    ar_share: float = 0.0  # of the FLOPs, for plain AR training of the same weights
    t_margin: float = 0.0  # noise levels this near to 0 and 1 teach little, and are left out of training
    block_size: int = 0

    def describe(self) -> str:
        parts = [f"{self.loss_weight} weight", *["shift"] * self.shift]
        parts += [f"t {self.t_margin:g} to {1 - self.t_margin:g}"] * bool(self.t_margin)
        return ", ".join(parts + [f"{self.ar_share:.0%} AR"] * bool(self.ar_share))
