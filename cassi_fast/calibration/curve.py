"""The dispersion curve through a few lines, and the bands on it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from cassi_fast.io.geometry import Geometry
from cassi_fast.physics.dispersion import DEFAULT_STEP, band_offsets

BEYOND = 0.35  # of the lines' span in pixels: as far as a curve is continued past them
ASTRAY = 1.0  # pixels that a line may lie off the curve
POWERS = np.arange(-6.05, 2, 0.1)


class Curve(NamedTuple):
    """A table of rising ``wavelengths`` in nm and their ``positions`` along the dispersion, which rise or fall."""

    wavelengths: np.ndarray
    positions: np.ndarray

    @classmethod
    def through(cls, wavelengths: np.ndarray, positions: np.ndarray) -> "Curve":
        """For three or more lines. Positions are nearly linear in a power of λ: 1 for a grating, −2 for a prism."""
        middle = wavelengths.mean()

        def fit(power: float, degree: int) -> Polynomial:
            return Polynomial.fit((wavelengths / middle) ** power, positions, degree)

        def misses(power: float, degree: int) -> np.ndarray:
            return np.abs(fit(power, degree)((wavelengths / middle) ** power) - positions)

        power, degree = min(POWERS, key=lambda power: misses(power, 1).sum()), 2 if len(positions) < 6 else 3
        table = np.union1d(np.geomspace(wavelengths[0] / 2, wavelengths[-1] * 2, 4000), wavelengths)
        places = fit(power, degree)((table / middle) ** power)
        sense, inside = np.sign(positions[-1] - positions[0]), (table >= wavelengths[0]) & (table <= wavelengths[-1])
        is_monotone = (sense * np.diff(positions) > 0).all() and (sense * np.diff(places[inside]) > 0).all()
        if not is_monotone or misses(power, degree).max() > ASTRAY:
            found = ", ".join(f"{nm:g} nm at {at:+.1f}" for nm, at in zip(wavelengths, positions, strict=True))
            raise ValueError(f"expected lines on one smooth curve, got {found} pixels: a wavelength is probably wrong")
        # Beyond the lines a polynomial may turn back, so the power law goes on from their ends.
        plain = fit(power, 1)((table / middle) ** power)
        places = plain + np.interp(table, table[inside], (places - plain)[inside])
        near = np.abs(places - (positions[0] + positions[-1]) / 2) <= (0.5 + BEYOND) * np.ptp(positions)
        return cls(table[near], places[near])

    @classmethod
    def given(cls, asked: Geometry, wavelengths: np.ndarray, positions: np.ndarray) -> "Curve":
        """The dispersion that was ``asked`` for, moved to one line, and stretched or reversed to meet a second."""
        if asked.wavelengths is None or (asked.step is None and asked.offsets is None):
            raise ValueError(
                f"expected lines at three or more wavelengths, which give the dispersion curve, got {len(positions)}; "
                "with fewer, give the bands' wavelengths and their step or offsets"
            )
        order = np.argsort(asked.wavelengths)
        offsets = band_offsets(len(order), asked.step, asked.offsets)
        curve = cls(np.take(asked.wavelengths, order), np.take(offsets, order))
        if not (np.diff(curve.positions) > 0).all() and not (np.diff(curve.positions) < 0).all():
            raise ValueError("expected a camera whose mask moves steadily with the wavelength, got other offsets")
        expected = curve.at(wavelengths)
        stretch = (positions[-1] - positions[0]) / (expected[-1] - expected[0]) if len(positions) > 1 else 1
        return cls(curve.wavelengths, positions[0] + stretch * (curve.positions - expected[0]))

    def at(self, wavelengths: Sequence[float] | np.ndarray) -> np.ndarray:
        first, last = self.wavelengths[[0, -1]]
        if min(wavelengths) < first - 1e-6 or max(wavelengths) > last + 1e-6:
            raise ValueError(
                f"expected wavelengths from {first:.0f} to {last:.0f} nm, where the dispersion is known, "
                f"got {min(wavelengths):g} to {max(wavelengths):g}"
            )
        return np.interp(wavelengths, self.wavelengths, self.positions)

    def bands(self, asked: Geometry, lit: tuple[float, float]) -> np.ndarray:
        """The wavelengths that were ``asked`` for, or those of even steps over the positions that are ``lit``."""
        if asked.wavelengths is not None:
            return np.array(asked.wavelengths)
        if asked.offsets is not None:
            raise ValueError("expected wavelengths or a step, since the lines give the offsets, got offsets alone")
        low, high = np.clip(lit, self.positions.min(), self.positions.max())
        step = abs(asked.step or ((high - low) / max(asked.bands - 1, 1) if asked.bands else DEFAULT_STEP))
        count = asked.bands or min(math.ceil((high - low) / step - 0.501), int(np.ptp(self.positions) / step)) + 1
        if (room := np.ptp(self.positions) - step * (count - 1)) < 0:
            raise ValueError(
                f"expected bands within the {np.ptp(self.positions):.0f} pixels in which the dispersion is known, "
                f"got {count} at step {step:g}"
            )
        first = np.clip((low + high - step * (count - 1)) / 2, self.positions.min(), self.positions.min() + room)
        order = np.argsort(self.positions)
        return np.sort(np.interp(first + step * np.arange(count), self.positions[order], self.wavelengths[order]))
