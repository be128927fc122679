"""Frames of an evenly lit mask at single wavelengths, and where on the sensor each shows it."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from cassi_fast.physics.sensor import Sensor

from .pattern import local_mean, share_below

ALIKE = 0.25  # the least correlation of two frames that show the same mask
SOFTENING = 1.5  # σ in pixels. The peak of a softened correlation is Gaussian, whatever the mask's edges are
CLIPPED = 0.03  # the share of the lit pixels that may be saturated


class Line(NamedTuple):
    """The light of one frame, about 1 in the open cells of the mask, and 0 where it is not ``valid``."""

    wavelength: float
    is_laser: bool  # a filter passes a range of wavelengths, which smears the mask
    light: Tensor
    valid: Tensor

    @classmethod
    def of(cls, wavelength: float, is_laser: bool, raws: Tensor, sensor: Sensor) -> "Line":
        """From raw frames (N, H, W)."""
        name = f"the frame at {wavelength:g} nm"
        light, valid = sensor.cleaned(raws.mean(0))
        level = share_below(light, 0.998)
        if not level > 0:
            raise ValueError(f"expected light in {name}, got none above the dark level")
        valid = valid & ~saturated(raws, valid, light > level / 2, name) & (light < 2 * level)
        return cls(wavelength, is_laser, light * valid / level, valid)

    def whole(self) -> Tensor:
        """The light, with that of the nearest pixels at those that are not valid."""
        near = local_mean(self.light, 3) / local_mean(self.valid.float(), 3).clamp_min(1e-3)
        return torch.where(self.valid, self.light, near)

    def turned(self) -> "Line":
        return self._replace(light=self.light.T.contiguous(), valid=self.valid.T.contiguous())


def saturated(raws: Tensor, valid: Tensor, lit: Tensor, name: str) -> Tensor:
    """The pixels at the top of the sensor's range. If they are many among the ``lit``, the frame is of no use."""
    counts = raws[0][valid & lit]
    top = raws.masked_fill(~valid, 0).max()
    # Without noise the mask's open cells are all equal too, but then hardly any value lies just below them.
    if not torch.equal(counts, counts.round()) or len(counts[counts > 0.9 * top].unique()) < 10:
        return torch.zeros_like(valid)
    if (share := float((counts == top).float().mean())) > CLIPPED:
        raise ValueError(f"expected {name} to be unsaturated, got {share:.0%} of its lit pixels at {top:g}")
    return (raws == top).any(0)


def black_level(raw: Tensor) -> float:
    """For want of a dark frame: the level beside the mask, where the frame is dim and has no pattern."""
    low, high = share_below(raw, 0.002), share_below(raw, 0.998)
    mean = local_mean(raw, 9)
    detail = local_mean((raw - mean).abs(), 9)
    beside = (detail < share_below(detail, 0.99) / 5) & (mean < low + (high - low) / 10)
    if beside.float().mean() > 0.01:
        return float(mean[beside].median())
    if abs(low) > (high - low) / 50:
        raise ValueError("expected a dark frame, since the mask fills the sensor and hides its black level, got none")
    return 0.0


def places_of(lines: list[Line]) -> np.ndarray:
    """(K, 2): how many rows and columns each line's picture of the mask lies from the middle line's."""
    middle = len(lines) // 2
    shape = [next_fast_len(2 * size, real=True) for size in lines[0].light.shape]
    frequencies = torch.fft.fftfreq(shape[0])[:, None] ** 2 + torch.fft.rfftfreq(shape[1]) ** 2
    softening = (-((torch.pi * SOFTENING) ** 2) * frequencies).exp()

    def softened(line: Line) -> Tensor:
        level = local_mean(line.light, 11) / local_mean(line.valid.float(), 11).clamp_min(1e-3)
        spectrum = torch.fft.rfft2((line.light - level) * line.valid, shape) * softening
        return spectrum / torch.fft.irfft2(spectrum, shape).norm().clamp_min(1e-20)

    reference, places = softened(lines[middle]).conj(), np.zeros((len(lines), 2))
    for place, line in zip(places, lines, strict=True):
        lags = torch.fft.fftshift(torch.fft.irfft2(softened(line) * reference, shape)).numpy()
        row, column = np.unravel_index(lags.argmax(), lags.shape)
        if lags[row, column] < ALIKE:
            raise ValueError(
                f"expected the same mask at {line.wavelength:g} and {lines[middle].wavelength:g} nm, got frames that "
                f"correlate by only {lags[row, column]:.2f}: one is too dark, too smeared or of something else"
            )
        place[0] = row - shape[0] // 2 + _summit(lags[row - 1 : row + 2, column])
        place[1] = column - shape[1] // 2 + _summit(lags[row, column - 1 : column + 2])
    return places


def _summit(values: np.ndarray) -> float:
    """Where the Gaussian through three values peaks, from the middle one."""
    before, here, after = np.log(values.clip(1e-3))
    return float((before - after) / (2 * (before - 2 * here + after)))
