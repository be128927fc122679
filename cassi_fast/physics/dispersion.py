"""Where each band lands on the detector."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Literal

import numpy as np

Axis = Literal["width", "height"]
DEFAULT_BANDS = 28
DEFAULT_STEP = 2
# An offset this close to a whole number is a rounded whole number, and must not widen the detector.
ROUNDING = 1e-5


def is_vertical(axis: str) -> bool:
    if axis not in ("width", "height"):
        raise ValueError(f"expected axis 'width' or 'height', got {axis!r}")
    return axis == "height"


def finite_numbers(values: Iterable[float], name: str) -> tuple[float, ...]:
    try:
        numbers = tuple([float(value) for value in values])
    except (TypeError, ValueError):
        raise TypeError(f"expected {name} to be a sequence of numbers, got {values!r}") from None
    if not numbers or not all(math.isfinite(number) for number in numbers):
        raise ValueError(f"expected {name} to hold one finite number for each band, got {list(numbers)}")
    return numbers


def normalised(offsets: Iterable[float]) -> tuple[float, ...]:
    """The offsets, moved so that the smallest is 0."""
    numbers = finite_numbers(offsets, "offsets")
    smallest = min(numbers)
    moved = [number - smallest for number in numbers]
    return tuple([float(round(offset)) if abs(offset - round(offset)) < ROUNDING else offset for offset in moved])


def band_offsets(bands: int, step: float | None = None, offsets: Iterable[float] | None = None) -> tuple[float, ...]:
    """Each band's offset in pixels, from a step (2 by default) or from a list, with 0 as the smallest."""
    if not isinstance(bands, int | Integral) or bands < 1:
        raise ValueError(f"expected a positive whole number of bands, got {bands!r}")
    if offsets is None:
        step = DEFAULT_STEP if step is None else step
        if isinstance(step, int) and step > 0:  # the usual case, on every call of a GAPStep
            return tuple(map(float, range(0, bands * step, step)))
        if not isinstance(step, Real) or not math.isfinite(step):
            raise ValueError(f"expected step to be a finite number of pixels, got {step!r}")
        return normalised([band * step for band in range(bands)])
    if step is not None:
        raise ValueError(f"expected either step or offsets, got both (step={step})")
    offsets = normalised(offsets)
    if len(offsets) != bands:
        raise ValueError(f"expected one offset for each of {bands} bands, got {len(offsets)}")
    return offsets


def offsets_from_curve(
    wavelengths: Iterable[float], curve_wavelengths: Iterable[float], curve_positions: Iterable[float]
) -> tuple[float, ...]:
    """The offsets of ``wavelengths`` on a dispersion curve that was sampled at ``curve_wavelengths``.

    ``curve_positions`` are in detector pixels from any origin. A monotone cubic joins the samples, and is not
    extrapolated.

    >>> offsets_from_curve([450, 500, 650], [450, 650], [310, 350])
    (0.0, 10.0, 40.0)
    """
    from scipy.interpolate import PchipInterpolator

    wanted = finite_numbers(wavelengths, "wavelengths")
    known = finite_numbers(curve_wavelengths, "curve_wavelengths")
    positions = finite_numbers(curve_positions, "curve_positions")
    if not 2 <= len(set(known)) == len(known) == len(positions):
        raise ValueError(
            f"expected a position for each of two or more different wavelengths, got {len(positions)} for {list(known)}"
        )
    if min(wanted) < min(known) or max(wanted) > max(known):
        raise ValueError(
            f"expected wavelengths on the curve, from {min(known):g} to {max(known):g}, "
            f"got {min(wanted):g} to {max(wanted):g}"
        )
    order = np.argsort(known)
    return normalised(PchipInterpolator(np.take(known, order), np.take(positions, order))(wanted))
