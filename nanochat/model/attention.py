"""Who may see whom, and the kernels that honour it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from nanochat.model.config import GPTConfig

ROTARY_BASE = 100_000
Mask = Tensor | BlockMask | None  # dense, sparse, or none needed beyond `causal`


@dataclass(frozen=True)
class Layout:
    """What attention needs to know about a batch, apart from its tokens."""

    cos: Tensor  # (T, 1, d/2), or with B in front
    sin: Tensor
    causal: bool
    masks: list[Mask]  # one a layer
    continues: Tensor | None = None  # (B, T): false where a text starts, and so takes no smear from the token before
    # With a cache: the (B, 1) token before each row, and (layer, new keys, new values) -> all keys and values.
    previous: Tensor | None = None
    remember: Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None

    def separated(self, texts: Tensor) -> "Layout":
        """For rows that hold several texts, numbered by (B, T) `texts`, which must not see each other."""
        assert not self.causal and not any(isinstance(mask, BlockMask) for mask in self.masks)
        same = texts[:, None, :, None] == texts[:, None, None, :]  # (B, 1, T, T)
        distinct = {id(mask): mask for mask in self.masks}
        joined = {key: same & mask if isinstance(mask, Tensor) else same for key, mask in distinct.items()}
        return replace(self, masks=[joined[id(mask)] for mask in self.masks], continues=texts == texts.roll(1, 1))


def make_layout(
    config: GPTConfig,
    length: int,
    causal: bool,
    device: torch.device,
    dtype: torch.dtype,
    lengths: Tensor | None = None,
    sparse: bool = False,
) -> Layout:
    """For rows of `length` tokens. If `lengths` (B,) is given, what follows each is padding, which no token sees."""
    positions = torch.arange(length, device=device)
    # Padding is on the right, so causal attention cannot reach it.
    real = None if causal or lengths is None else positions < lengths[:, None]  # (B, T)

    def mask_for(window: int) -> Mask:
        if window >= length - 1:
            return None if real is None else real[:, None, None, :]
        sees = window_rule(window, causal)
        if sparse and real is None:
            return create_block_mask(lambda b, h, q, k: sees(q, k), None, None, length, length, device=device)
        allowed = sees(positions[:, None], positions)  # (T, T)
        if real is None:
            return allowed
        # Padding may look at padding, so that no row of the softmax is empty.
        return allowed & (real[:, None, None, :] | ~real[:, None, :, None])  # (B, 1, T, T)

    masks = {window: mask_for(window) for window in set(config.windows)}
    return Layout(*rotary(config, positions, dtype), causal, [masks[window] for window in config.windows])


def rotary(config: GPTConfig, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    channels = torch.arange(0, config.head_dim, 2, device=positions.device)
    angles = positions[..., None, None] * (1 / ROTARY_BASE ** (channels / config.head_dim))
    return angles.cos().to(dtype), angles.sin().to(dtype)


def window_rule(window: int, causal: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """Whether the query at q sees the key at k. The dense and the sparse mask are both made from this."""
    ahead = 0 if causal else window
    return lambda q, k: (q - k <= window) & (k - q <= ahead)


def rotate(x: Tensor, layout: Layout) -> Tensor:
    """Rotary embedding of (B, T, H, d). The turn is the reverse of the usual one, as in nanochat's weights."""
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * layout.cos + b * layout.sin, b * layout.cos - a * layout.sin], dim=-1)


def any_shape_kernels() -> AbstractContextManager[object]:
    """SDPA without cuDNN, which it prefers on Hopper, and which compiles anew for every length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, causal: bool) -> Tensor:
    """q: (B, T, H, d); k, v: (B, T, K, d), where K divides H. Returns q's shape."""
    grouped = k.size(2) != q.size(2)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if isinstance(mask, BlockMask):
        y = flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped)
        assert isinstance(y, Tensor)
    else:
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal and mask is None, enable_gqa=grouped)
    return y.transpose(1, 2)
