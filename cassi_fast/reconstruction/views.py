"""The measurements and cameras that `reconstruct` is given, as one checked list of views."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.side_camera import SideCamera
from cassi_fast.solvers.problem import Camera, View

from .checks import as_float32, check_is_camera, checked_frames

MOST_VIEWS = 64
MOST_CHANNELS = 16


def checked_cameras(given: Any) -> list[Camera]:
    """A camera, or a list of them for one scene."""
    cameras = list(given) if isinstance(given, list | tuple) else [given]
    if not 1 <= len(cameras) <= MOST_VIEWS:
        raise ValueError(f"expected 1 to {MOST_VIEWS} cameras, got {len(cameras)}")
    first, *others = cameras
    if isinstance(first, SideCamera):
        raise ValueError("expected a CASSI as the first camera, since it gives the cube's units, got a SideCamera")
    check_is_camera(first)
    for number, camera in enumerate(others, 2):
        if isinstance(camera, SideCamera):
            _check_response(camera, first.bands, number)
            continue
        check_is_camera(camera)
        if (found := (camera.bands, *camera.scene_shape)) != (shape := (first.bands, *first.scene_shape)):
            raise ValueError(f"expected cameras for one cube, got {shape} in the first and {found} in camera {number}")
        if first.wavelengths and camera.wavelengths and not np.allclose(first.wavelengths, camera.wavelengths, atol=1):
            raise ValueError(f"expected cameras with the same wavelengths, got others in camera {number}")
    return cameras


def _check_response(camera: SideCamera, bands: int, number: int) -> None:
    if camera.response is None:
        return
    if camera.bands != bands:
        raise ValueError(
            f"expected a response of shape (C, {bands}) in camera {number}, got {tuple(camera.response.shape)}"
        )
    if not (camera.response.isfinite().all() and (torch.atleast_2d(camera.response).sum(1) > 0).all()):
        raise ValueError(f"expected a finite response to light in each channel of camera {number}, got none in some")


def checked_views(y: Any, valid: Any, cameras: Sequence[Camera], as_list: bool) -> list[View]:
    """In float32, with a batch axis, and 0 at the pixels left out. The cameras are as they were given."""
    measurements, valids = (y, [None] * len(cameras) if valid is None else valid) if as_list else ([y], [valid])
    for name, given in (("measurements", measurements), ("valid maps", valids)):
        if not isinstance(given, list | tuple) or len(given) != len(cameras):
            found = f"{len(given)}" if isinstance(given, list | tuple) else f"a {type(given).__name__}"
            raise ValueError(f"expected a list of {len(cameras)} {name}, one for each camera, got {found}")
    views: list[View] = []
    for number, (camera, measured, usable) in enumerate(zip(cameras, measurements, valids, strict=True), 1):
        try:
            if isinstance(camera, CASSI):
                view = View(camera, *checked_frames(measured, usable, camera))
            else:
                view = View(camera, *_checked_images(measured, usable, camera, measurements[0].ndim == 3))
            if views and len(view.y) != len(views[0].y):
                raise ValueError(f"expected a batch of {len(views[0].y)} as in the first view, got {len(view.y)}")
        except (TypeError, ValueError) as error:
            if not as_list:
                raise
            raise type(error)(f"view {number}: {error}") from None
        views.append(view)
    return views


def _checked_images(given: Any, valid: Any, camera: SideCamera, batched: bool) -> tuple[Tensor, Tensor]:
    """(B, C, h, w), from images whose channels are first, last, or for a grey camera left out."""
    images = as_float32(given, "the side image")
    usable = (
        torch.from_numpy(~np.ma.getmaskarray(given))
        if np.ma.is_masked(given)
        else images.new_ones((), dtype=torch.bool)
    )

    def arranged(planes: Tensor) -> Tensor:
        planes = planes.expand(images.shape) if batched else planes.expand(images.shape)[None]
        if planes.ndim == 3:
            return planes[:, None]
        is_last = planes.ndim == 4 and planes.shape[3] < planes.shape[1] and planes.shape[1] != channels
        return planes.movedim(3, 1) if is_last else planes

    channels = None if camera.response is None else camera.channels
    stack, usable = arranged(images), arranged(usable)
    is_fitting = stack.ndim == 4 and stack.shape[1] == (channels or min(stack.shape[1], MOST_CHANNELS))
    if not is_fitting or 0 in stack.shape[1:]:
        shape = f"({'B, ' * batched}{channels or f'up to {MOST_CHANNELS} channels'}, h, w)"
        raise ValueError(f"expected a side image of shape {shape}, got {tuple(images.shape)}")
    if valid is not None:
        kept = as_float32(valid, "valid").to(images.device) > 0
        if kept.shape not in (images.shape, stack.shape[2:]):
            raise ValueError(
                f"expected valid to have the image's size {tuple(stack.shape[2:])}, got {tuple(kept.shape)}"
            )
        usable = usable & (arranged(kept) if kept.shape == images.shape else kept)
    stack = stack.masked_fill(~usable, 0).contiguous()
    if count := int((~stack.isfinite()).sum()):
        raise ValueError(f"expected a finite side image, got NaN or infinity at {count} pixels; valid= leaves them out")
    return stack, usable
