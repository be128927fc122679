"""`calibrate`: the camera that a rig's own frames show."""

import numpy as np
import torch
from torch import Tensor

from cassi_fast.calibration import Finding, pooled
from cassi_fast.physics.camera import CASSI

from .checks import check_is_camera, checked_frames, scaled_masks


def calibrate(frames: Tensor | np.ndarray, camera: CASSI, *, valid: Tensor | np.ndarray | None = None) -> CASSI:
    """``camera`` with the mask's true orientation, place, angle, tilt and blur, from frames of ordinary scenes.

    ``frames`` are (H, W') or (B, H, W') in any units, and each may have its own pedestal. Of many, eight are used.
    ``valid`` is false at pixels to leave out. Raises `CameraMismatch` if the camera does not belong to a frame.
    """
    return calibration(frames, camera, valid).correction.applied_to(camera)


@torch.no_grad()
def calibration(frames: Tensor | np.ndarray, camera: CASSI, valid: Tensor | np.ndarray | None) -> Finding:
    check_is_camera(camera)
    if camera.mask.ndim == 4 and len(camera.mask) != 1:
        raise ValueError(f"expected a camera with one mask, got one with {len(camera.mask)}")
    cpu = torch.device("cpu")
    y, usable = checked_frames(frames, valid, camera)
    return pooled(y.cpu(), usable.cpu(), camera.with_mask(scaled_masks(camera, 1, None, cpu)[0]))
