"""What every network does with a measurement, a camera and a true cube before its stages see them."""

import torch
from torch import Tensor

from cassi_fast.models.config import ModelConfig
from cassi_fast.physics.camera import CASSI, flat_field


def checked_measurement(y: Tensor, camera: CASSI, config: ModelConfig, weight: Tensor) -> Tensor:
    """``y`` as a batch in the dtype of the model's ``weight``."""
    config.check(camera)
    if not isinstance(y, Tensor):
        raise TypeError(f"expected the measurement as a tensor, got {type(y).__name__}")
    if y.ndim not in (2, 3) or y.shape[-2:] != camera.detector_shape:
        raise ValueError(f"expected a measurement of shape {camera.detector_shape}, got {tuple(y.shape)}")
    if y.device != weight.device or not y.is_floating_point():
        raise ValueError(f"expected a measurement of floats on {weight.device}, got {y.dtype} on {y.device}")
    return (y if y.ndim == 3 else y[None]).to(weight.dtype)


def scaled_band_sum(y: Tensor, config: ModelConfig) -> tuple[Tensor, Tensor | None]:
    """The batch for a true projection, and the factor (B, 1, 1, 1) from the caller's cubes to the stages', if any."""
    gain = config.gain(y)
    if not isinstance(gain, Tensor):
        return y, None
    # A true projection needs Φx = y, so y goes back to a band sum, of a cube that peaks near 1.
    gain = gain * (config.bands / 2)
    return y * gain, gain[..., None]


def first_estimate(y: Tensor, camera: CASSI, *, margins: bool = False) -> Tensor:
    """x̄: each detector pixel's light, shared among its bands in proportion to the mask, with or without its margins."""
    coverage = camera.sheared_mask().sum(1) if margins and camera.sheared else flat_field(camera)
    return camera.adjoint(y / coverage.to(y.dtype).masked_fill(coverage == 0, torch.inf))


def checked_truth(truth: Tensor, estimate: Tensor, unit: Tensor | None, name: str = "true cube") -> Tensor:
    """``truth``, or another cube of the caller's, as a batch like ``estimate``, in the stages' units."""
    cube = truth if truth.ndim == 4 else truth[None]
    if len(cube) == 0:
        raise ValueError("expected at least one true cube, got an empty batch")
    if cube.shape != estimate.shape:
        raise ValueError(f"expected a {name} of shape {tuple(estimate.shape)}, got {tuple(truth.shape)}")
    return cube.to(estimate.dtype) if unit is None else cube.to(estimate.dtype) * unit


def charbonnier(error: Tensor) -> Tensor:
    return (error.square() + 1e-6).sqrt().mean()
