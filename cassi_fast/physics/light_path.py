"""The stencils that do to the bands what a camera's optics do."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cassi_fast.ops import physics as ops
from cassi_fast.ops.physics.back_projection import back_project_stencil
from cassi_fast.ops.physics.definitions import working_dtype
from cassi_fast.ops.physics.stencil import Stencil
from cassi_fast.physics.optics import Optics

BLUR_REACH = 3  # in units of σ; under 0.3% of the light falls further out

# Along one axis, for each band: its pixel n gives shares[k] to the image's pixel n + first + k.
Taps = list[tuple[int, list[float]]]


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
        slope, middle, none = math.tan(math.radians(optics.tilt or 0)), max(offsets) / 2, [0.0] * len(offsets)
        blur_across, blur_along = optics.blur or (0.0, 0.0)
        across = _taps([slope * (offset - middle) for offset in offsets], blur_across, none)
        along = _taps([offset - (optics.cut or 0) for offset in offsets], blur_along, optics.band_width or none)
        rows, columns = (along, across) if vertical else (across, along)
        gains = optics.response or [1.0] * len(offsets)
        (own_rows, common_rows, above), (own_columns, common_columns, beside) = _factors(rows), _factors(columns)
        self.per_band, self.squared = _stencil(own_rows, own_columns, gains), _stencil(rows, columns, gains, power=2)
        self.shared = None if above is None and beside is None else _stencil(common_rows, common_columns, [1.0])
        self.margins = above, beside

    def measure(self, cube: Tensor, mask: Tensor, detector: Sequence[int]) -> Tensor:
        image = ops.scatter(cube, mask, self.per_band, self._between(cube.shape[2:], detector))
        if self.shared is not None:
            image = ops.scatter(image[:, None], None, self.shared, detector)
        return image if image.dtype == cube.dtype else image.to(cube.dtype)

    def adjoint(self, image: Tensor, mask: Tensor) -> Tensor:
        scene = mask.shape[2:]
        return ops.gather(self._before_shared(image, scene), mask, self.per_band, scene, image.dtype)

    def back_project(self, base: Tensor, image: Tensor, mask: Tensor, *, out: Tensor) -> Tensor:
        return back_project_stencil(base, self._before_shared(image, base.shape[2:]), mask, self.per_band, out=out)

    def _before_shared(self, image: Tensor, scene: Sequence[int]) -> Tensor:
        if self.shared is None:
            return image
        return ops.gather(image, None, self.shared, self._between(scene, image.shape[1:]), working_dtype(image))[:, 0]

    def _between(self, scene: Sequence[int], detector: Sequence[int]) -> tuple[int, int]:
        above, beside = self.margins
        return detector[0] if above is None else scene[0] + above, detector[1] if beside is None else scene[1] + beside


def _stencil(rows: Taps, columns: Taps, gains: Sequence[float], power: int = 1) -> Stencil:
    table = [
        [top, left, *[(gain * share) ** power for share in down], *[share**power for share in right]]
        for (top, down), (left, right), gain in zip(rows, columns, gains, strict=True)
    ]
    return Stencil(torch.tensor(table, dtype=torch.float64, device="cpu"), len(rows[0][1]))


def _factors(taps: Taps) -> tuple[Taps, Taps, int | None]:
    """What each band needs for itself, what can wait until they are summed, and the margin that this takes."""
    firsts, shares = [first for first, _ in taps], taps[0][1]
    if len(shares) == 1 or any(others != shares for _, others in taps):
        return taps, [(0, [1.0])], None
    least = min(firsts)
    return [(first - least, [1.0]) for first in firsts], [(least, shares)], max(firsts) - least


def _taps(shifts: Sequence[float], blur: float, widths: Sequence[float]) -> Taps:
    """Bands with fewer taps than others get zeros. Plain numbers let a compiler treat them all as constants."""
    kinds = [(shift % 1, width) for shift, width in zip(shifts, widths, strict=True)]
    spots = {kind: _spot(kind[0], blur, kind[1]) for kind in dict.fromkeys(kinds)}
    most = max([len(shares) for _, shares in spots.values()])
    return [
        (math.floor(shift) + first, shares + [0.0] * (most - len(shares)))
        for shift, (first, shares) in zip(shifts, [spots[kind] for kind in kinds], strict=True)
    ]


def _spot(shift: float, blur: float, width: float) -> tuple[int, list[float]]:
    """The first detector pixel that catches light from an evenly lit pixel, and the shares from there on.

    They sample the convolution of both pixels, the band's width and the Gaussian. A box is a difference of integrals.
    """
    reach = 1 + width / 2 + BLUR_REACH * blur
    before, after = math.floor(shift - reach), math.ceil(shift + reach)
    places = [pixel - shift for pixel in range(before, after + 1)]
    if width > 1e-3:  # a narrower box would drown in rounding
        sums = [_integral(at + width / 2, blur, 3) - _integral(at - width / 2, blur, 3) for at in places]
    else:
        sums = [_integral(at, blur, 2) for at in places]
    shares = [max(sums[k - 1] - 2 * sums[k] + sums[k + 1], 0.0) for k in range(1, len(sums) - 1)]
    total = sum(shares)
    return before + 1, [share / total for share in shares]


def _integral(at: float, sigma: float, order: int) -> float:
    """The Gaussian's second or third integral from −∞."""
    z = at / max(sigma, 1e-12)
    below, density = math.erfc(-z / math.sqrt(2)) / 2, sigma * math.exp(-z * z / 2) / math.sqrt(math.tau)
    return at * below + density if order == 2 else ((at * at + sigma * sigma) * below + at * density) / 2
