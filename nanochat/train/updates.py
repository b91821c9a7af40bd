"""The arithmetic of AdamW and Muon, in place.

Whatever changes between steps is a 0-d tensor on the device, so that a compiled update is compiled once.
`go` is 1, or 0 to leave weights and state as they are: a step is skipped without asking the host.
"""

import torch
from torch import Tensor

ADAM_EPSILON = 1e-10
MUON_BETA2 = 0.9
# Five rounds of an odd polynomial, which together push every singular value towards 1.
POLAR_COEFFICIENTS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)


def adamw(
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    *,
    grad_scale: Tensor,
    go: Tensor,
    lr: Tensor,
    decay: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    step: Tensor,
) -> None:
    # All in fp32, also where the weight and its moments are stored in bf16.
    grad = torch.where(go > 0, grad.float() * grad_scale, 0)
    new_mean = mean.float().lerp(grad, go * (1 - beta1))
    new_square = square.float().lerp(grad.square(), go * (1 - beta2))
    denominator = (new_square / (1 - beta2**step)).sqrt() + ADAM_EPSILON
    weight.copy_(weight.float() * (1 - go * lr * decay) - go * lr / (1 - beta1**step) * new_mean / denominator)
    mean.copy_(new_mean)
    square.copy_(new_square)


def _size(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True)


def orthogonalize(x: Tensor) -> Tensor:
    """(n, R, S) -> nearly orthogonal matrices with the same singular vectors, after evening out the rows."""
    rows, columns = x.shape[-2:]
    x = x * (_size(x) / rows**0.5 / torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(1e-6))
    x = x / (1.01 * _size(x) + 1e-6)
    for a, b, c in POLAR_COEFFICIENTS:
        gram = x.mT @ x if rows > columns else x @ x.mT  # the smaller of the two
        factor = b * gram + c * (gram @ gram)
        x = a * x + (x @ factor if rows > columns else factor @ x)
    return x


def muon(
    weight: Tensor,
    grad: Tensor,
    velocity: Tensor,
    variance: Tensor,
    *,
    grad_scale: Tensor,
    go: Tensor,
    lr: Tensor,
    decay: Tensor,
    momentum: Tensor,
    dtype: torch.dtype,
) -> None:
    # weight, grad, velocity: (n, R, S); variance: (n, R, 1), or (n, 1, S) for wide matrices
    rows, columns = weight.shape[-2:]
    grad = torch.where(go > 0, grad * grad_scale, 0)
    velocity.lerp_(grad, go * (1 - momentum))
    x = orthogonalize(grad.lerp(velocity, momentum).to(dtype)).float()
    x = x * (min(rows, columns) ** 0.5 / _size(x).clamp_min(1e-6))
    # Even out the neurons by their running variance, keeping the size of the whole update.
    variance.lerp_(x.square().mean(-1 if rows >= columns else -2, keepdim=True), go * (1 - MUON_BETA2))
    evened = x * variance.clamp_min(1e-10).rsqrt()
    update = evened * (_size(x) / _size(evened).clamp_min(1e-10))
    # Cautious decay: only where the update shrinks the weight anyway.
    weight.sub_(go * lr * max(1, rows / columns) ** 0.5 * (update + decay * weight * (update * weight >= 0)))
