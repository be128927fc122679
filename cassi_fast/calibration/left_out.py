"""Judges a camera by how well it predicts pixels that the solver was not shown. Any camera explains the others."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from cassi_fast.physics.camera import CASSI, flat_field
from cassi_fast.solvers import Solver, View
from cassi_fast.solvers.exposure import TYPICAL_BRIGHTNESS, brightness, divisor, filled
from cassi_fast.solvers.methods import SpectralTV

from .correction import Correction
from .pattern import Pattern

LEFT_OUT = 0.125  # of the pixels
STRIP = 12  # rows


@dataclass(frozen=True, kw_only=True)
class _Quick(SpectralTV):
    """With the usual momentum so few iterations would still ring, and favour whichever camera damps that."""

    iterations: int = 24
    momentum: float = 0.6
    tolerance: float = 0.0
    weight: float = 0.08
    decay: float = 0.4

    ROUND: ClassVar[int] = iterations
    replayable: ClassVar[bool] = False


class Frame(NamedTuple):
    """One frame (H, W') and its mask (1 or L, H, W), with the dispersion along the width."""

    y: Tensor
    valid: Tensor
    mask: Tensor
    offsets: Sequence[float]


class Trial:
    """About that many ``rows`` of a frame, in strips. Light stays in its row, so they can be solved on their own."""

    def __init__(self, frame: Frame, rows: int) -> None:
        self.frame, self._strips = frame, _bright_strips(frame.y, rows)
        self.y, valid = frame.y[self._strips.flatten()], frame.valid[self._strips.flatten()]
        self.pattern = Pattern(self.y, valid)
        self._hidden = valid & (torch.rand(self.y.shape, generator=torch.Generator().manual_seed(0)) < LEFT_OUT)
        self._shown = valid & ~self._hidden
        self.count = int(self._hidden.sum())
        self._filled = filled(self.y[None], self._shown[None])[0]
        camera = self._camera(Correction())
        self._scale = float(divisor(brightness(self.y[None], camera, valid[None]), TYPICAL_BRIGHTNESS))
        self._solver = Solver(_Quick())

    def with_offsets(self, offsets: Sequence[float]) -> "Trial":
        """The same pixels, for another dispersion of the same extent."""
        other = copy.copy(self)
        other.frame = self.frame._replace(offsets=offsets)
        return other

    def flat(self, correction: Correction) -> Tensor:
        return flat_field(self._camera(correction))[0]

    def likeness(self, correction: Correction) -> float:
        return self.pattern.likeness(self.flat(correction))

    def shows_pattern(self, correction: Correction) -> bool:
        """By ten standard deviations, if the pixels were independent."""
        return self.likeness(correction) * self.y.numel() ** 0.5 > 10

    def errors(self, correction: Correction) -> Tensor:
        """By how much the cube from the other pixels misses each left-out one."""
        camera = self._camera(correction)
        cube = self._solver([View(camera, (self._filled[None] - correction.pedestal) / self._scale, self._shown[None])])
        return (camera(cube) * self._scale + correction.pedestal - self.y)[self._hidden]

    def blind_errors(self) -> Tensor:
        """Those of the neighbours' mean, which knows no camera."""
        return (self._filled - self.y)[self._hidden]

    def _camera(self, correction: Correction) -> CASSI:
        mask = correction.rows_of(self.frame.mask, self.frame.offsets, self._strips)
        return CASSI(mask[None], offsets=self.frame.offsets, sheared=False)


def _bright_strips(y: Tensor, rows: int) -> Tensor:
    """The row numbers (S, n) of bright strips that are spread over the frame, clear of its top and bottom."""
    count, margin = rows // STRIP, max(4, y.shape[1] // 64)  # there a displaced mask is unknown
    parts = min(2 * count, (len(y) - 2 * margin) // STRIP)
    if parts < count:
        return torch.arange(len(y))[None]
    light = y.sum(1)
    choices = [part.unfold(0, STRIP, 1) for part in torch.arange(margin, len(y) - margin).tensor_split(parts)]
    strips = torch.stack([strips[light[strips].sum(1).argmax()] for strips in choices])
    return strips[light[strips].sum(1).topk(count).indices.sort().values]
