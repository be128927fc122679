"""Looks for a mask's pattern in a frame, without solving for the scene.

Every band prints the mask on the detector, so whatever the spectra are, the frame's fine detail correlates with that of
the flat field. Noise and the scene's own texture only add to the uncertainty.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from cassi_fast.physics.camera import CASSI, flat_field

DETAIL = 7  # pixels across, of the mean that a frame's detail is measured from
NEARLY = 0.7  # a smaller shift along the dispersion is preferred if its correlation is this share of the best
ALONG = 4  # pixels, the largest shift along the dispersion that is looked for


class Match(NamedTuple):
    """Where a mask's pattern lies, and by how many standard deviations it stands out there."""

    strength: float
    across: float
    along: int


class Depth(NamedTuple):
    """The pattern's contrast in the frame, as a share of what the frame's light should give, and its standard error."""

    share: float
    error: float


def local_mean(image: Tensor, size: int = DETAIL, mode: str = "replicate") -> Tensor:
    padded = pad(image[None], (size // 2,) * 4, mode=mode)[0]
    return padded.unfold(0, size, 1).sum(-1).T.contiguous().unfold(0, size, 1).sum(-1).T.contiguous() / size**2


def share_below(image: Tensor, share: float) -> float:
    """The value that this share of the pixels does not exceed."""
    return float(image.flatten().kthvalue(max(1, round(share * image.numel()))).values)


def flat_of(mask: Tensor, camera: CASSI) -> Tensor:
    """The flat field of another mask (1 or L, H, W) in the scene's layout."""
    return flat_field(camera.with_mask(mask[None]))[0]


class Pattern:
    """The fine detail of a frame (H, W'), evened out so that no edge or hot pixel outweighs the rest."""

    def __init__(self, y: Tensor, valid: Tensor) -> None:
        self._level = local_mean(y * valid) / local_mean(valid.float()).clamp_min(1e-3)
        detail = (y - self._level) * valid
        usual = local_mean(detail.abs(), 2 * DETAIL + 1)
        self._weight = valid / (usual + usual.mean() / 4).clamp_min(1e-12)
        self._size = float((detail * self._weight).norm())  # with the stars, which are no part of any pattern
        self._detail = (detail * self._weight).clamp_(-4, 4)

    def likeness(self, flat: Tensor) -> float:
        """The correlation coefficient with a flat field's detail."""
        expected = self._expected(flat)
        return float((expected * self._detail).sum() / (expected.norm() * self._detail.norm()).clamp_min(1e-12))

    def depth(self, flat: Tensor, pedestal: float = 0.0) -> Depth:
        expected = self._expected(flat, pedestal)
        energy = float(expected.square().sum())
        if energy < 1e-6:
            return Depth(1.0, math.inf)
        share = float((expected * self._detail).sum()) / energy
        # Neighbouring pixels err together, so the error comes from the scatter between patches.
        misses = (expected * (self._detail - share * expected))[None]
        return Depth(share, float(avg_pool2d(misses, 8, ceil_mode=True, divisor_override=1).norm()) / energy)

    def contrast(self, flat: Tensor, pedestal: float) -> float:
        """How much detail of any kind the frame has, as a share of what the mask should give."""
        return float(self._size / self._expected(flat, pedestal).norm().clamp_min(1e-12))

    def match(self, flat: Tensor, reach: int) -> Match:
        """The best place for a flat field within ``reach`` rows. Whole steps along the dispersion only rename bands."""
        spectrum = torch.fft.rfft2(self._detail) * torch.fft.rfft2(flat - local_mean(flat)).conj()
        lags = torch.fft.irfft2(spectrum, self._detail.shape)
        chance = torch.cat([lags[:, :ALONG], lags[:, -ALONG:]]).abs().median() / 0.6745
        across, along = (torch.tensor(sorted(range(-most, most + 1), key=abs)) for most in (reach, ALONG))
        near = lags[across][:, along] / chance.clamp_min(1e-12)
        row = int(near.amax(1).argmax())
        column = int((near[row] >= NEARLY * near[row].max()).int().argmax())
        above, at, below = (lags[across[row] + side, along[column]].clamp_min(0) for side in (-1, 0, 1))
        between = float((below - above) / (above + at + below).clamp_min(1e-12))
        return Match(float(near[row].max()), int(across[row]) + between, int(along[column]))

    def _expected(self, flat: Tensor, pedestal: float = 0.0) -> Tensor:
        """The detail that a grey scene of the frame's brightness would give."""
        mean = local_mean(flat)
        grey = (self._level - pedestal).clamp_min(0) / mean.clamp_min(mean.max() / 20 + 1e-12)
        return (flat - mean) * grey * self._weight
