"""The spectra (B, L, K) that a cube's components stand for: cosines, and whatever finer structure goes with them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cassi_fast.ops.fused import fused, steps

from .belief import Belief
from .views import TINY, Whitener, dot, spread_together

RIDGE = 1e-4
CHANCE = 0.5  # each free number explains about this much of a pixel's worth of mere noise


def cosines(bands: int, components: int, like: Tensor) -> Tensor:
    """(L, K), with a mean square of 1, so that a spectrum has the same components however finely it is sampled.

    Those that the bands cannot resolve are 0.
    """
    k, band = (torch.arange(count, dtype=like.dtype, device=like.device) for count in (components, bands))
    return torch.cos(torch.pi / bands * k * (band[:, None] + 0.5)) * (1 + k.sign()).sqrt() * (k < bands)


@fused
def mixed(planes: Tensor, matrix: Tensor) -> Tensor:
    """A matrix (B, M, K) times each pixel of (B, K, H, W)."""
    return steps.convolve(planes, matrix)


@fused
def lifted(components: Tensor, depth: Tensor, basis: Tensor, analysis: Tensor) -> Tensor:
    """Without the negative light beyond ``depth``. Bright and negative specks could otherwise cancel, and grow."""
    return components + steps.convolve(steps.relu(-depth - steps.convolve(components, basis)), analysis)


@torch.no_grad()
def refitted(
    basis: Tensor, belief: Belief, residuals: Sequence[Tensor], whiteners: Sequence[Whitener]
) -> tuple[Tensor, list[Tensor]]:
    """A step of weighted least squares for the basis beyond the cosines, and what that explains of the residuals.

    The fine structure of a spectrum, from a lamp or an emission line, goes with its slow components all over a scene.
    """
    _, bands, count = basis.shape
    slow = cosines(bands, count, basis)
    whitened = [whiten(residual) for whiten, residual in zip(whiteners, residuals, strict=True)]
    trace = belief.trace + 0.3 * belief.trace.mean((2, 3), keepdim=True) + TINY
    gradient, moments = _moments(spread_together(whitened, whiteners), belief.mean, trace)
    gradient = gradient - slow @ (slow.T @ gradient) / bands
    ridge = RIDGE * moments.diagonal(dim1=1, dim2=2).sum(1, keepdim=True) + TINY
    direction = gradient @ torch.linalg.inv_ex(moments + ridge.expand(-1, count).diag_embed()).inverse

    cube = mixed(belief.mean, direction)
    changes = [whitener.shot.measure(cube) * whitener.shot.valid for whitener in whiteners]
    slope = dot(whitened, changes)
    curvature = dot(changes, [whiten(change) for whiten, change in zip(whiteners, changes, strict=True)])
    length = slope / (curvature + 1e-30)
    pixels = sum(residual[0].numel() for residual in residuals)
    by_chance = CHANCE * (bands - count) * count * dot(residuals, whitened) / pixels
    length = length * (1 - by_chance / (length * slope + TINY)).clamp_min(0)
    return basis + length * direction, [length * change for change in changes]


@fused
def _moments(cube: Tensor, a: Tensor, trace: Tensor) -> tuple[Tensor, Tensor]:
    return steps.gram(cube, a, 1), steps.gram(a / trace, a, 1)
