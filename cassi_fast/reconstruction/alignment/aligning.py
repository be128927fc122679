"""Brings each further view of a scene to the first one's exposure and pixels."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cassi_fast.calibration import CameraMismatch
from cassi_fast.physics.camera import as_seen, flat_field
from cassi_fast.physics.side_camera import SideCamera
from cassi_fast.solvers import View

from . import placing
from .exposures import gain_between
from .rough import rough_cube
from .side_images import Registration, SideImage

FOREIGN = 0.25  # of a shot's light: if more stays unexplained in large patches, it shows another scene


@dataclass(frozen=True, eq=False, kw_only=True)
class Alignment:
    """How a further view relates to the cube. All but ``gain`` are for side images.

    Attributes:
        gain: the view is this times what its camera makes of the cube. It is 1 for an estimated response.
        response: (C, L), what takes the cube to the linear image, gains included.
        shift: where the scene's middle lies in the image, in its pixels below and to the right of its middle.
        scale: the image's pixels to one of the scene.
        turn: the scene's clockwise angle in the image, in degrees.
        mirrored: whether the scene's left and right are swapped before that.
        srgb: whether the image was encoded for display.
        pedestal: the level that the image has without light.
    """

    gain: float
    response: Tensor | None = field(default=None, repr=False)
    shift: tuple[float, float] = (0.0, 0.0)
    scale: float = 1.0
    turn: float = 0.0
    mirrored: bool = False
    srgb: bool = False
    pedestal: float = 0.0

    def __str__(self) -> str:
        found = {
            f"gain {self.gain:.4g}": self.gain != 1,
            f"shifted by {self.shift[0]:+.2f} rows and {self.shift[1]:+.2f} columns": any(self.shift),
            f"scaled by {self.scale:.4f}": self.scale != 1,
            "mirrored": self.mirrored,
            f"turned by {self.turn:+.2f}°": self.turn,
            "sRGB-encoded": self.srgb,
            f"a pedestal of {self.pedestal:.3g}": self.pedestal,
        }
        return ", ".join(text for text, applies in found.items() if applies) or "in line with the first view"


class Aligner:
    """If the views are ``trusted``, none is refused, and a side image of the scene's size is taken as registered.

    If it ``remembers``, a side camera's registration is kept for all later images that it fits.
    """

    def __init__(self, *, trusted: bool, remembers: bool) -> None:
        self._trusted, self._remembers = trusted, remembers
        self._known: dict[int, Registration] = {}

    def __call__(
        self, views: Sequence[View], units: Sequence[Tensor], start: Tensor | None
    ) -> list[tuple[View, Alignment]]:
        """All views of one scene but the first. ``units`` are what their masks were divided by."""
        first = views[0]
        rough = functools.cache(lambda: rough_cube(first) if start is None else start[0])
        aligned = []
        for index, view in enumerate(views[1:], 1):
            try:
                if not first.y.any():
                    aligned.append(_beside_darkness(view, first, self._trusted))
                elif isinstance(view.camera, SideCamera):
                    aligned.append(self._side(index, view, first, float(units[0])))
                else:
                    aligned.append(self._shot(view, first, rough(), float(units[0] / units[index])))
            except CameraMismatch as error:
                raise CameraMismatch(f"view {index + 1}: {error}") from None
        return aligned

    def _shot(self, view: View, first: View, cube: Tensor, unit: float) -> tuple[View, Alignment]:
        seen = view.camera(as_seen(first.shot, first.valid.float())) >= 0.7 * flat_field(view.shot)
        gain, unexplained = gain_between(view.y, view.camera(cube[None]), view.valid & seen)
        bias, _ = gain_between(first.y, first.camera(cube[None]), first.valid)  # of a solver on a noisy frame
        if not (gain > 0 and bias > 0) or (unexplained > FOREIGN and not self._trusted):
            raise CameraMismatch(
                f"expected another shot of the same scene, got one in which {unexplained:.0%} of the light is elsewhere"
            )
        return view._replace(y=view.y * (bias / gain)), Alignment(gain=gain / bias * unit)

    def _side(self, index: int, view: View, first: View, unit: float) -> tuple[View, Alignment]:
        # Both in about [0, 1], since products of them are summed in float32.
        level, scene = float(first.y.abs().max()), first.shot.scene_shape
        side = SideImage(view.y[0], view.valid[0].all(0), first._replace(y=first.y / level))
        if self._trusted and view.y.shape[2:] == scene:
            registration = side.as_given()
        else:
            registration = side.registration(self._known.get(index))
        if self._remembers:
            self._known[index] = registration
        image, covered = side.on_the_scene(registration)
        given = None if view.camera.response is None else torch.atleast_2d(view.camera.response).to(image)
        response = side.response(image, covered, given) / level
        unit *= side.unit
        sums = response.abs().sum(1)
        if not (sums.isfinite().all() and response.sum() > 0):
            raise CameraMismatch("expected a side image of the shot's scene, got one without light")

        lit = sums > 0
        y = (image / sums[:, None, None] * covered)[None, lit]
        alignment = Alignment(
            gain=1.0 if given is None else float(response.sum() / given.sum()) * unit,
            response=response.cpu() * unit,
            **_geometry(registration, scene),
            srgb=registration.srgb_scale is not None,
            pedestal=registration.pedestal,
        )
        return View(SideCamera((response / sums[:, None])[lit]), y, covered.expand_as(y)), alignment


def _beside_darkness(view: View, first: View, trusted: bool) -> tuple[View, Alignment]:
    """Where the first frame is all zero, so is the cube."""
    if view.y.any() and not trusted:
        raise CameraMismatch("expected a view of the same scene, got light where the first frame has none")
    camera = view.camera
    if isinstance(camera, SideCamera):
        camera = SideCamera(first.y.new_ones(1, first.camera.bands) / first.camera.bands)
    y = camera(first.camera.adjoint(first.y))
    return View(camera, y, torch.ones_like(y, dtype=torch.bool)), Alignment(gain=1.0)


def _geometry(registration: Registration, scene: tuple[int, int]) -> dict[str, Any]:
    (xx, xy, right), (yx, yy, down) = placing.in_pixels(registration.placement, scene, registration.shape[1:]).tolist()
    area = xx * yy - xy * yx
    turn = math.degrees(math.atan2(-xy, yy))
    return {"shift": (down, right), "scale": math.sqrt(abs(area)), "turn": turn, "mirrored": area < 0}
