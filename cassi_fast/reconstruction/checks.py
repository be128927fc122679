"""The frames and masks that `reconstruct` is given, checked and in float32."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.checks import four_axes
from cassi_fast.solvers.exposure import Range, divisor, usual_peak


def check_is_camera(camera: Any) -> None:
    if not isinstance(camera, CASSI):
        raise TypeError(f"expected the camera to be a cassi_fast.CASSI, got {type(camera).__name__}")
    if 0 in camera.mask.shape:
        raise ValueError(f"expected a mask with pixels, got one of shape {tuple(camera.mask.shape)}")


def checked_frames(y: Any, valid: Any, camera: CASSI) -> tuple[Tensor, Tensor]:
    """The frames in float32, 0 at the pixels left out, and the map of the others; both (B, H, W')."""
    frames, detector, sensor = as_float32(y, "the measurement"), camera.detector_shape, camera.sensor
    shapes = dict.fromkeys([sensor.shape, detector] if sensor else [detector])
    if frames.ndim not in (2, 3) or (shape := tuple(frames.shape[-2:])) not in shapes:
        raise ValueError(
            f"expected a measurement of shape {' or '.join(map(str, shapes))}, with or without a batch, for a "
            f"{camera.scene_shape} scene with {camera.bands} bands, got {tuple(frames.shape)}"
        )
    usable = torch.ones_like(frames, dtype=torch.bool)
    if valid is not None:
        given = as_float32(valid, "valid")
        if given.shape not in (shape, frames.shape):
            raise ValueError(f"expected valid to have the measurement's shape {shape}, got {tuple(given.shape)}")
        usable &= given.to(frames.device) > 0
    if np.ma.is_masked(y):
        usable &= torch.from_numpy(~np.ma.getmaskarray(y))
    if sensor and shape == sensor.shape:
        light, good = sensor.cleaned(frames)
        frames, usable = sensor.window(light, detector), sensor.window(usable & good, detector)
    if camera.blind is not None:
        usable &= ~camera.blind.to(frames.device)
    frames, usable = frames.masked_fill(~usable, 0).reshape(-1, *detector), usable.reshape(-1, *detector)
    if not usable.flatten(1).any(1).all():
        raise ValueError("expected valid to keep some pixels of each frame, got a frame with none")
    if count := int((~frames.isfinite()).sum()):
        raise ValueError(
            f"expected a finite measurement, got NaN or infinity at {count} pixels; valid= leaves them out"
        )
    return frames, usable


def scaled_masks(camera: CASSI, frames: int, accepted: Range | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """The camera's present masks with four axes and a peak of 1 or one in ``accepted``, and their divisors."""
    masks = four_axes(camera.mask).to(device, torch.float32)
    if len(masks) not in (1, frames):
        raise ValueError(f"expected a measurement for each of {len(masks)} masks, got {frames}")
    if not masks.isfinite().all():
        raise ValueError("expected a finite mask, got NaN or infinity")
    peaks = usual_peak(camera.with_mask(masks).window_mask())
    if not (peaks > 0).all():
        raise ValueError("expected a mask that lets light through, got one with no positive value")
    scales = divisor(peaks, 1, accepted)
    return masks / scales, scales


def as_float32(array: Any, name: str) -> Tensor:
    if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
        return torch.from_numpy(np.array(array, np.float32, order="C"))
    if isinstance(array, Tensor) and not array.is_complex():
        return array.float().contiguous()
    raise TypeError(
        f"expected {name} to be a real array or tensor, got {getattr(array, 'dtype', type(array).__name__)}"
    )
