"""The latent diffusion's reverse process."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .dispatch import triton_kernels

SLOPE = 0.1


def conditioning(condition: Tensor, time: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The first layer's share from [condition, time]: (steps, B, tokens, width) for a ``time`` of (steps, B or 1)."""
    width = condition.shape[-1]
    return torch.addcmul(F.linear(condition, weight[:, :width], bias), time[..., None, None], weight[:, width])


def predict(z: Tensor, conditioned: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
    """The MLP. ``weights[0]`` is the first layer's part for z, whose bias is in ``conditioned``."""
    h = F.leaky_relu(F.linear(z, weights[0]) + conditioned, SLOPE)
    for weight, bias in zip(weights[1:], biases, strict=True):
        h = F.leaky_relu(F.linear(h, weight, bias), SLOPE)
    return h


def reverse_diffusion(
    z: Tensor, conditioned: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], shares: Tensor
) -> Tensor:
    """For each step in turn, z ← shares[step, 0] · MLP(z) + shares[step, 1] · z. The shares get no gradient."""
    return diffusion_steps(z, conditioned, shares.detach(), *weights, *biases)


@triton_kernels("diffusion")
def diffusion_steps(z: Tensor, conditioned: Tensor, shares: Tensor, *layers: Tensor) -> Tensor:
    weights, biases = layers[: len(layers) // 2 + 1], layers[len(layers) // 2 + 1 :]
    for step, share in zip(conditioned, shares, strict=True):
        z = torch.addcmul(z * share[1], predict(z, step, weights, biases), share[0])
    return z
