"""What the scores and the losses share: structural similarity in each window, and the angle between spectra."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

SSIM_WINDOW, SSIM_SIGMA = 11, 1.5
_BELL = np.exp(-0.5 * ((np.arange(SSIM_WINDOW) - SSIM_WINDOW // 2) / SSIM_SIGMA) ** 2)
TAPS: list[float] = (_BELL / _BELL.sum()).tolist()


def check_window_fits(image: Tensor, window: int) -> None:
    height, width = image.shape[-2:]
    if min(height, width) < window:
        raise ValueError(f"expected images of at least {window} × {window} pixels, got {height} × {width}")


def window_moments(x: Tensor, t: Tensor, mean: Callable[[Tensor, int], Tensor]) -> tuple[Tensor, ...]:
    """2 μₓμₜ, μₓ² + μₜ², 2 σₓₜ and σₓ² + σₜ² in each window; ``mean`` averages along one axis."""
    mean_x, mean_t, mean_product, mean_squares = (
        mean(mean(image, -2), -1) for image in (x, t, x * t, (x * x).addcmul_(t, t))
    )
    product, squares = (mean_x * mean_t).mul_(2), (mean_x * mean_x).addcmul_(mean_t, mean_t)
    return product, squares, mean_product.mul_(2).sub_(product), mean_squares.sub_(squares)


def structural_similarity(x: Tensor, t: Tensor, peak: float) -> Tensor:
    """The SSIM of each Gaussian window that lies inside the images (…, H, W)."""
    c1, c2 = (0.01 * peak) ** 2, (0.03 * peak) ** 2
    mean = _GaussianMean.apply if x.requires_grad or t.requires_grad else _GaussianMean.forward
    product, squares, covariance, variances = window_moments(x, t, mean)
    return product.add_(c1).div_(squares.add_(c1)).mul_(covariance.add_(c2)).div_(variances.add_(c2))


def spectral_angles(x: Tensor, t: Tensor, black: float) -> tuple[Tensor, Tensor]:
    """The angle in radians between the spectra of (…, L, H, W), and where ``t`` is lit. Elsewhere the angle is 0.

    A spectrum no longer than ``black`` has no direction, and in ``x`` counts as a right angle. Unlike an arc cosine,
    this form is exact for small angles, and has a finite gradient there.
    """
    (of_x, _), (of_t, lit) = _length(x, black), _length(t, black)
    u, v = x / of_x, t / of_t
    (apart, differs), (together, agrees) = _length(u - v, 0), _length(u + v, 0)
    angles = 2 * torch.atan2(apart * differs, torch.where(lit, together * agrees, 1))
    return (angles * lit).squeeze(-3), lit.squeeze(-3)


def _length(cube: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    """Each spectrum's length, or 1 where that is not above ``floor``, and whether it is. NaN counts as above."""
    squares = cube.square().sum(-3, keepdim=True)
    short = squares <= floor**2
    return squares.masked_fill(short, 1).sqrt(), ~short


class _GaussianMean(torch.autograd.Function):
    """Along one axis. The window is symmetric, so the gradient is the same mean. Autograd would pad 11 times."""

    generate_vmap_rule = True

    @staticmethod
    def forward(maps: Tensor, dim: int) -> Tensor:
        size = maps.shape[dim] - len(TAPS) + 1
        result = maps.narrow(dim, 0, size) * TAPS[0]
        for shift, tap in enumerate(TAPS[1:], 1):
            result.add_(maps.narrow(dim, shift, size), alpha=tap)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.dim = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        margins = [0, 0] * (-1 - ctx.dim) + [len(TAPS) - 1] * 2
        return _GaussianMean.apply(pad(gradient, margins), ctx.dim), None
