"""CUDA's attention kernels for training. Each is compared with plain SDPA on a small input before a run uses it."""

import importlib.util
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nanochat.model.attention import Mask, Sight, attend, sight_layout
from nanochat.model.gpt import GPT
from nanochat.runtime import is_hopper

FLEX_DEVICES = ("cuda",)
SDPA_KERNELS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def failure_of(trial: Callable[[], object]) -> str | None:
    try:
        trial()
    except Exception as error:  # a missing compiler or a kernel unfit for the card can raise nearly anything
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return None


def _inputs(model: GPT, rows: int) -> list[Tensor]:
    """Queries, keys, values and the output's gradient."""
    config, rng = model.config, torch.Generator(model.device).manual_seed(0)
    shape = (rows, config.sequence_len, config.n_head, config.head_dim)
    return [
        torch.randn(shape, generator=rng, device=model.device, dtype=model.dtype, requires_grad=i < 3) for i in range(4)
    ]


def _forward_and_backward(inputs: list[Tensor], mask: Mask, causal: bool, compiled: bool = False) -> list[Tensor]:
    q, k, v, gradient = inputs
    y = (torch.compile(attend, dynamic=False) if compiled else attend)(q, k, v, mask, causal)
    return [y, *torch.autograd.grad(y, (q, k, v), gradient)]


def compare_with_sdpa(model: GPT, compiled: bool) -> None:
    """The kernels that the model now has for training: its shortest and longest window, and two streams."""
    windows, length, inputs = model.config.windows, model.config.sequence_len, _inputs(model, 1)
    layers, cases = {windows.index(min(windows)), len(windows) - 1}, []
    for causal in (True, False):
        fast, plain = (model.layout(length, causal, training=choice).masks for choice in (True, False))
        cases += [(fast[layer], plain[layer], causal) for layer in layers if fast[layer] is not None]
    if model.sparse_masks and not model.flash3:
        index = torch.arange(length, device=model.device)[None]
        positions = index % -(-length // 2)
        sight = Sight(positions, (index > positions) * (1 + positions // 8), positions + 1, index)
        fast, plain = (sight_layout(model.config, sight, model.dtype, sparse).masks for sparse in (True, False))
        cases.append((fast[0], plain[0], False))
    for mask, dense, causal in cases:
        ours, theirs = (
            _forward_and_backward(inputs, mask, causal, compiled),
            _forward_and_backward(inputs, dense, causal),
        )
        torch.testing.assert_close(ours, theirs, atol=0.1, rtol=0.05)


def time_sdpa(model: GPT, causal: bool) -> dict[str, float]:
    """Seconds for 4 rows in a full layer, forward and backward, with each of SDPA's kernels that runs here."""
    inputs, results = _inputs(model, 4), {}

    def ten_times() -> float:
        started = time.perf_counter()
        for _ in range(10):
            _forward_and_backward(inputs, None, causal)
        torch.cuda.synchronize()
        return time.perf_counter() - started

    for name, backend in SDPA_KERNELS.items():
        with sdpa_kernel(backend):
            if failure_of(ten_times) is None:  # which also warms it up
                results[name] = statistics.median(ten_times() for _ in range(3)) / 10
    return results


def suits_flash3(model: GPT) -> bool:
    """On another card its kernels can end the process rather than raise."""
    hopper = model.device.type == "cuda" and is_hopper()
    return hopper and model.dtype != torch.float32 and importlib.util.find_spec("kernels") is not None


def load_flash3() -> Callable[..., Tensor]:
    from kernels import get_kernel

    return get_kernel("kernels-community/flash-attn3", version=1).flash_attn_func


def choose(model: GPT, causal: bool, compiled: bool, say: Callable[[str], None]) -> str:
    """Give the model the fastest kernels that pass, and name them."""
    name = "SDPA"
    if model.device.type == "cuda" and len(times := time_sdpa(model, causal)) > 1:
        torch.backends.cuda.enable_cudnn_sdp(times["cuDNN"] < times["flash"])
        torch.backends.cuda.enable_flash_sdp(times["cuDNN"] >= times["flash"])
        name += f" ({min(times, key=times.__getitem__)})"
    if compiled and model.device.type in FLEX_DEVICES:
        model.sparse_masks = True
        if failure := failure_of(lambda: compare_with_sdpa(model, compiled)):
            model.sparse_masks = False
            say(f"FlexAttention failed its trial ({failure}). Masks fall back to SDPA with a dense mask.")

    def try_flash3() -> None:
        model.flash3 = load_flash3()
        compare_with_sdpa(model, compiled)

    if suits_flash3(model) and (failure := failure_of(try_flash3)):
        model.flash3 = None
        say(f"FlashAttention 3 failed its trial ({failure}), and is not used.")
    return ("FlashAttention 3" if model.flash3 else name) + ", FlexAttention for other masks" * model.sparse_masks
