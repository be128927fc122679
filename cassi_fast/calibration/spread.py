"""How a frame's light is spread along the dispersion, whatever bands a camera claims.

Each wavelength prints the mask at its own place, so the frame's fine detail is a sum of shifted copies of the mask's.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cassi_fast.physics.camera import CASSI

from .left_out import STRIP, bright_strips
from .pattern import local_mean

GROUP = 4  # rows. The scatter between such groups gives the errors
WAVES = 1440
PITCHES = WAVES / np.arange(WAVES // 8, WAVES // 2 + 1)  # from 8 pixels down to 2
APART, ALIKE = 4, 0.35  # a mask that correlates more with its copies further away is too coarse, or repeats itself
RIDGE = 0.02  # neighbouring copies of a coarse mask are nearly alike


class Spread(NamedTuple):
    """The ``shares`` of the light at whole ``places`` along the dispersion, and what each group of rows may add."""

    places: np.ndarray
    shares: np.ndarray
    errors: np.ndarray  # (places, groups)

    def between(self, low: float, high: float) -> tuple[float, float]:
        """The share of the light from ``low`` to ``high``, and its standard error."""
        inside = (low <= self.places) & (self.places <= high)
        share = float(self.shares[inside].sum())
        return share, self._error(inside - share)

    def wave(self, pitch: float) -> tuple[float, float]:
        """The share of the light that is in a comb of that pitch, and its standard error."""
        phases = np.exp(2j * np.pi * self.places / pitch)
        return float(abs((phases * self.shares).sum())), self._error(phases)

    def comb(self) -> tuple[float, float]:
        """The pitch in pixels at which the light is most nearly a comb of many teeth, and its share in that comb."""
        sizes = np.abs(np.fft.rfft(self.shares, WAVES)[WAVES // 8 :])
        strong = sizes > 0.7 * sizes.max()
        peak = int(np.argmax(sizes * (0.8 * PITCHES[strong].max() < PITCHES)))  # and not one of its harmonics
        doubt = 4 * np.median(sizes) + 3 * self.wave(PITCHES[peak])[1]  # a few lines have every pitch
        return float(PITCHES[peak]), float(sizes[peak]) if sizes[peak] > doubt else 0.0

    def lit(self, low: float, high: float) -> tuple[float, float]:
        """That range, widened for as long as there clearly is light beyond it."""
        usual, ends = self.between(low, high)[0] / (high - low + 1), [low, high]
        for end, side in enumerate((-1, 1)):
            while True:
                share, error = self.between(*sorted((ends[end] + side * 1.5, ends[end] + side * 4.49)))
                if share <= max(3 * error, 3 * usual / 15, 0):
                    break
                ends[end] += side
        return ends[0], ends[1]

    def _error(self, weights: np.ndarray) -> float:
        """No product of matrices: NumPy's threads would go on spinning, and halve the speed of PyTorch's."""
        return float(np.sqrt((np.abs((weights[:, None] * self.errors).sum(0)) ** 2).sum()))


def spread_of(
    y: Tensor, valid: Tensor, mask: Tensor, middle: int, reach: int, tilt: float = 0.0, rows: int = 8 * STRIP
) -> Spread | None:
    """Within ``reach`` of the ``middle``, where the ``mask`` has the frame's rows. None if the mask does not show."""
    chosen = bright_strips(y, rows, STRIP).flatten()
    y, valid, mask = (image[chosen[: len(chosen) // GROUP * GROUP]] for image in (y, valid.float(), mask))
    if mask.std(0).mean() < mask.std() / 3:  # stripes: every row would err alike
        return None
    places = np.arange(middle - reach - 2, middle + reach + 3)
    canvas = pad(mask - local_mean(mask), (int(places[-1]), y.shape[1] - mask.shape[1] - int(places[0])))
    copies = CASSI(torch.ones_like(y), offsets=-places, tilt=tilt or None).adjoint(canvas)
    level = local_mean(y * valid) / local_mean(valid).clamp_min(1e-3)
    # Relative to the level, so that no bright object has more say than its pixels give it.
    weights = valid / (level.abs() + level.abs().mean() + 1e-20)
    copies = copies.mul_(level.clamp_min(0) * weights).flatten(1)
    normal = (copies @ copies.T).double()
    likeness = normal / (normal.diagonal()[:, None] * normal.diagonal()).sqrt().clamp_min(1e-20)
    if likeness.triu(APART).abs().max() > ALIKE:
        return None
    normal.diagonal().add_(RIDGE * normal.diagonal().mean() + 1e-20)
    detail = ((y - level) * weights).flatten()
    light = torch.linalg.solve(normal, (copies @ detail).double())
    missed = copies.mul_(detail - light.float() @ copies).unflatten(1, (len(y) // GROUP, -1)).sum(2)
    errors, total = torch.linalg.solve(normal, missed.double()), light.sum()
    if total <= 4 * errors.sum(0).norm():
        return None
    return Spread(places, (light / total).numpy(), (errors / total).numpy())
