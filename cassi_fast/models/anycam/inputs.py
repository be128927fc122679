"""AnyCam's arguments, checked, and in units in which the scene's mean light is 1."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cassi_fast.physics.camera import CASSI
from cassi_fast.solvers.problem import Camera

from .basis import cosines
from .canvas import Canvas
from .denoiser import smoothed
from .views import TINY, TRAITS, Shot, SideImage, level_of, mean_of

Images = Tensor | Sequence[Tensor]
ALL_TRAITS = TRAITS + 2


class Inputs:
    """The views, and what is worked out from them once.

    Attributes:
        unit: (B, 1, 1, 1), the scene's mean light in the caller's units.
        grey: (B, 1, H, W), the grey level that the first frame reports for each pixel.
        coverage: the same shape, how open the masks are.
    """

    def __init__(
        self, y: Images, camera: Camera | Sequence[Camera], valid: Images | None, like: Tensor, components: int
    ) -> None:
        cameras, ys = _listed(camera), _listed(y)
        valids = [None] * len(ys) if valid is None else _listed(valid)
        if not len(ys) == len(valids) == len(cameras):
            raise ValueError(f"expected a measurement, and a valid if any, for each of {len(cameras)} cameras")
        if not cameras or not isinstance(first := cameras[0], CASSI):
            raise TypeError(f"expected a CASSI camera, got {type(cameras[0] if cameras else camera).__name__}")
        views = [(*_checked(*view, first, like), view[-1]) for view in zip(ys, valids, cameras, strict=True)]
        if len({len(image) for image, _, _ in views}) > 1:
            raise ValueError(f"expected batches of one size, got {[len(image) for image, _, _ in views]}")
        self.is_batch = ys[0].ndim == 3
        self.canvas, self.cosines = Canvas(first, like), cosines(first.bands, components, like)

        frame, usable, _ = views[0]
        self.analysis = (self.cosines.T / first.bands).repeat(len(frame), 1, 1)
        flat = first(like.new_ones(()).expand(len(frame), first.bands, *first.scene_shape)) * usable
        self.unit = (level_of(frame, usable) * mean_of(usable) / mean_of(flat).clamp_min(TINY)).view(-1, 1, 1, 1)
        self.shots, self.sides = [], []
        for image, kept, view in views:
            if isinstance(view, CASSI):
                self.shots.append(Shot(self.in_units(image[:, None])[:, 0], kept, view, self.canvas, self.cosines))
            else:
                assert view.response is not None
                image, kept = map(self.canvas.from_scene, (self.in_units(image), kept))
                self.sides.append(SideImage(image, kept, torch.atleast_2d(view.response).to(like)))

        light, weight = (self.canvas.from_scene(first.adjoint(image).mean(1, keepdim=True)) for image in (frame, flat))
        slack = 0.01 * weight.mean((2, 3), keepdim=True) + TINY
        self.grey = ((smoothed(self.in_units(light)) + slack) / (smoothed(weight) + slack)).clamp_min(0)
        covers = [shot.cover.mean(1, keepdim=True) / shot.open_level.view_as(self.unit) for shot in self.shots]
        self.coverage = torch.stack(covers).mean(0)
        counts = math.log(len(self.shots)), min(sum(side.y.shape[1] for side in self.sides), 3) / 2
        self.traits = torch.cat([self.shots[0].traits, *(like.new_full((len(frame), 1), n) for n in counts)], 1)

    def in_units(self, planes: Tensor) -> Tensor:
        return planes / self.unit.masked_fill(self.unit == 0, 1)


def _listed(things: Any) -> list[Any]:
    return list(things) if isinstance(things, list | tuple) else [things]


def _checked(y: Tensor, valid: Tensor | None, camera: Camera, first: CASSI, like: Tensor) -> tuple[Tensor, Tensor]:
    """A view's batch, with 0 at the pixels that are left out, and the map of the others."""
    if not isinstance(camera, Camera):
        raise TypeError(f"expected a CASSI or a SideCamera, got {type(camera).__name__}")
    if camera.bands != first.bands or (isinstance(camera, CASSI) and camera.scene_shape != first.scene_shape):
        raise ValueError(f"expected cameras for one scene of {first.scene_shape} and {first.bands} bands, got {camera}")
    shape = camera.detector_shape if isinstance(camera, CASSI) else (camera.channels, *first.scene_shape)
    if not isinstance(y, Tensor):
        raise TypeError(f"expected the measurement as a tensor, got {type(y).__name__}")
    if y.shape != shape and y.shape[1:] != shape:
        raise ValueError(f"expected a measurement of shape {shape}, got {tuple(y.shape)}")
    if y.device != like.device or not y.is_floating_point():
        raise ValueError(f"expected a measurement of floats on {like.device}, got {y.dtype} on {y.device}")
    y = y.to(like.dtype).reshape(-1, *shape)
    kept = torch.ones_like(y, dtype=torch.bool) if valid is None else (valid != 0).expand_as(y)
    return y.masked_fill(~kept, 0), kept.to(y.dtype)
