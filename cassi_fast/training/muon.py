"""Muon (Jordan et al., 2024): momentum whose update of each weight matrix is made orthogonal."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
SMALLEST_SIDE = 16


def suits_muon(weight: Tensor) -> bool:
    """Whether this weight mixes many channels, unlike a depthwise kernel, a norm's gain or a bias."""
    return weight.ndim >= 2 and min(weight.shape[:2]) >= SMALLEST_SIDE


def orthogonalised(matrices: Tensor) -> Tensor:
    """A batch of matrices with their singular values moved close to 1 by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """``torch.optim.Muon`` with ``adjust_lr_fn="match_rms_adamw"``, for networks made of many small convolutions.

    It takes convolution kernels, treats all weights of one shape in one batch, and, like the fused Adam, skips the step
    without asking the host where the tensor ``found_inf`` is 1.
    """

    found_inf: Tensor

    def __init__(self, weights: Iterable[Tensor], lr: Tensor, weight_decay: float = 0.0) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for weight in weights:
            by_shape.setdefault(weight.shape, []).append(weight)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr, "weight_decay": weight_decay})
        self.found_inf = torch.zeros_like(lr)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        taken = 1 - self.found_inf
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            gradient = torch.stack([weight.grad for weight in weights]).flatten(2).nan_to_num_(0, 0, 0)
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(gradient[0])
            momenta = [self.state[weight]["momentum"] for weight in weights]
            momentum = torch.stack(momenta).lerp_(gradient, (1 - MOMENTUM) * taken)
            torch._foreach_copy_(momenta, momentum.unbind())
            update = orthogonalised(torch.lerp(gradient, momentum, MOMENTUM))
            update = 0.2 * math.sqrt(max(update.shape[1:])) * update.reshape(-1, *weights[0].shape)
            if group["weight_decay"]:
                update.add_(torch.stack(weights), alpha=group["weight_decay"])
            torch._foreach_sub_(weights, update.mul_(group["lr"] * taken).unbind())
