"""x @ weight.T, by the faster library when training on a CPU.

For fp32 torch calls MKL, which on AMD's AVX-512 CPUs runs at half the speed of oneDNN, the other one that it ships.
The choice is not timed, so that a resumed run makes the same one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
SMALLEST = 2**22  # multiplications; a smaller product does not repay oneDNN's cost of a call


@torch.library.custom_op("nanochat::onednn_linear", mutates_args=())  # the compiler cannot look inside
def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """(N, I), (O, I) -> (N, O)."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, weight = ctx.saved_tensors
    # A transposed first factor is copied, so that is the narrower one.
    weight_grad = onednn_linear(grad.T, x.T) if grad.size(1) <= x.size(1) else onednn_linear(x.T, grad.T).T
    return onednn_linear(grad, weight.T), weight_grad


onednn_linear.register_fake(lambda x, weight: x.new_empty(len(x), len(weight)))
onednn_linear.register_autograd(_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))


def linear(x: Tensor, weight: Tensor) -> Tensor:
    if x.requires_grad and HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() * len(weight) >= SMALLEST:
        return onednn_linear(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
    return F.linear(x, weight)
