"""The views of a scene, as the data step sees them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cassi_fast.physics.camera import CASSI

from .belief import LEVELS
from .canvas import Canvas

TINY = 1e-12
TRAITS = 6
LEAST_LEVEL = 0.05


def mean_of(images: Tensor) -> Tensor:
    """(B,)."""
    return images.mean(tuple(range(1, images.ndim)))


def level_of(images: Tensor, valid: Tensor) -> Tensor:
    """(B,): the mean size of the valid pixels; but with a few lit pixels in a large frame, a share of theirs."""
    sizes = images.abs()
    mean = mean_of(sizes)
    lit = mean_of(sizes * (sizes / mean.clamp_min(1e-37)[:, None, None]))
    return torch.maximum(mean / mean_of(valid).clamp_min(TINY), LEAST_LEVEL * lit)


def dot(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """Over the frames of all shots: (B, 1, 1)."""
    products = [(a * b).sum((1, 2), keepdim=True) for a, b in zip(first, second, strict=True)]
    return sum(products[1:], products[0])


class Shot:
    """A coded frame (B, H, W'), whose rows run along its own dispersion.

    Attributes:
        cover: Φᵀ of the valid pixels.
        open_level: the usual value of that where the mask is open, (B,).
        traits: (B, TRAITS) numbers near ±1 that tell one kind of camera from another.
    """

    def __init__(self, y: Tensor, valid: Tensor, camera: CASSI, canvas: Canvas, cosines: Tensor) -> None:
        self._camera, self.canvas = canvas.camera_for(camera), canvas
        y, valid = canvas.padded(y), canvas.padded(valid)
        self.y, self.valid = self._turned(y), self._turned(valid)
        self.grid = canvas.grid_for(camera, self.y.shape[1:])
        self.cover = self.spread(self.valid)
        cover = canvas.to_scene(self.cover)
        energies = torch.linalg.vector_norm(cover, dim=(2, 3)).square()
        self.open_level = (energies.sum(1) / cover.sum((1, 2, 3)).clamp_min(TINY)).clamp_min(TINY)
        steady, likeness = _pattern(
            self._turned(cover[:, camera.bands // 2]), self._turned(cover[:, camera.bands // 2 - 1])
        )
        extent = max(camera.offsets)
        sizes = [torch.full_like(steady, math.log(size)) for size in (camera.bands / 28, (extent + 5) / 50)]
        self.traits = torch.cat([*sizes, (2 * steady + 0.01).log(), 2 * likeness - 1], 1)

        from scipy.fft import next_fast_len  # the other networks run without SciPy

        rows, columns = self.y.shape[1:]
        self._size = next_fast_len(rows + 6), next_fast_len(columns + math.ceil(extent / 3), real=True)
        down = 2 * torch.pi * torch.fft.fftfreq(self._size[0], dtype=y.dtype, device=y.device)[:, None]
        along = 2 * torch.pi * torch.fft.rfftfreq(self._size[1], dtype=y.dtype, device=y.device)
        # The dispersion turns each cosine of the spectrum into a range of frequencies along the rows.
        phases = along[:, None] * torch.stack([y.new_full((), offset) for offset in camera.offsets])
        spectra = (energies / energies.mean(1, keepdim=True).clamp_min(TINY)).sqrt()[..., None] * cosines
        self._powers = ((phases.cos() @ spectra).square() + (phases.sin() @ spectra).square()).mT / camera.bands
        blur, widths = camera.optics.blur or (0, 0), camera.optics.band_width or (0,)
        self._passed = (-((blur[0] * down) ** 2) - (blur[1] ** 2 + min(widths) ** 2 / 12) * along**2).exp()
        # A smooth error takes on the spectrum of the mask's pattern, and keeps its own through the mask's mean.
        near, steady = 0.65 * likeness[:, :1, None].clamp_max(0.9), steady[..., None]
        lobes = [(1 - near**2) / (1 + near**2 - 2 * near * angle.cos()) for angle in (down, along)]
        self._pattern, self._windows, window = (1 - steady) * lobes[0] * lobes[1], [], y.new_ones(())
        for level in range(LEVELS):
            window = window * ((down * 2**level / 2).cos() * (along * 2**level / 2).cos()) ** 6
            self._windows.append(steady * window / window.mean())

    def measure(self, cube: Tensor) -> Tensor:
        return self._turned(self._camera(self.canvas.turned(cube)))

    def spread(self, image: Tensor) -> Tensor:
        return self.canvas.turned(self._camera.adjoint(self._turned(image)))

    def whitening(self, shares: Tensor, floor: Tensor) -> Tensor:
        """One over the frame's power spectrum, if the scene's errors have these ``shares`` (B, 1 + LEVELS, K)."""
        fine, *levels = (shares @ self._powers).split(1, 1)
        power = fine + sum(levels) * self._pattern
        for level, window in zip(levels, self._windows, strict=True):
            power = torch.addcmul(power, level, window)
        return 1 / torch.addcmul(floor, power, self._passed)

    def filtered(self, image: Tensor, gains: Tensor) -> Tensor:
        result = torch.fft.irfft2(torch.fft.rfft2(image, self._size) * gains, self._size)
        return result[:, : image.shape[1], : image.shape[2]]

    def _turned(self, image: Tensor) -> Tensor:
        return image.mT if self._camera.axis == "height" else image


def _pattern(mask: Tensor, beside: Tensor) -> tuple[Tensor, Tensor]:
    """The share of a mask's energy that is in its mean, (B, 1), and (B, 3) its correlation with itself one row away,
    two columns away, and in the band ``beside``."""
    energy = mean_of(mask * mask).clamp_min(TINY)
    steady = (mean_of(mask).square() / energy).clamp_max(0.999)[:, None]
    beside = beside * (energy / mean_of(beside * beside).clamp_min(TINY)).sqrt()[:, None, None]
    products = torch.stack([mean_of(mask * other) / energy for other in (mask.roll(1, 1), mask.roll(2, 2), beside)], 1)
    return steady, ((products - steady) / (1 - steady)).clamp(0, 1)


class Whitener(NamedTuple):
    """Nearly inverts the covariance of a shot's residual."""

    shot: Shot
    weights: Tensor
    gains: Tensor

    def __call__(self, residual: Tensor) -> Tensor:
        return self.weights * self.shot.filtered(self.weights * residual, self.gains)


def spread_together(images: Sequence[Tensor], whiteners: Sequence[Whitener]) -> Tensor:
    cubes = [whitener.shot.spread(image) for image, whitener in zip(images, whiteners, strict=True)]
    return sum(cubes[1:], cubes[0])


class SideImage(NamedTuple):
    """An uncoded image (B, C, H, W) on the canvas."""

    y: Tensor
    valid: Tensor
    response: Tensor
