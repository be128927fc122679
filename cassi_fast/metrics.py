"""Scores of a reconstruction against the truth.

Each takes two tensors (L, H, W) or (B, L, H, W), and gives one float64 value per scene. NumPy arrays have to name
their ``band_axis``, since files keep the bands last and tensors first; they give a float or an array.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cassi_fast.ops.similarity import (
    SSIM_WINDOW,
    check_window_fits,
    spectral_angles,
    structural_similarity,
    window_moments,
)

Array = Tensor | np.ndarray
Variant = Literal["standard", "benchmark"]
UIQI_WINDOW = 8
STRIP_PIXELS = 3 * 2**17  # scores work on pieces that stay in the cache


def rmse(estimate: Array, truth: Array, *, band_axis: int | None = None) -> Any:
    """The root of the mean squared error over the whole cube."""
    return _per_scene(lambda x, t: _band_errors(x, t).mean().sqrt(), estimate, truth, band_axis)


def psnr(
    estimate: Array, truth: Array, *, peak: float = 1.0, variant: Variant = "standard", band_axis: int | None = None
) -> Any:
    """Each band's 10 log₁₀(peak² / MSE) in dB, averaged over the bands.

    Bands with no error at all are left out, so the result is infinite only for identical cubes. The ``"benchmark"``
    variant scores round(256 · x / peak), unclamped, with a peak of 255.
    """
    _check_options(peak, variant)

    def score(x: Tensor, t: Tensor) -> Tensor:
        if variant == "benchmark":
            errors = _band_errors((x * (256 / peak)).round(), (t * (256 / peak)).round()) / 255**2
        else:
            errors = _band_errors(x, t) / peak**2
        return -10 * (errors[errors != 0] if errors.any() else errors).log10().mean()

    return _per_scene(score, estimate, truth, band_axis)


def ssim(
    estimate: Array, truth: Array, *, peak: float = 1.0, variant: Variant = "standard", band_axis: int | None = None
) -> Any:
    """Structural similarity (Wang et al., 2004) with an 11 × 11 Gaussian window, σ = 1.5, averaged over the bands.

    Only windows inside the image count. The ``"benchmark"`` variant pads the image with zeros instead.
    """
    _check_options(peak, variant)

    def score(x: Tensor, t: Tensor) -> Tensor:
        if variant == "benchmark":
            x, t = (pad(cube, [SSIM_WINDOW // 2] * 4) for cube in (x, t))
        return _mean_over_windows(functools.partial(structural_similarity, peak=peak), x, t, SSIM_WINDOW)

    return _per_scene(score, estimate, truth, band_axis)


def uiqi(estimate: Array, truth: Array, *, band_axis: int | None = None) -> Any:
    """The universal image quality index (Wang and Bovik, 2002) on sliding 8 × 8 windows, averaged over the bands.

    Two flat windows agree in structure, and two black ones in brightness too.
    """

    def quality(x: Tensor, t: Tensor) -> Tensor:
        # With no stabilising constants, float32 would leave only rounding noise in the variance of a smooth window.
        product, squares, covariance, variances = window_moments(x.double(), t.double(), _mean_of_eight)
        structure = covariance.div_(variances).masked_fill_(variances <= 1e-13 * squares, 1)
        return structure.mul_(product.div_(squares).masked_fill_(squares == 0, 1))

    return _per_scene(lambda x, t: _mean_over_windows(quality, x, t, UIQI_WINDOW), estimate, truth, band_axis)


def ergas(estimate: Array, truth: Array, *, ratio: float = 1.0, band_axis: int | None = None) -> Any:
    """100 / ratio · √(mean over bands of MSE / mean²), leaving out bands whose truth is black."""
    _check_positive(ratio, "ratio")

    def score(x: Tensor, t: Tensor) -> Tensor:
        errors, means = _band_errors(x, t), t.mean((1, 2)).double()
        if not means.any():
            return errors.new_tensor(math.inf if errors.any() else 0)
        return 100 / ratio * (errors / means**2)[means != 0].mean().sqrt()

    return _per_scene(score, estimate, truth, band_axis)


def sam(estimate: Array, truth: Array, *, band_axis: int | None = None) -> Any:
    """The angle between the two spectra of a pixel in degrees, averaged over the pixels whose truth is not black.

    A black estimate of such a pixel counts as 90°.
    """

    def score(x: Tensor, t: Tensor) -> Tensor:
        rows = max(1, _strip_pixels(x) // (2 * x[:, 0].numel()))
        strips = [spectral_angles(*strip, 0) for strip in zip(x.split(rows, 1), t.split(rows, 1), strict=True)]
        angles, lit = map(torch.cat, zip(*strips, strict=True))
        return angles.sum(dtype=torch.float64).rad2deg() / lit.sum().clamp(min=1)

    return _per_scene(score, estimate, truth, band_axis)


def scores(
    estimate: Array, truth: Array, *, peak: float = 1.0, variant: Variant = "standard", band_axis: int | None = None
) -> dict[str, Any]:
    """All six scores by name."""
    return {
        "RMSE": rmse(estimate, truth, band_axis=band_axis),
        "PSNR": psnr(estimate, truth, peak=peak, variant=variant, band_axis=band_axis),
        "SSIM": ssim(estimate, truth, peak=peak, variant=variant, band_axis=band_axis),
        "ERGAS": ergas(estimate, truth, band_axis=band_axis),
        "SAM": sam(estimate, truth, band_axis=band_axis),
        "UIQI": uiqi(estimate, truth, band_axis=band_axis),
    }


def _check_positive(value: float, name: str) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"expected a positive {name}, got {value}")


def _check_options(peak: float, variant: str) -> None:
    _check_positive(peak, "peak")
    if variant not in get_args(Variant):
        raise ValueError(f"expected one of the variants {get_args(Variant)}, got {variant!r}")


def _per_scene(score: Callable[[Tensor, Tensor], Tensor], estimate: Array, truth: Array, band_axis: int | None) -> Any:
    arrays = not (isinstance(estimate, Tensor) and isinstance(truth, Tensor))
    if arrays and band_axis is None:
        raise TypeError("expected band_axis with NumPy arrays: -1 for (H, W, L), or -3 for (L, H, W)")
    x, t = (a.detach() if isinstance(a, Tensor) else _as_tensor(a) for a in (estimate, truth))
    if x.shape != t.shape or x.ndim not in (3, 4) or not x.numel():
        raise ValueError(f"expected two cubes or batches of one shape, got {tuple(x.shape)} and {tuple(t.shape)}")
    device = "cpu" if x.device.type == "mps" else x.device  # Apple's GPUs have no float64
    dtype = torch.float64 if torch.float64 in (x.dtype, t.dtype) else torch.float32
    x, t = (cube.movedim(-3 if band_axis is None else band_axis, -3).to(device, dtype).contiguous() for cube in (x, t))
    result = score(x, t).double() if x.ndim == 3 else torch.stack([*map(score, x, t)]).double()
    return result.cpu().numpy()[()] if arrays else result


def _as_tensor(array: np.ndarray) -> Tensor:
    array = np.asarray(array)
    return torch.from_numpy(np.require(array, np.float64 if array.itemsize == 8 else np.float32, ["C", "W"]))


def _strip_pixels(cube: Tensor) -> int:
    return STRIP_PIXELS if cube.is_cpu else 64 * STRIP_PIXELS


def _band_errors(x: Tensor, t: Tensor) -> Tensor:
    bands = max(1, _strip_pixels(x) // x[0].numel())
    pieces = zip(x.split(bands), t.split(bands), strict=True)
    return torch.cat([(a - b).square_().mean((1, 2)) for a, b in pieces]).double()


def _mean_of_eight(maps: Tensor, dim: int) -> Tensor:
    for shift in (1, 2, 4):
        size = maps.shape[dim] - shift
        maps = maps.narrow(dim, 0, size) + maps.narrow(dim, shift, size)
    return maps.mul_(1 / 8)


def _mean_over_windows(score: Callable[[Tensor, Tensor], Tensor], x: Tensor, t: Tensor, window: int) -> Tensor:
    bands, height, width = x.shape
    check_window_fits(x, window)
    total = torch.stack([score(x[strip], t[strip]).sum() for strip in _strips(x, window)]).double().sum()
    return total / (bands * (height - window + 1) * (width - window + 1))


def _strips(cube: Tensor, window: int) -> Iterator[tuple[slice, slice]]:
    bands, height, width = cube.shape
    pixels = _strip_pixels(cube)
    group, rows = max(1, pixels // (height * width)), max(4 * window, pixels // width)
    for band in range(0, bands, group):
        for row in range(0, height - window + 1, rows):
            yield slice(band, band + group), slice(row, row + rows + window - 1)
