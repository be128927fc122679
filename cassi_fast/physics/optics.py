"""What a real rig does to the light beyond shifting its bands."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from cassi_fast.ops.physics.definitions import extent
from cassi_fast.physics.dispersion import finite_numbers

LARGEST_BLUR, LARGEST_TILT, WIDEST_BAND = 16, 45, 64  # the work grows with the first and the last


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
        cls, offsets: Sequence[float], blur: Any, tilt: Any, band_width: Any, response: Any, cut: Any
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


def _within(given: float | Iterable[float] | None, name: str, count: int, each: str, most: float) -> Any:
    """``count`` lengths in pixels, from one or from that many, or None if they are all 0."""
    if given is None:
        return None
    is_one = isinstance(given, Real) or getattr(given, "ndim", None) == 0
    lengths = finite_numbers([given] * count if is_one else given, name)  # type: ignore[arg-type, list-item]
    if len(lengths) != count or not 0 <= min(lengths) <= max(lengths) <= most:
        raise ValueError(f"expected {name} to be from 0 to {most} pixels, as one number or {each}, got {given!r}")
    return lengths if any(lengths) else None


def _first_column(cut: Any, spare: int) -> int | None:
    if cut is None or isinstance(cut, bool | np.bool_):
        return spare // 2 if cut and spare else None
    if not isinstance(cut, Integral) or not 0 <= int(cut) <= spare:
        raise ValueError(f"expected cut to be True, or the frame's first pixel from 0 to {spare}, got {cut!r}")
    return int(cut) if spare else None
