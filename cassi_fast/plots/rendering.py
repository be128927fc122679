"""Spectra as sRGB colours."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# The CIE 1931 2° colour-matching functions times illuminant D65, as tabulated by colour-science, whose import would
# take longer than drawing the picture. White's Y sums to 100,000.
CIE_WAVELENGTHS = np.arange(380, 731, 5)
CIE_XYZ = np.array([
    (3, 6, 11, 25, 56, 96, 188, 340, 594, 915, 1164, 1489, 1728, 1827, 1861, 1771, 1621, 1382, 1062, 776, 525, 308,
     165, 76, 25, 12, 47, 146, 314, 551, 843, 1133, 1435, 1774, 2134, 2472, 2813, 3151, 3474, 3829, 4153, 4271, 4307,
     4467, 4524, 4443, 4251, 3936, 3546, 3040, 2532, 2141, 1774, 1398, 1074, 829, 626, 466, 340, 242, 173, 115, 75,
     53, 38, 28, 20, 13, 8, 6, 5),
    (0, 0, 0, 1, 2, 3, 5, 10, 18, 31, 48, 76, 114, 156, 210, 267, 334, 407, 494, 615, 763, 900, 1071, 1335, 1671,
     2093, 2566, 3059, 3520, 3987, 4392, 4591, 4713, 4835, 4898, 4827, 4708, 4546, 4340, 4161, 3943, 3563, 3177, 2938,
     2687, 2408, 2133, 1851, 1581, 1299, 1044, 857, 693, 535, 405, 309, 232, 171, 125, 88, 63, 42, 27, 19, 14, 10, 7,
     5, 3, 2, 2),
    (15, 26, 52, 118, 266, 454, 898, 1624, 2854, 4428, 5683, 7355, 8669, 9357, 9811, 9689, 9305, 8412, 6998, 5689,
     4459, 3276, 2395, 1824, 1407, 1091, 807, 562, 388, 288, 215, 150, 100, 66, 43, 28, 18, 13, 10, 8, 7, 6, 5, 4, 3,
     3, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0),
])  # fmt: skip
XYZ_TO_SRGB = np.array([[3.2406, -1.5372, -0.4986], [-0.9689, 1.8758, 0.0415], [0.0557, -0.2040, 1.0570]])
FALSE_COLOUR_RANGE = (440.0, 650.0)
HIGHLIGHT_PERCENTILE = 99.5


def as_array(values: Any) -> np.ndarray:
    """An array, or a tensor on any device, as float32."""
    return np.asarray(values.detach().float().cpu() if hasattr(values, "detach") else values, np.float32)


def printable(name: str) -> str:
    """A file's name, with "?" for the bytes that are not UTF-8."""
    return name.encode(errors="replace").decode()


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


def srgb_weights(wavelengths: Sequence[float] | None, bands: int) -> np.ndarray:
    """Each band's part in linear sRGB, (3, L), balanced so that a flat spectrum is grey over whatever range it has."""
    shown = shown_wavelengths(wavelengths, bands)
    if bands < 3:
        return np.eye(bands)[[-1, -1, 0]]
    # Each band stands for the stretch of the spectrum that is interpolated from it.
    order = np.argsort(shown)
    grid = np.linspace(shown.min(), shown.max(), 1000)
    weights = responses(grid) @ np.array([np.interp(grid, shown[order], order == band) for band in range(bands)]).T
    return weights / weights.sum(1, keepdims=True)


def linear_srgb(cube: Any, wavelengths: Sequence[float] | None) -> np.ndarray:
    """(L, H, W) as linear sRGB (H, W, 3)."""
    cube = as_array(cube)
    if cube.ndim != 3:
        raise ValueError(f"expected a cube (L, H, W), got shape {cube.shape}")
    return np.tensordot(cube, srgb_weights(wavelengths, len(cube)).astype(np.float32), (0, 1))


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
