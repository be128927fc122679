"""What a stack of frames without light says about a sensor."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from cassi_fast.physics.sensor import Sensor

from .pattern import share_below

FAR = 8.0  # robust standard deviations from the neighbours, at which a pixel is hot or stuck
NOISY = 4.0  # times the noise that nine pixels in ten stay below, at which one flickers
ENOUGH = 5  # frames, to tell a pixel's noise and to spare the extremes
BLOCK = 8  # pixels across, over which an amplifier's glow is even


def sensor_from(darks: Tensor) -> Sensor:
    """The mean of ``darks`` (N, H, W), and the pixels that are hot, stuck, flickering or not finite in them."""
    bad = ~darks.isfinite().all(0)
    darks, (count, height, width) = darks.masked_fill(bad, 0), darks.shape
    # A deviation of one count, or of a hundredth of the black level, means nothing however quiet the sensor is.
    least = max(float(torch.equal(darks[0], darks[0].round())), float(darks[0].median().abs()) / 100)
    mean = darks.mean(0)
    if count >= ENOUGH:  # without each pixel's extremes, since a cosmic ray is no fault of its pixel
        lowest, highest = darks.aminmax(dim=0)
        mean = (darks.sum(0) - lowest - highest) / (count - 2)
        distances = sum((dark - mean).abs() for dark in darks) - (highest - lowest)
        bad |= distances > NOISY * max(share_below(distances, 0.9), least * (count - 2))
    excess = (mean - _surroundings(mean)).abs()
    bad |= excess > FAR * max(share_below(excess, 0.9) / 1.645, least)
    return Sensor((height, width), dark=mean, bad=bad if bad.any() else None)


def _surroundings(image: Tensor) -> Tensor:
    """The median nearby, and the offset of each column and row. All of those subtract well."""
    height, width = image.shape
    whole = pad(image[None], (0, -width % BLOCK, 0, -height % BLOCK), mode="replicate")[0]
    blocks = whole.unfold(0, BLOCK, BLOCK).unfold(1, BLOCK, BLOCK).flatten(2).median(2).values
    level = interpolate(blocks[None, None], whole.shape, mode="bilinear")[0, 0, :height, :width]
    level = level + (image - level).median(0).values
    return level + (image - level).median(1, keepdim=True).values
