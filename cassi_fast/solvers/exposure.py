"""How bright a frame and a mask are, so that they can be brought into the range that a method expects."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from cassi_fast.physics.camera import CASSI, flat_field

Range = tuple[float, float]

TYPICAL_BRIGHTNESS = 0.5  # of a scene whose highlights reach 1
PATCH = 8  # pixels across: enough to average out the mask's pattern


def brightness(y: Tensor, camera: CASSI, valid: Tensor) -> Tensor:
    """The scene's grey level in the brightest patch of each frame, (B, 1, 1). ``y`` is 0 where it is not ``valid``."""
    images = y.abs(), flat_field(camera).abs() * valid, valid.float().expand_as(y)
    signal, flat, kept = (avg_pool2d(image, PATCH, ceil_mode=True) for image in images)
    # Patches that get little light, as at the detector's ends, would mostly report their noise.
    return peak(signal / flat.maximum(peak(flat) / 2 * kept.clamp_min(0.5))).nan_to_num(0, 0)


def filled(y: Tensor, valid: Tensor) -> Tensor:
    """Frames (1, H, W') with the mean of the valid neighbours at the other pixels. Holes would spoil a first guess."""
    if valid.all():
        return y
    light, share = (avg_pool2d(image, 7, 1, 3) for image in (y * valid, valid.float()))
    return torch.where(valid, y, light / share.clamp_min(1e-3))


def peak(images: Tensor) -> Tensor:
    """The largest value of each sample, with the other axes kept."""
    return images.amax(tuple(range(1, images.ndim)), keepdim=True)


def usual_peak(images: Tensor) -> Tensor:
    """`peak`, unless that is an outlier such as a hot pixel: at most twice the mean weighted by the values."""
    highest = peak(images)
    shares, axes = (images / highest).clamp_min_(0), tuple(range(1, images.ndim))
    return highest * (2 * shares.square().sum(axes, keepdim=True) / shares.sum(axes, keepdim=True)).clamp_max(1)


def divisor(level: Tensor, target: float, accepted: Range | None = None) -> Tensor:
    """What takes ``level`` to ``target``; 1 for a level of 0, and for one within the ``accepted`` range."""
    low, high = accepted or (0, 0)
    return torch.where((level == 0) | ((low <= level) & (level <= high)), 1, level / target)


def eased_divisor(level: Tensor, target: float, accepted: Range | None) -> Tensor:
    """`divisor` without its jumps: that comes into force gradually, over a factor of two beyond the range."""
    if accepted is None:
        return divisor(level, target)
    octaves = (level / level.clamp(*accepted)).log2().abs()
    return divisor(level, target) ** octaves.clamp_max(1)
