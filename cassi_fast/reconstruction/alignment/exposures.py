"""Compares a shot with what a cube predicts of it, in patches that average out the noise and the cube's errors."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

PATCH = 16


def patches(images: Tensor, size: int = PATCH) -> Tensor:
    """The sums over squares of images (P, H, W)."""
    return avg_pool2d(images.float(), size, ceil_mode=True, divisor_override=1)


def gain_between(y: Tensor, predicted: Tensor, valid: Tensor) -> tuple[float, float]:
    """The factor from ``predicted`` to ``y``, all (1, H, W'), and the share of the light that it leaves unexplained."""
    seen, expected = (patches(image * valid).flatten().double() for image in (y, predicted))
    seen, expected, unexpected = seen[expected > 0], expected[expected > 0], seen[expected <= 0].abs().sum()
    if not seen.sum() > 0:
        return 0.0, 1.0
    ratios = seen / expected
    distances = (ratios - _weighted_median(ratios, expected)).abs()
    agreeing = distances <= 4 * _weighted_median(distances, expected)  # something may have moved, or flashed
    gain = seen[agreeing].sum() / expected[agreeing].sum()
    return float(gain), float(((seen - gain * expected).abs().sum() + unexpected) / (seen.abs().sum() + unexpected))


def _weighted_median(values: Tensor, weights: Tensor) -> Tensor:
    ordered, order = values.sort()
    running = weights[order].cumsum(0)
    return ordered[torch.searchsorted(running, running[-1] / 2)]
