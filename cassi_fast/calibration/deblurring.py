"""The lens's blur and the sharp mask behind it, from the lines' pictures of the mask."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from cassi_fast.physics.camera import CASSI

from .lines import Line
from .pattern import local_mean

SAMPLE = 128  # pixels across, of the part of a frame in which its blur is measured
LARGEST_BLUR, WIDEST_FILTER = 2.5, 8.0  # pixels
SHARP = 0.1  # a smaller σ is not worth modelling
NOISE = 0.003  # frequencies that the blur leaves less of their power are not restored
BEAM = 21  # pixels across, over which the light's unevenness is averaged
ITERATIONS = 30


class Blur(NamedTuple):
    """The lens's σ across and along the dispersion, and the pixels over which each line's own width smears it."""

    across: float
    along: float
    widths: tuple[float, ...]


def blur_of(lines: Sequence[Line]) -> Blur:
    """A mask is open or shut, so the right blur is the one whose removal leaves the picture nearest to two levels."""
    samples = [_Sample(line) for line in lines]
    lasers = [sample for sample, line in zip(samples, lines, strict=True) if line.is_laser]
    across, along, widths = 0.5, 0.5, dict.fromkeys(samples, 0.0)

    def greyness(chosen: Sequence[_Sample], across: float, along: float) -> float:
        return sum(sample.greyness(across, along, widths[sample]) for sample in chosen)

    for _ in range(2):
        for sample in samples:
            if sample not in lasers:
                widths[sample] = _lowest(lambda width: sample.greyness(across, along, width), WIDEST_FILTER)  # noqa: B023
        across = _lowest(lambda sigma: greyness(samples, sigma, along if lasers else sigma), LARGEST_BLUR)  # noqa: B023
        # Through filters alone, the lens cannot be told from their width, and is taken to be round.
        along = _lowest(lambda sigma: greyness(lasers, across, sigma), LARGEST_BLUR) if lasers else across  # noqa: B023
    return Blur(across * (across > SHARP), along * (along > SHARP), tuple(widths.values()))


def _lowest(function: Callable[[float], float], most: float) -> float:
    grid = np.linspace(0, most, 11)
    best = grid[np.argmin([function(value) for value in grid])]
    bounds = max(best - grid[1], 0), min(best + grid[1], most)
    return float(minimize_scalar(function, bounds=bounds, options={"xatol": most / 200}).x)


class _Sample:
    """The brightest part of a line's frame, without the unevenness of its light."""

    def __init__(self, line: Line) -> None:
        level = local_mean(line.light, BEAM) / local_mean(line.valid.float(), BEAM).clamp_min(1e-3)
        image = line.whole() / level.clamp_min(level.max() / 20)
        lit = local_mean((level > level.max() / 3).float(), BEAM) > 0.99  # clear of the mask's border
        lit = lit if lit.sum() > 400 else level > level.max() / 2
        middle = (lit.nonzero().float().mean(0).long() - SAMPLE // 2).clamp_min(0).tolist()
        part = tuple(slice(first, first + SAMPLE) for first in middle)
        self._spectrum, self._lit = torch.fft.rfft2(image[part]), (lit & line.valid)[part].clone()
        self._lit[:5] = self._lit[-5:] = self._lit[:, :5] = self._lit[:, -5:] = False  # the transform wraps around
        self._point = torch.zeros(1, *self._lit.shape)
        self._point[0, len(self._lit) // 2, self._lit.shape[1] // 2] = 1

    def greyness(self, across: float, along: float, width: float) -> float:
        """Without that blur, the mean distance to the nearer of two levels, capped for the sake of bad pixels."""
        lens = CASSI(torch.ones(self._lit.shape), 1, blur=(across, along), band_width=width)
        transfer = torch.fft.rfft2(torch.fft.ifftshift(lens(self._point))).real
        values = torch.fft.irfft2(self._spectrum * transfer / (transfer**2 + NOISE), self._lit.shape)[self._lit]
        is_open = values > values.square().sum() / values.sum() / 2
        shut, fully = values[~is_open].median(), values[is_open].median()
        shares = (values - shut) / (fully - shut)
        return float(shares.abs().minimum((shares - 1).abs()).clamp_max(0.5).mean().nan_to_num(0.5))


def sharp_mask(lights: Tensor, valid: Tensor, pictures: CASSI) -> tuple[Tensor, Tensor]:
    """The mask, and the ``lights`` (K, H, W) less its prediction of them, evenly lit and 0 where they are not trusted.

    ``pictures.adjoint`` takes a mask to its K pictures.
    """

    def mean(images: Tensor, weights: Tensor) -> Tensor:
        return pictures(images * weights) / pictures(weights).clamp_min(1e-3)

    def smoothed(images: Tensor) -> Tensor:
        return torch.stack([local_mean(image, BEAM) for image in images * valid])

    # Each source lights the mask in its own way. What they have in common stays in the mask, as vignetting should.
    weights = valid.float()
    own, common = smoothed(lights), smoothed(pictures.adjoint(mean(lights, weights)))
    gains = (own + common.max() / 200).clamp_min(0) / (common.abs() + common.max() / 200)
    lights, weights = lights / gains.clamp_min(0.05), weights * gains.clamp(0, 1) ** 2
    mask = mean(lights, weights).clamp_min(0)
    for is_last in (False, True):
        mask = _descended(mask, lights, weights, pictures)
        residuals = (lights - pictures.adjoint(mask)) * (weights > 0)
        if not is_last:  # a bad pixel falls on another part of the mask in each frame
            usual = residuals.square().sum() / (lights > 0.1).sum().clamp_min(1)
            weights = weights * (residuals.square() < 25 * usual + 1e-4)
    return mask, residuals


def _descended(mask: Tensor, lights: Tensor, weights: Tensor, pictures: CASSI) -> Tensor:
    """Least squares without negative light, by FISTA (Beck and Teboulle, 2009). It stops before it fits the noise."""
    steps, ahead, momentum = 1 / pictures(weights).clamp_min(0.1), mask, 1.0
    for _ in range(ITERATIONS):
        before, mask = mask, (ahead + steps * pictures((lights - pictures.adjoint(ahead)) * weights)).clamp_min_(0)
        earlier, momentum = momentum, (1 + math.sqrt(1 + 4 * momentum**2)) / 2
        ahead = mask + (earlier - 1) / momentum * (mask - before)
    return mask
