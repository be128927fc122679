"""Products of small matrices that spare a pass over the pixels.

They are redone on every call, so no cache can fall behind the weights.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .dispatch import triton_kernels

_SMALLEST_NORM = 1e-12
_EPSILON = 1e-5


@triton_kernels("folds")
def channel_attention(products: Tensor, squared_norms: Tensor, temperature: Tensor, v_mix: Tensor) -> Tensor:
    """The cross-spectral attention matrix A times v's pointwise weights: (B, C, C).

    ``products`` (B, C, C / heads) holds q·k per head, and ``squared_norms`` (B, 2C, 1) those of q and then k.
    """
    batch, heads, width = products.shape[0], temperature.shape[0], products.shape[2]
    q, k = squared_norms.clamp_min(_SMALLEST_NORM**2).rsqrt().view(batch, 2, heads, width, 1).unbind(1)
    attention = (products.view(batch, heads, width, width) * (q * temperature) * k.mT).softmax(-1)
    return (attention.to(v_mix.dtype) @ v_mix.view(heads, width, -1)).flatten(1, 2)


@triton_kernels("folds")
def token_keys_values(
    tokens: Tensor, weight: Tensor, bias: Tensor, temperature: Tensor, query_mix: Tensor
) -> tuple[Tensor, Tensor]:
    """τ · unit(K) times Q's pointwise weights, (B, heads · T, C); and V as the weight of a grouped step, (B, C, T)."""
    heads, channels = temperature.shape[0], query_mix.shape[0]
    keys, values = F.linear(tokens, weight, bias).chunk(2, -1)
    keys = keys.unflatten(-1, (heads, -1)).transpose(1, 2)
    norms = torch.linalg.vector_norm(keys, dim=-1, keepdim=True).clamp_min(_SMALLEST_NORM)
    return (keys * (temperature / norms) @ query_mix.view(heads, -1, channels)).flatten(1, 2), values.mT


@triton_kernels("folds")
def compose(second: Tensor, first: Tensor) -> Tensor:
    """The weight of the pointwise convolution ``first`` followed by the dense convolution ``second``."""
    return (second.movedim(1, -1) @ first.flatten(1)).movedim(-1, 1)


@triton_kernels("folds")
def compose_merge(
    of_flows: Tensor, of_prior: Tensor, bias: Tensor, first: Tensor, first_bias: Tensor, prior_project: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A pointwise step on two images, with the pointwise step in front of each folded in. The first has a bias."""
    return (
        compose(of_flows, first),
        compose(of_prior, prior_project),
        torch.addmv(bias, of_flows.flatten(1), first_bias),
    )


@triton_kernels("folds")
def norm_factors(means: Tensor, mean_squares: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The gains and shifts (B, C) that normalise channels with these moments, and then apply a weight and a bias."""
    gain = torch.addcmul(mean_squares, means, means, value=-1).clamp_min(0).add(_EPSILON).rsqrt() * weight
    return gain, torch.addcmul(bias, means, gain, value=-1)
