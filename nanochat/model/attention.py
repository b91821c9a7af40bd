"""Who may see whom, and the kernels that honour it. The letters of the shapes are those of `gpt.py`.

A rule is written once, as a function of a query's and a key's index. SDPA gets it as a dense boolean mask, and
FlexAttention as a block-sparse one, with which it skips the tiles that are wholly hidden.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from nanochat.model.config import TODAY, GPTConfig

TILE_QUERIES = 192  # fewer leave out more keys, but make the kernel less efficient


@dataclass(frozen=True)
class SlidingWindow:
    """For a kernel that takes a window's size in place of a mask: FlashAttention 3."""

    kernel: Callable[..., Tensor]
    size: int  # -1 is no limit


class Tile(NamedTuple):
    """Some neighbouring queries, the keys that lie within their window, and that part of a dense mask."""

    queries: slice
    keys: slice
    mask: Tensor


@dataclass(frozen=True)
class TiledMask:
    """SDPA computes every score and then masks it. Called a tile at a time, it never meets the keys out of reach."""

    tiles: list[Tile]


Mask = Tensor | BlockMask | SlidingWindow | TiledMask | None  # None: none is needed beyond `causal`
UpdateKV = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]  # (layer, new keys, new values) -> all it may see


@dataclass(frozen=True)
class AttentionMetadata:
    """What attention needs to know about a batch, apart from its tokens."""

    cos: Tensor  # (T, 1, 1, d/2), or with B in front: of the rotary angles
    sin: Tensor  # (T, 1, 2, d/2): with both signs
    causal: bool
    masks: list[Mask]  # one a layer
    previous: Tensor | None = None  # (B, T): the token that each is smeared with, or -1; by default its left neighbour
    update_kv: UpdateKV | None = None  # a KV cache's way in
    n_outputs: list[int] | None = None  # a layer computes only this many of the last positions; by default all


class Segments(NamedTuple):
    """For rows that hold more than one plain text. Each tensor is (B, T), or (1, T) if all rows are alike.

    Group 0 is a stream that a token sees up to its limit. In any other group, tokens see each other both ways.
    `objectives/two_streams.py` has a picture.
    """

    positions: Tensor  # for the rotary embedding and the sliding windows
    groups: Tensor
    limits: Tensor  # the first position of group 0 that the token does not see
    previous: Tensor  # as in AttentionMetadata
    starts: Tensor | None = None  # the token sees no position before this, where its own text starts

    def has_masks_of(self, other: "Segments") -> bool:
        """Whether the two differ at most in `previous`."""
        pairs = [(self.positions, other.positions), (self.groups, other.groups), (self.limits, other.limits)]
        if self.starts is not None and other.starts is not None:
            pairs.append((self.starts, other.starts))
        elif self.starts is not other.starts:
            return False
        return all(torch.equal(ours, theirs) for ours, theirs in pairs)


# Masks


def per_layer(config: GPTConfig, mask_for: Callable[[int], Mask]) -> list[Mask]:
    """A mask for each layer. Layers with the same window share theirs."""
    masks = {window: mask_for(window) for window in set(config.windows)}
    return [masks[window] for window in config.windows]


