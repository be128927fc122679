"""Judges a camera by how well it predicts pixels that the solver was not shown. Any camera explains the others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from cassi_fast.physics.camera import CASSI, flat_field
from cassi_fast.solvers import Solver, View
from cassi_fast.solvers.exposure import TYPICAL_BRIGHTNESS, brightness, divisor, filled
from cassi_fast.solvers.methods import SpectralTV

from .correction import Correction, whole_step
from .pattern import Pattern, flat_of

LEFT_OUT = 0.125  # of the pixels
STRIP = 12  # rows
RECENT = 8  # cubes are kept, since a fit goes on from the best of a few tries


@dataclass(frozen=True, kw_only=True)
class _Quick(SpectralTV):
    """With the usual momentum so few iterations would still ring, and favour whichever camera damps that."""

    iterations: int = 24
    momentum: float = 0.6
    tolerance: float = 0.0
    weight: float = 0.08
    decay: float = 0.4

    ROUND: ClassVar[int] = iterations
    TINTED: ClassVar[bool] = False
    BLURS: ClassVar[tuple[float, float]] = (math.inf, math.inf)  # cameras are compared under one solver
    replayable: ClassVar[bool] = False


class Frame(NamedTuple):
    """One frame (H, W') and its camera, which is `laid_lengthwise`."""

    y: Tensor
    valid: Tensor
    camera: CASSI

    @property
    def mask(self) -> Tensor:
        """(1 or L, H, W)."""
        return self.camera.mask[0]

    @property
    def offsets(self) -> Sequence[float]:
        return self.camera.offsets

    def flat(self, correction: Correction) -> Tensor:
        return flat_of(correction.rows_of(self.mask, self.offsets), self.camera)


class Trial:
    """About that many ``rows`` of a frame, in strips. Light stays near its row, so they can be solved on their own."""

    def __init__(self, frame: Frame, rows: int) -> None:
        rim = _rim(frame.camera)
        self.frame, self._strips = frame, bright_strips(frame.y, rows, STRIP + 2 * rim)
        self.y, valid = frame.y[self._strips.flatten()], frame.valid[self._strips.flatten()]
        if rim and len(self._strips) > 1:
            edges = valid.view(*self._strips.shape, -1)
            edges[:, :rim] = edges[:, -rim:] = False
        self.pattern = Pattern(self.y, valid)
        self._hidden = valid & (torch.rand(self.y.shape, generator=torch.Generator().manual_seed(0)) < LEFT_OUT)
        self._shown = valid & ~self._hidden
        self.count = int(self._hidden.sum())
        self._filled = filled(self.y[None], self._shown[None])[0]
        camera = self._camera(Correction())
        self._scale = float(divisor(brightness((self.y * valid)[None], camera, valid[None]), TYPICAL_BRIGHTNESS))
        self._solver = Solver(_Quick())
        self._recent: dict[Correction, tuple[Tensor, Tensor]] = {}

    def flat(self, correction: Correction) -> Tensor:
        return flat_field(self._camera(correction))[0]

    def likeness(self, correction: Correction) -> float:
        return self.pattern.likeness(self.flat(correction))

    def shows_pattern(self, correction: Correction) -> bool:
        """By ten standard deviations, if the pixels were independent."""
        return self.likeness(correction) * self.y.numel() ** 0.5 > 10

    def errors(self, correction: Correction) -> Tensor:
        """By how much the cube from the other pixels misses each left-out one."""
        return self._solved(correction)[1]

    def rough_slopes(self, correction: Correction) -> dict[str, Tensor]:
        """About how the errors change with a unit of each parameter but the blur, without a solve for each.

        The cube would take up what a change has in common with the pixels a step away.
        """
        cube, camera, strips = self._solved(correction)[0], self.frame.camera, self._strips
        (height, width), offsets = self.frame.mask.shape[1:], torch.tensor(self.frame.offsets)
        rows = torch.cat([strips[:, :1] - 1, strips, strips[:, -1:] + 1], 1).clamp(0, height - 1)
        wider = correction.rows_of(self.frame.mask, self.frame.offsets, rows).unflatten(1, rows.shape)
        above, mask, below = (wider.narrow(2, first, strips.shape[1]).flatten(1, 2) for first in range(3))
        left, right = torch.cat([mask[..., :1], mask[..., :-1]], 2), torch.cat([mask[..., 1:], mask[..., -1:]], 2)
        across, along = (above - below) / 2, (left - right) / 2
        down, beside = strips.view(-1, 1) - height / 2, torch.arange(width) - width / 2
        masks = {
            "across": across,
            "along": along,
            "turn": math.radians(1) * (across * beside - along * down),
            "scale": across * down + along * beside,
            "tilt": math.radians(1) * across * (offsets - offsets.max() / 2)[:, None, None],
        }
        changes = self._scale * torch.stack([camera.with_mask(change[None])(cube) for change in masks.values()])
        step, flat = whole_step(camera), flat_of(mask, camera)
        if offsets.max() > 0:
            changes -= (changes.roll(step, 2) + changes.roll(-step, 2)) / 2
        pedestal = 1 - flat / ((flat.roll(step, 1) + flat.roll(-step, 1)) / 2).clamp_min(flat.mean() / 20)
        return dict(zip(masks, changes[:, self._hidden], strict=True)) | {"pedestal": pedestal[self._hidden]}

    def _solved(self, correction: Correction) -> tuple[Tensor, Tensor]:
        if (solved := self._recent.pop(correction, None)) is None:
            camera, y = self._camera(correction), (self._filled[None] - correction.pedestal) / self._scale
            cube = self._solver([View(camera, y, self._shown[None])])
            solved = cube, (camera(cube) * self._scale + correction.pedestal - self.y)[self._hidden]
        self._recent = dict([*self._recent.items()][1 - RECENT :]) | {correction: solved}
        return solved

    def blind_errors(self) -> Tensor:
        """Those of the neighbours' mean, which knows no camera."""
        return (self._filled - self.y)[self._hidden]

    def _camera(self, correction: Correction) -> CASSI:
        mask = correction.rows_of(self.frame.mask, self.frame.offsets, self._strips)
        return self.frame.camera.with_mask(mask[None])


def _rim(camera: CASSI) -> int:
    """The rows at either edge of a strip into which the optics bring light from beyond it."""
    drop = abs(math.tan(math.radians(camera.optics.tilt or 0))) * max(camera.offsets) / 2
    return math.ceil(drop + 2 * (camera.optics.blur or (0, 0))[0])


def bright_strips(y: Tensor, rows: int, height: int) -> Tensor:
    """The row numbers (S, n) of bright strips that are spread over the frame, clear of its top and bottom."""
    count, margin = rows // STRIP, max(4, y.shape[1] // 64)  # there a displaced mask is unknown
    parts = min(2 * count, (len(y) - 2 * margin) // height)
    if parts < count:
        return torch.arange(len(y))[None]
    light = y.sum(1)
    choices = [part.unfold(0, height, 1) for part in torch.arange(margin, len(y) - margin).tensor_split(parts)]
    strips = torch.stack([strips[light[strips].sum(1).argmax()] for strips in choices])
    return strips[light[strips].sum(1).topk(count).indices.sort().values]
