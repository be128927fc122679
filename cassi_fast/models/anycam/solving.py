"""Conjugate gradients for the data step, with step lengths that suit each part of a large frame."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cassi_fast.ops.fused import fused, steps

from .belief import Belief, Covariance
from .views import TINY, Whitener, spread_together

SHARED = 0.03  # of the whole scene's sum goes into each knot's, so that no step length rests on nothing


def conjugate_gradients(
    belief: Belief,
    basis: Tensor,
    residuals: Sequence[Tensor],
    variances: Sequence[Tensor],
    whiteners: Sequence[Whitener],
    iterations: int,
    reach: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Towards mean + Σ Aᵀ (A Σ Aᵀ + variances)⁻¹ residuals, where A is the basis and then the cameras.

    One step length for a whole frame would suit its dark ground and overshoot in a small, bright object. So the inner
    products are taken around each knot of a coarse grid. With a single knot this is the textbook method.
    A pixel's squared move stays under ``reach``, so that a few iterations cannot make a speck that then grows.
    Returns the components, the pull on them and the squared distance that they have moved.
    """
    analysis, grid = basis.mT.contiguous(), whiteners[0].shot.canvas.grid
    grids = [whitener.shot.grid for whitener in whiteners]

    def dot(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
        sums = [own.sums(a * b) for own, a, b in zip(grids, first, second, strict=True)]
        return sum(sums[1:], sums[0])

    directions = [whiten(residual) for whiten, residual in zip(whiteners, residuals, strict=True)]
    energy, legs = _steadied(dot(residuals, directions)), []
    for remaining in reversed(range(iterations)):
        pull, move, work = _response(spread_together(directions, whiteners), analysis, belief.covariance)
        noises = [variance * direction for variance, direction in zip(variances, directions, strict=True)]
        curvature = _steadied(grid.sums(work[:, 0]) + dot(directions, noises)) + TINY
        length = grid.ratio(energy, curvature)[:, None]
        legs.append((pull, move, length))
        if remaining:
            cube = _cube(move, length, basis)
            residuals = [
                residual - whitener.shot.measure(cube) - own.ratio(energy, curvature) * noise
                for residual, whitener, own, noise in zip(residuals, whiteners, grids, noises, strict=True)
            ]
            del cube
            whitened = [whiten(residual) for whiten, residual in zip(whiteners, residuals, strict=True)]
            before, energy = energy + TINY, _steadied(dot(residuals, whitened))
            kept = (own.ratio(energy, before) for own in grids)
            directions = [torch.addcmul(*parts) for parts in zip(whitened, kept, directions, strict=True)]
    return _arrival(belief.mean, reach, *legs)


def _steadied(sums: Tensor) -> Tensor:
    sums = sums.clamp_min(0)
    return sums + SHARED * sums.mean((1, 2), keepdim=True)


@fused
def _response(cube: Tensor, analysis: Tensor, covariance: Covariance) -> tuple[Tensor, Tensor, Tensor]:
    pull = steps.convolve(cube, analysis)
    move = covariance.times(pull)
    return pull, move, steps.channel_dot(pull, move)


@fused
def _cube(move: Tensor, length: Tensor, basis: Tensor) -> Tensor:
    return steps.convolve(move * length, basis)


@fused
def _arrival(start: Tensor, reach: Tensor, *legs: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    pulls = [pull * length for pull, _, length in legs]
    moves = [move * length for _, move, length in legs]
    move = sum(moves[1:], moves[0])
    moved = steps.channel_dot(move, move)
    share = moved / reach
    kept = steps.rsqrt(1 + share * share)
    return start + move * kept.sqrt(), sum(pulls[1:], pulls[0]), moved * kept