def window_rule(window: int, causal: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """Whether the query at q sees the key at k."""
    ahead = 0 if causal else window
    return lambda q, k: (k >= q - window) & (k <= q + ahead)  # for a column of q and a row of k, only bools are (T, T)


def make_metadata(
    config: GPTConfig,
    length: int,
    causal: bool,
    device: torch.device,
    dtype: torch.dtype,
    lengths: Tensor | None = None,
    sparse: bool = False,
    flash3: Callable[..., Tensor] | None = None,
) -> AttentionMetadata:
    """For rows of `length` tokens. If `lengths` (B,) is given, what follows each is padding, which no token sees."""
    positions = torch.arange(length, device=device)

    def plain_mask(window: int) -> Mask:
        covers_row = window >= length - 1
        if flash3:
            return SlidingWindow(flash3, -1 if covers_row else window)
        if covers_row:
            return None
        sees = window_rule(window, causal)
        if sparse:
            return create_block_mask(lambda b, h, q, k: sees(q, k), None, None, length, length, device=device)
        return sees(positions[:, None], positions)  # (T, T)

    def padded_mask(window: int, is_text: Tensor) -> Mask:
        key_is_text = is_text[:, None, None, :]  # (B, 1, 1, T)
        if window >= length - 1:
            return key_is_text
        in_window = window_rule(window, causal)(positions[:, None], positions)  # (T, T)
        # Padding may look at padding, so that no row of the softmax is empty.
        query_is_padding = ~is_text[:, None, :, None]  # (B, 1, T, 1)
        return in_window & (key_is_text | query_is_padding)  # (B, 1, T, T)

    if causal or lengths is None:  # padding is on the right, so causal attention cannot reach it
        masks = per_layer(config, plain_mask)
    else:
        is_text = positions < lengths[:, None]  # (B, T)
        masks = per_layer(config, lambda window: padded_mask(window, is_text))
    cos, sin = rotary(config, positions, dtype)
    return AttentionMetadata(cos, sin, causal, masks)


def segment_metadata(config: GPTConfig, segments: Segments, dtype: torch.dtype, sparse: bool) -> AttentionMetadata:
    """For rows with `segments`, which are on the device. The masks are FlexAttention's if `sparse`."""
    positions, groups, limits, previous, starts = segments
    n_rows, length = positions.shape
    device = positions.device

    def mask_for(window: int) -> Mask:
        """The cheapest kind of mask that the layers with this window can use."""
        lowest = positions - window if starts is None else torch.maximum(positions - window, starts)
        highest = positions + window

        def sees(b: Tensor, h: Tensor | None, q: Tensor, k: Tensor) -> Tensor:
            b = b % n_rows  # one row may stand for all
            in_own_group = (groups[b, k] > 0) & (groups[b, k] == groups[b, q])
            in_stream = (groups[b, k] == 0) & (positions[b, k] < limits[b, q])
            in_window = (positions[b, k] >= lowest[b, q]) & (positions[b, k] <= highest[b, q])
            return (in_own_group | in_stream) & in_window

        if sparse:
            return create_block_mask(sees, n_rows, None, length, length, device=device)
        rows = torch.arange(n_rows, device=device)
        index = torch.arange(length, device=device)
        return sees(rows[:, None, None, None], None, index[:, None], index)  # (B, 1, T, T)

    cos, sin = rotary(config, positions, dtype)
    return AttentionMetadata(cos, sin, causal=False, masks=per_layer(config, mask_for), previous=previous)


def prune_metadata(config: GPTConfig, metadata: AttentionMetadata, length: int, first_read: int) -> AttentionMetadata:
    """`make_metadata`'s result with dense masks, for a caller who reads no output before position `first_read`.

    The last layer is then needed only from there on, the layer below it from one window earlier, and so on down.
    Each layer leaves out the positions before that receptive field, which changes nothing that is read.
    """
    n_inputs = length
    n_outputs = []
    masks: list[Mask] = []
    for layer, mask in enumerate(metadata.masks):
        first_needed = max(0, first_read - sum(config.windows[layer + 1 :]))
        n_queries = length - first_needed
        if isinstance(mask, Tensor):
            first_query = first_needed if mask.size(-2) > 1 else 0  # one row may stand for all queries
            mask = mask[..., first_query:, length - n_inputs :]
            if mask.size(-2) > TILE_QUERIES:
                mask = _tile(mask, config.windows[layer], metadata.causal, TILE_QUERIES)
        elif metadata.causal and n_queries < n_inputs:
            # SDPA's own causal mask would align the queries with the first keys, and these are the last.
            everything = torch.ones(n_queries, n_inputs, dtype=torch.bool, device=metadata.cos.device)
            mask = everything.tril(n_inputs - n_queries)
        masks.append(mask)
        n_outputs.append(n_queries)
        n_inputs = n_queries
    return replace(metadata, masks=masks, n_outputs=n_outputs)


def tile_windows(config: GPTConfig, metadata: AttentionMetadata) -> AttentionMetadata:
    """`make_metadata`'s result with its dense masks in tiles, so that a sliding window saves time under SDPA too.

    A tile has a window's worth of queries. Smaller ones would make a training graph that takes long to compile.
    """
    masks: list[Mask] = []
    for window, mask in zip(config.windows, metadata.masks, strict=True):
        if isinstance(mask, Tensor) and mask.size(-2) > TILE_QUERIES:
            mask = _tile(mask, window, metadata.causal, size=window)
        masks.append(mask)
    return replace(metadata, masks=masks)


def _tile(mask: Tensor, window: int, causal: bool, size: int) -> TiledMask:
    """Into `size` queries each, for a (..., queries, keys) mask of this window, whose queries are its last keys."""
    n_queries, n_keys = mask.shape[-2:]
    offset = n_keys - n_queries  # query i stands at key i + offset
    ahead = 0 if causal else window
    tiles = []
    for start in range(0, n_queries, size):
        stop = min(start + size, n_queries)
        queries = slice(start, stop)
        keys = slice(max(0, start + offset - window), min(n_keys, stop + offset + ahead))
        tiles.append(Tile(queries, keys, mask[..., queries, keys]))
    return TiledMask(tiles)


def last_positions(x: Tensor, count: int, dim: int = 1) -> Tensor:
    """The last `count` positions of x, whose time axis is `dim`."""
    length = x.size(dim)
    return x if count == length else x.narrow(dim, length - count, count)


# Rotary embeddings


def rotary(config: GPTConfig, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """AttentionMetadata's `cos` and `sin`, for (T,) or (B, T) positions."""
    channels = torch.arange(0, config.head_dim, 2, device=positions.device)
    frequencies = 1 / config.architecture.rotary_base ** (channels / config.head_dim)  # (d/2,)
    angles = positions[..., None, None, None] * frequencies  # (T, 1, 1, d/2)
    sin = angles.sin()
    return angles.cos().to(dtype), torch.cat([sin, -sin], dim=-2).to(dtype)


def rotate(x: Tensor, metadata: AttentionMetadata) -> Tensor:
    """(B, T, H × d) -> (B, T, H, d). A head's halves (a, b) become (a cos + b sin, b cos - a sin).

    That turn is the reverse of the usual one, as in nanochat.
    """
    batch, length, _ = x.shape
    halves = x.view(batch, length, -1, 2, metadata.cos.size(-1))  # (B, T, H, 2, d/2)
    cos = last_positions(metadata.cos, length, dim=-4)
    sin = last_positions(metadata.sin, length, dim=-4)
    return torch.addcmul(halves * cos, halves.flip(-2), sin).flatten(-2)


# Kernels


def any_shape_kernels() -> AbstractContextManager[object]:
    """SDPA without cuDNN, which it prefers on Hopper, and which compiles anew for every length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, causal: bool, qk_scale: float = TODAY.qk_scale) -> Tensor:
    """q: (B, T, H, d); k, v: (B, T, K, d), where K divides H. Returns q's shape. The mask's type picks the kernel."""
    if isinstance(mask, TiledMask):
        parts = []
        for tile in mask.tiles:
            parts.append(attend(q[:, tile.queries], k[:, tile.keys], v[:, tile.keys], tile.mask, causal, qk_scale))
        return torch.cat(parts, dim=1)
    scale = qk_scale**2 * q.size(-1) ** -0.5  # as if q and k had each been multiplied by `qk_scale`
    if isinstance(mask, SlidingWindow):
        ahead = 0 if causal else mask.size
        return mask.kernel(q, k, v, softmax_scale=scale, causal=causal, window_size=(mask.size, ahead))
    is_grouped = k.size(2) != q.size(2)
    q = q.transpose(1, 2)  # (B, H, T, d), as torch's kernels take it
    k = k.transpose(1, 2)
    v = v.transpose(1, 2)
    if isinstance(mask, BlockMask):
        y = flex_attention(q, k, v, block_mask=mask, scale=scale, enable_gqa=is_grouped)
        assert isinstance(y, Tensor)
    else:
        is_causal = causal and mask is None  # a mask has causality in it
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=is_grouped)
    return y.transpose(1, 2)
