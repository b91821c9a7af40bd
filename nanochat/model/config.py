"""The network's shape, and the sizes and costs that follow from it."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from nanochat.common.errors import UserError

SMEAR_CHANNELS = 24  # the smear's gate reads only the first few. `gpt.py` explains it.
VOCAB_MULTIPLE = 64  # embeddings and the output layer are padded to this, for the tensor cores' sake


def round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple


@dataclass(frozen=True)
class Architecture:
    """What has changed between nanochat's revisions. The defaults are today's. See `checkpoint/revisions.py`."""

    rotary_base: int = 100_000
    qk_scale: float = 1.2  # multiplies the normed queries, and the keys too
    logit_cap: int = 15
    short_window_divisor: int = 4  # a short window is the context divided by this,
    short_window_multiple: int = 128  # rounded up to a multiple of this
    long_window_contexts: int = 1  # a long window is so many contexts, which matters only to a longer input
    ve_gate_channels: int = 12  # the first channels, which the value embeddings' gate reads. 0 is no value embeddings.
    ve_gate_range: int = 3
    x0_shortcut: bool = True
    smear_and_backout: bool = True


TODAY = Architecture()


@dataclass(frozen=True)
class GPTConfig:
    sequence_len: int
    vocab_size: int
    n_layer: int
    n_head: int
    n_kv_head: int
    n_embd: int
    window_pattern: str = "L"  # short and long attention windows, repeated over the layers
    extra_tokens: int = 0  # ids from vocab_size on, which can be read but never predicted
    conditioned: bool = False  # whether every pass has a `condition`, such as an embedding of t
    draft_head: bool = False  # whether it has a `DraftHead`
    architecture: Architecture = TODAY

    def __post_init__(self) -> None:
        if not self.window_pattern or set(self.window_pattern.upper()) - set("SL"):
            raise UserError(f"--window-pattern={self.window_pattern} must be made of S and L, such as SSSL.")
        if self.n_embd < SMEAR_CHANNELS:
            raise UserError(f"The width is {self.n_embd}, under {SMEAR_CHANNELS}. Raise --depth or --aspect-ratio.")
        if self.head_dim % 2:
            raise UserError(f"--head-dim={self.head_dim} must be even: rotary embeddings turn pairs of channels.")

    def to_json(self) -> dict[str, Any]:
        """Exactly nanochat's keys for a model it can run. It refuses the extra keys, so it cannot misread the rest."""
        stored = asdict(self)
        if self.extra_tokens == 0:
            del stored["extra_tokens"]
        if not self.conditioned:
            del stored["conditioned"]
        if not self.draft_head:
            del stored["draft_head"]
        if self.architecture == TODAY:
            del stored["architecture"]
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "GPTConfig":
        architecture = Architecture(**stored.get("architecture", {}))
        values: dict[str, Any] = stored | {"architecture": architecture}
        return cls(**values)

    @property
    def head_dim(self) -> int:
        return self.n_embd // self.n_head

    @property
    def kv_dim(self) -> int:
        return self.n_kv_head * self.head_dim

    @property
    def input_rows(self) -> int:
        """Of each embedding."""
        return round_up(self.vocab_size + self.extra_tokens, VOCAB_MULTIPLE)

    @property
    def output_rows(self) -> int:
        """Of the output layer."""
        return round_up(self.vocab_size, VOCAB_MULTIPLE)

    @property
    def value_embedding_layers(self) -> range:
        """Every other layer, counted so that the last is among them."""
        if not self.architecture.ve_gate_channels:
            return range(0)
        return range((self.n_layer - 1) % 2, self.n_layer, 2)

    @cached_property
    def windows(self) -> list[int]:
        """How far each layer sees."""
        divisor = self.architecture.short_window_divisor
        multiple = self.architecture.short_window_multiple
        short = round_up(self.sequence_len, divisor * multiple) // divisor
        if multiple == 1:  # the revisions without a multiple round down
            short = self.sequence_len // divisor
        sizes = {"L": self.architecture.long_window_contexts * self.sequence_len, "S": short}
        pattern = self.window_pattern.upper()
        windows = [sizes[pattern[layer % len(pattern)]] for layer in range(self.n_layer - 1)]
        return [*windows, sizes["L"]]  # the last one is always long

    @property
    def reach(self) -> int:
        """No output depends on a token further back than this: the windows, and one more for the smear."""
        return sum(self.windows) + 1

    def first_visible(self, position: int) -> int:
        """Tokens before this index cannot affect the output at `position`, so they need not be fed."""
        return max(0, position - self.reach)

    @property
    def scaling_params(self) -> int:
        """Entries of the layers' matrices and the output layer: the count that nanochat's scaling rules go by."""
        attention = 2 * self.n_embd**2 + 2 * self.kv_dim * self.n_embd
        mlp = 8 * self.n_embd**2
        gates = len(self.value_embedding_layers) * self.n_kv_head * self.architecture.ve_gate_channels
        return self.n_layer * (attention + mlp) + gates + self.output_rows * self.n_embd

    @property
    def draft_head_params(self) -> int:
        """Its three matrices are C x 3C, 4C x 3C and C x 4C. The scaling rules leave them out."""
        return 19 * self.n_embd**2 if self.draft_head else 0

    @property
    def embedding_params(self) -> int:
        """Entries of the token embedding and the value embeddings."""
        return self.input_rows * (self.n_embd + len(self.value_embedding_layers) * self.kv_dim)

    def flops_per_token(self, ahead: int = 0, length: int | None = None) -> int:
        """Forward and backward, by nanochat's formula, for a token that also sees up to `ahead` later ones.

        A weight costs 2 FLOPs forward and 4 backward. A key costs that twice for each channel: for its score, and
        for its value. The row has `length` tokens, by default the whole context.
        """
        n_weights = self.scaling_params
        if self.architecture.smear_and_backout:
            n_weights += SMEAR_CHANNELS
        n_keys = sum(min(window + min(window, ahead), length or self.sequence_len) for window in self.windows)
        return 6 * n_weights + 12 * self.n_embd * n_keys
