"""Spectra as sRGB colours."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# The CIE 1931 2° colour-matching functions times illuminant D65, as tabulated by colour-science, whose import would
# take longer than drawing the picture. White's Y sums to 100,000.
CIE_WAVELENGTHS = np.arange(380, 731, 10)
CIE_XYZ = np.array([
    (6, 22, 112, 377, 1188, 2329, 3456, 3722, 3242, 2123, 1049, 330, 51, 95, 627, 1687, 2869, 4268,
     5626, 6947, 8306, 8613, 9047, 8501, 7091, 5063, 3547, 2147, 1252, 680, 346, 150, 77, 41, 17, 10),
    (0, 1, 3, 10, 35, 95, 228, 421, 669, 989, 1525, 2142, 3342, 5131, 7040, 8784, 9425, 9796,
     9415, 8678, 7886, 6353, 5374, 4265, 3162, 2089, 1386, 810, 463, 249, 126, 54, 28, 15, 6, 3),
    (31, 104, 531, 1795, 5708, 11365, 17336, 19621, 18609, 13995, 8918, 4790, 2815, 1614, 776, 430, 201, 86,
     37, 19, 15, 9, 7, 3, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0),
])  # fmt: skip
XYZ_TO_SRGB = np.array([[3.2406, -1.5372, -0.4986], [-0.9689, 1.8758, 0.0415], [0.0557, -0.2040, 1.0570]])
FALSE_COLOUR_RANGE = (440.0, 650.0)
HIGHLIGHT_PERCENTILE = 99.5


def as_array(values: Any) -> np.ndarray:
    """An array, or a tensor on any device, as float32."""
    return np.asarray(values.detach().float().cpu() if hasattr(values, "detach") else values, np.float32)


def is_true_colour(wavelengths: Sequence[float] | None) -> bool:
    """Whether the bands are known and cover blue, green and red."""
    if wavelengths is None:
        return False
    return all(any(low <= w <= high for w in wavelengths) for low, high in ((420, 480), (510, 570), (600, 680)))


def shown_wavelengths(wavelengths: Sequence[float] | None, bands: int) -> np.ndarray:
    """The wavelengths that give the bands their colours: their own, or else the visible range in their order."""
    if wavelengths is not None and len(wavelengths) != bands:
        raise ValueError(f"expected {bands} wavelengths for a cube (L, H, W) of {bands} bands, got {len(wavelengths)}")
    if is_true_colour(wavelengths):
        return np.asarray(wavelengths, float)
    spread = np.linspace(*FALSE_COLOUR_RANGE, bands)
    return spread if wavelengths is None else spread[np.argsort(np.argsort(wavelengths))]


def responses(wavelengths: np.ndarray) -> np.ndarray:
    """The linear sRGB of light at each wavelength, (3, L)."""
    return XYZ_TO_SRGB @ [np.interp(wavelengths, CIE_WAVELENGTHS, row, left=0, right=0) for row in CIE_XYZ]


def encode(linear: np.ndarray) -> np.ndarray:
    """sRGB's transfer curve, from linear values in [0, 1] to 8 bits."""
    linear = linear.clip(0, 1)
    return (255 * np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055) + 0.5).astype("u1")


def highlight(values: np.ndarray) -> float:
    """The level to show as full brightness, which ignores a few glints."""
    sample = values.ravel()[:: max(1, values.size // 200_000) | 1]
    return next((float(level) for level in (np.percentile(sample, HIGHLIGHT_PERCENTILE), values.max()) if level > 0), 1)


def linear_srgb(cube: Any, wavelengths: Sequence[float] | None) -> np.ndarray:
    """(L, H, W) as linear sRGB (H, W, 3), balanced so that a flat spectrum is grey over whatever range was measured."""
    cube = as_array(cube)
    if cube.ndim != 3:
        raise ValueError(f"expected a cube (L, H, W), got shape {cube.shape}")
    shown = shown_wavelengths(wavelengths, len(cube))
    if len(cube) < 3:
        weights = np.eye(len(cube))[[-1, -1, 0]]
    else:
        # Each band stands for the stretch of the spectrum that is interpolated from it.
        order = np.argsort(shown)
        grid = np.linspace(shown.min(), shown.max(), 1000)
        weights = responses(grid) @ np.array([np.interp(grid, shown[order], order == b) for b in range(len(cube))]).T
    return np.tensordot(cube, (weights / weights.sum(1, keepdims=True)).astype(np.float32), (0, 1))


def srgb(cube: Any, wavelengths: Sequence[float] | None = None, *, peak: float | None = None) -> np.ndarray:
    """A cube (L, H, W), array or tensor, as an 8-bit sRGB picture (H, W, 3) under daylight.

    A flat spectrum at ``peak`` is white; by default the exposure follows the highlights. The colours are false unless
    ``is_true_colour(wavelengths)``.
    """
    linear = linear_srgb(cube, wavelengths)
    return encode(linear / (peak or highlight(linear.max(-1))))


def shrunk(image: np.ndarray, pixels: int) -> np.ndarray:
    """Block means that leave at least ``pixels`` along the longer side."""
    block = max(1, min(max(image.shape[:2]) // pixels, *image.shape[:2]))
    rows, columns = (size // block for size in image.shape[:2])
    summed = image[: rows * block, : columns * block].reshape(rows, block, columns * block, *image.shape[2:]).sum(1)
    return summed.reshape(rows, columns, block, *image.shape[2:]).sum(2) / block**2
