"""A spectral cube with its wavelengths and scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

# The bands of the field's benchmark camera, in nanometres (Meng, Ma and Yuan, ECCV 2020).
BENCHMARK_WAVELENGTHS = (
    453.5, 457.5, 462.0, 466.0, 471.5, 476.5, 481.5, 487.0, 492.5, 498.0, 504.0, 510.0, 516.0, 522.5,
    529.5, 536.5, 544.0, 551.5, 558.5, 567.5, 575.5, 584.5, 594.5, 604.0, 614.5, 625.0, 636.5, 648.0,
)  # fmt: skip
# Highlights and overshoot take cubes "in [0, 1]" somewhat past 1; counts go far beyond.
UNIT_RANGE_LIMIT = 2.0
GLINT_LIMIT, GLINT_SHARE = 16.0, 1e-3  # a few specular pixels go further
FULL_SCALES = {"uint8": 255.0, "uint16": 65535.0}

Crop = tuple[slice, slice]


def in_nanometres(wavelengths: Sequence[float] | np.ndarray) -> tuple[float, ...]:
    """Wavelengths that may be in micrometres, which their size gives away."""
    values = np.asarray(wavelengths, float)
    if values.ndim != 1 or not values.size or not (np.isfinite(values) & (values >= 0.1)).all():
        raise ValueError(f"expected wavelengths in nm or µm, got {np.array2string(values, threshold=6)}")
    return tuple(((values * 1e3).round(4) if values.max() < 20 and (values % 1).any() else values).tolist())


def in_unit_range(values: np.ndarray) -> bool:
    highest = values.max()
    return highest <= UNIT_RANGE_LIMIT or (
        values.dtype.kind == "f" and highest <= GLINT_LIMIT and (values > UNIT_RANGE_LIMIT).mean() < GLINT_SHARE
    )


def cropped(array: np.ndarray, crop: Crop | None) -> np.ndarray:
    """``array[..., rows, columns]``, refusing the ranges that slicing would silently shorten."""
    if crop is None:
        return array
    for part, size, name in zip(crop, array.shape[-2:], ("rows", "columns"), strict=True):
        start, stop = part.start or 0, size if part.stop is None else part.stop
        if not 0 <= start < stop <= size:
            raise ValueError(f"expected a crop within the {size} {name}, got {start}:{stop}")
    return array[..., crop[0], crop[1]]


@dataclass(frozen=True, eq=False)
class Cube:
    """``data`` is (L, H, W), ``wavelengths`` are in nanometres, and ``full_scale`` is the value that stands for 1."""

    data: np.ndarray
    wavelengths: tuple[float, ...] | None = None
    full_scale: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", np.asarray(self.data))
        if self.wavelengths is not None:
            object.__setattr__(self, "wavelengths", tuple(map(float, self.wavelengths)))
        if self.data.ndim != 3:
            raise ValueError(f"expected a cube (L, H, W), got shape {self.data.shape}")
        if self.wavelengths is not None and len(self.wavelengths) != len(self.data):
            raise ValueError(f"expected {len(self.data)} wavelengths, one per band, got {len(self.wavelengths)}")

    @property
    def type_shows_scale(self) -> bool:
        """Whether the values mean the same in a file that records nothing but their type."""
        return self.full_scale in (None, FULL_SCALES.get(self.data.dtype.name))

    def divisor(self, peak: float | None) -> float | None:
        """``peak``, or else the full scale. A peak in counts is not meant for a cube that is evidently in other units.

        So one peak serves a mixed set: fractions of 1 stay as they are, and 8 bits keep their 255.
        """
        if peak is None or not FULL_SCALES["uint8"] <= peak < math.inf:
            return self.full_scale if peak is None else peak
        if self.data.dtype == np.uint8:
            return FULL_SCALES["uint8"]
        is_fractions = self.data.dtype.kind == "f" and in_unit_range(self.data)
        return (self.full_scale or 1.0) if is_fractions else peak

    def scaled(self, peak: float | None = None) -> "Cube":
        """The cube in float32, divided by ``peak`` or else by its full scale; with neither, it may share the data."""
        if peak is not None and not 0 < peak < math.inf:
            raise ValueError(f"expected a positive peak, got {peak}")
        divisor = peak or self.full_scale
        data = np.divide(self.data, divisor, dtype=np.float32) if divisor else self.data.astype(np.float32, copy=False)
        return Cube(data, self.wavelengths)

    def normalised(self, peak: float | None = None) -> "Cube":
        """``scaled``, for callers that rely on values in [0, 1]: a cube of unknown scale is refused."""
        cube = self.scaled(self.divisor(peak))
        if peak is None and not in_unit_range(cube.data if self.full_scale else self.data):
            raise ValueError(
                f"expected values in [0, 1] or of a full 8- or 16-bit range, got {self.data.dtype} up to "
                f"{self.data.max():.6g}; give the value that stands for 1 with --peak, such as 16383 for 14 bits"
            )
        return cube

    def cropped(self, crop: Crop | None) -> "Cube":
        return replace(self, data=cropped(self.data, crop))

    def resampled(self, wavelengths: Sequence[float]) -> "Cube":
        """The cube interpolated linearly to other wavelengths, in float32 and in the same units."""
        if self.wavelengths is None:
            raise ValueError("expected a cube with known wavelengths to resample; give them with --wavelengths")
        wavelengths, order = in_nanometres(wavelengths), np.argsort(self.wavelengths)
        known = np.asarray(self.wavelengths)[order]
        if min(wavelengths) < known[0] - 1e-3 or max(wavelengths) > known[-1] + 1e-3:
            raise ValueError(
                f"expected wavelengths within the cube's {known[0]:g}–{known[-1]:g} nm, "
                f"got {min(wavelengths):g}–{max(wavelengths):g} nm"
            )
        data = np.empty((len(wavelengths), *self.data.shape[1:]), np.float32)
        for band, position in zip(data, np.interp(wavelengths, known, np.arange(len(known))), strict=True):
            below, weight = int(position), np.float32(position % 1)
            np.multiply(self.data[order[below]], 1 - weight, out=band)
            if weight:
                band += weight * self.data[order[below + 1]]
        return Cube(data, wavelengths, self.full_scale)
