"""What a real rig does to the light beyond shifting its bands, and the stencils that do the same."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cassi_fast.ops import physics as ops
from cassi_fast.ops.physics.definitions import extent, working_dtype
from cassi_fast.ops.physics.stencil import Stencil, Taps
from cassi_fast.physics.dispersion import finite_numbers

LARGEST_BLUR, LARGEST_TILT, WIDEST_BAND = 16, 45, 64  # the work grows with the first and the last
BLUR_REACH = 3  # in units of σ; under 0.3% of the light falls further out


@dataclass(frozen=True, kw_only=True)
class Optics:
    """The keyword arguments of `CASSI` with these names, each in one form. It is false for an ideal camera."""

    blur: tuple[float, float] | None = None
    tilt: float | None = None
    band_width: tuple[float, ...] | None = None
    response: tuple[float, ...] | None = None
    cut: int | None = None

    @classmethod
    def checked(
        cls, offsets: Sequence[float], *, blur: Any, tilt: Any, band_width: Any, response: Any, cut: Any
    ) -> "Optics":
        """Settings that change nothing become None."""
        bands = len(offsets)
        blur = _within(blur, "blur", 2, "one across the dispersion and one along it", LARGEST_BLUR)
        band_width = _within(band_width, "band_width", bands, f"one for each of {bands} bands", WIDEST_BAND)
        if tilt is not None and not (isinstance(tilt, Real) and abs(float(tilt)) <= LARGEST_TILT):
            raise ValueError(f"expected a tilt of up to {LARGEST_TILT} degrees either way, got {tilt!r}")
        if response is not None:
            response = finite_numbers(response, "response")
            if len(response) != bands or min(response) < 0 or not any(response):
                raise ValueError(
                    f"expected a response of one gain for each of {bands} bands, none negative and not all 0, "
                    f"got {list(response)}"
                )
        return cls(
            blur=blur and (blur[0], blur[1]),
            tilt=float(tilt) if tilt and extent(offsets) else None,
            band_width=band_width,
            response=response if response and set(response) != {1} else None,
            cut=_first_column(cut, extent(offsets)),
        )

    def __bool__(self) -> bool:
        return self.spreads or self.response is not None or self.cut is not None

    def __str__(self) -> str:
        return ", ".join(name for name, value in vars(self).items() if value is not None) or "ideal optics"

    @property
    def spreads(self) -> bool:
        """Whether light leaves the detector pixels that the offsets send it to."""
        return self.blur is not None or self.tilt is not None or self.band_width is not None


class LightPath:
    """The stencils of a camera with such ``optics``. Cameras that differ in their masks alone share one.

    Attributes:
        per_band, shared: take the masked bands to the detector, one after the other. ``shared`` blurs the sum of the
            bands along the axes on which they are all blurred alike, and is None if there are none.
        margins: how much larger than the scene the image between the two is, or None along an axis on which it is as
            large as the detector.
        squared: both in one, with each weight squared.
    """

    def __init__(self, optics: Optics, offsets: Sequence[float], vertical: bool) -> None:
        shifts = np.array(offsets)
        drops = math.tan(math.radians(optics.tilt or 0)) * (shifts - shifts.max() / 2)
        blur_across, blur_along = optics.blur or (0.0, 0.0)
        across = _taps(drops, blur_across, np.zeros_like(shifts))
        along = _taps(shifts, blur_along, np.array(optics.band_width or np.zeros_like(shifts)))
        along = along._replace(first=along.first - (optics.cut or 0))
        axes = (along, across) if vertical else (across, along)
        gains = np.array(optics.response or np.ones_like(shifts))[:, None]

        def with_gains(rows: Taps, columns: Taps, power: int) -> Stencil:
            return Stencil(
                Taps(rows.first, (rows.weights * gains) ** power), Taps(columns.first, columns.weights**power)
            )

        own, common, margins = zip(*map(_factors, axes), strict=True)
        self.per_band, self.squared = with_gains(own[0], own[1], 1), with_gains(*axes, 2)
        self.shared = None if margins == (None, None) else Stencil(*common)
        self.margins: tuple[int | None, ...] = margins

    def measure(self, cube: Tensor, mask: Tensor, detector: Sequence[int]) -> Tensor:
        image = ops.scatter(cube, mask, self.per_band, self._between(cube.shape[2:], detector))
        if self.shared is not None:
            image = ops.scatter(image[:, None], None, self.shared, detector)
        return image if image.dtype == cube.dtype else image.to(cube.dtype)

    def adjoint(self, image: Tensor, mask: Tensor) -> Tensor:
        scene = mask.shape[2:]
        return ops.gather(self._before_shared(image, scene), mask, self.per_band, scene, image.dtype)

    def back_project(self, base: Tensor, image: Tensor, mask: Tensor, *, out: Tensor) -> Tensor:
        return torch.add(base, self.adjoint(image, mask), out=out)

    def _before_shared(self, image: Tensor, scene: Sequence[int]) -> Tensor:
        if self.shared is None:
            return image
        return ops.gather(image, None, self.shared, self._between(scene, image.shape[1:]), working_dtype(image))[:, 0]

    def _between(self, scene: Sequence[int], detector: Sequence[int]) -> tuple[int, int]:
        above, beside = self.margins
        return detector[0] if above is None else scene[0] + above, detector[1] if beside is None else scene[1] + beside


def _factors(taps: Taps) -> tuple[Taps, Taps, int | None]:
    """What each band needs for itself, what can wait until they are summed, and the margin that this takes."""
    first, weights = taps
    if weights.shape[1] == 1 or not np.allclose(weights, weights[0], rtol=0, atol=1e-12):
        return taps, Taps(np.zeros(1, int), np.ones((1, 1))), None
    shift = Taps(first - first.min(), np.ones((len(first), 1)))
    return shift, Taps(first.min(keepdims=True), weights[:1]), int(np.ptp(first))


def _taps(shifts: np.ndarray, blur: float, widths: np.ndarray) -> Taps:
    """The share of an evenly lit pixel that each detector pixel catches along one axis, for each band.

    That is the convolution of both pixels, the band's width and the Gaussian. A box is a difference of integrals.
    """
    wholes, fractions, widths = np.floor(shifts), shifts[:, None] % 1, widths[:, None]
    reach = 1 + widths / 2 + BLUR_REACH * blur
    first, last = np.floor(fractions - reach) + 1, np.ceil(fractions + reach) - 1
    distances = first + np.arange((last - first).max() + 1) - fractions

    def caught(at: np.ndarray, order: int) -> np.ndarray:
        before, here, after = _integrated_gaussian(np.stack([at - 1, at, at + 1]), blur, order)
        return before - 2 * here + after

    weights = caught(distances, 2)
    if (is_wide := widths > 1e-3).any():  # narrower boxes would drown in rounding
        smeared = (caught(distances + widths / 2, 3) - caught(distances - widths / 2, 3)) / widths.clip(1e-3)
        weights = np.where(is_wide, smeared, weights)
    weights = weights.clip(0) * (np.abs(distances) < reach)
    return Taps((wholes + first[:, 0]).astype(int), weights / weights.sum(1, keepdims=True))


def _integrated_gaussian(at: np.ndarray, sigma: float, order: int) -> np.ndarray:
    """Its second or third integral from −∞."""
    z = at / max(sigma, 1e-12)
    below, density = torch.special.ndtr(torch.from_numpy(z)).numpy(), sigma * np.exp(-z * z / 2) / math.sqrt(math.tau)
    return at * below + density if order == 2 else ((at * at + sigma * sigma) * below + at * density) / 2


def _within(given: float | Iterable[float] | None, name: str, count: int, each: str, most: float) -> Any:
    """``count`` lengths in pixels, from one or from that many, or None if they are all 0."""
    if given is None:
        return None
    is_one = isinstance(given, Real) or getattr(given, "ndim", None) == 0
    lengths = finite_numbers([given] * count if is_one else given, name)  # type: ignore[arg-type]
    if len(lengths) != count or not 0 <= min(lengths) <= max(lengths) <= most:
        raise ValueError(f"expected {name} to be from 0 to {most} pixels, as one number or {each}, got {given!r}")
    return lengths if any(lengths) else None


def _first_column(cut: Any, spare: int) -> int | None:
    if cut is None or isinstance(cut, bool | np.bool_):
        return spare // 2 if cut and spare else None
    if not isinstance(cut, Integral) or not 0 <= int(cut) <= spare:
        raise ValueError(f"expected cut to be True, or the frame's first pixel from 0 to {spare}, got {cut!r}")
    return int(cut) if spare else None
