"""What a real detector does to a measurement."""

import math

import torch
from torch import Tensor

from cassi_fast.ops.physics.definitions import working_dtype

FEWEST_PHOTONS, MOST_PHOTONS = 1e-3, 1e12  # PyTorch's counts overflow at 9e18


def add_noise(
    y: Tensor,
    *,
    photons: float | None = None,
    read_noise: float = 0.0,
    bits: int | None = None,
    full_scale: Tensor | float | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """``y`` with shot noise, then read noise, then quantisation, in its own units. Gradients pass straight through.

    Args:
        y: measurements, (..., H, W').
        photons: the mean count of a pixel at full scale, for Poisson noise. Negative values count as no light.
        read_noise: the standard deviation of Gaussian noise, as a share of full scale.
        bits: the converter's depth. It clips to [0, full scale] and rounds to 2 ** bits levels.
        full_scale: the value of ``y`` that fills a pixel. By default it is each frame's maximum.
        generator: a source of random numbers on ``y``'s device.
    """
    if not isinstance(y, Tensor) or not y.is_floating_point():
        raise TypeError(f"expected y to be a floating-point torch.Tensor, got {getattr(y, 'dtype', type(y))}")
    if y.ndim < 2:
        raise ValueError(f"expected y of shape (..., H, W'), got {tuple(y.shape)}")
    for name, value in (("photons", photons), ("full_scale", full_scale)):
        if value is not None and not isinstance(value, Tensor) and not 0 < value < math.inf:
            raise ValueError(f"expected {name} to be positive and finite, got {value}")
    if photons is not None and not FEWEST_PHOTONS <= photons <= MOST_PHOTONS:
        raise ValueError(f"expected {FEWEST_PHOTONS:g} to {MOST_PHOTONS:g} photons, got {photons:g}")
    if not 0 <= read_noise < math.inf:
        raise ValueError(f"expected read_noise to be 0 or more, got {read_noise}")
    if bits is not None and bits not in range(1, 25):
        raise ValueError(f"expected 1 to 24 bits, got {bits}")
    if y.numel() == 0 or (photons is None and not read_noise and bits is None):
        return y

    clean = y.detach().to(working_dtype(y))
    if full_scale is None:
        full_scale = clean.amax((-2, -1), keepdim=True).clamp_min(torch.finfo(clean.dtype).tiny)
    level = clean / full_scale
    if photons is not None:
        level = torch.poisson(level.clamp_min(0) * photons, generator) / photons
    if read_noise:
        level = level + read_noise * torch.empty_like(level).normal_(generator=generator)
    if bits is not None:
        level = (level.clamp(0, 1) * (2**bits - 1)).round() / (2**bits - 1)
    return (level * full_scale).to(y.dtype) + (y - y.detach())
