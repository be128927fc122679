"""The denoiser's short cut at half size. A U-Net learns only slowly that a surface has one hue; here that is a gate."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from cassi_fast.ops.fused import steps

from .belief import DARK, tents
from .config import AnyCamConfig

DETAILS = 3


class Surroundings(NamedTuple):
    """Images of half size."""

    details: tuple[Tensor, ...]  # the components less their neighbourhood's, and less a near and a far one's hue
    scale: Tensor  # the doubt
    dimness: Tensor  # one over the components' length


class Colours(nn.Module):
    """Its methods are parts of the fused `Head` and `Tail`. It starts without any effect."""

    tent: Tensor
    mean: Tensor

    def __init__(self, config: AnyCamConfig) -> None:
        super().__init__()
        self.read = nn.Conv2d((DETAILS + 2) * config.components, config.width, 1, bias=False)
        self.write = nn.Conv2d(config.width, config.components + DETAILS, 1)
        for weight in self.parameters():
            nn.init.zeros_(weight)
        self.register_buffer("tent", tents(config.components), persistent=False)
        self.register_buffer("mean", tents(config.components) / 4, persistent=False)

    def seen(self, a: Tensor, pull: Tensor, scale: Tensor, gains: Tensor) -> tuple[Tensor, Surroundings]:
        """Features for the U-Net."""
        half, scale = steps.shrink(a, self.mean), steps.downsample(scale)
        quarter = steps.shrink(half, self.mean)
        near = steps.grow(quarter, self.tent)
        far = steps.grow(steps.grow(steps.shrink(quarter, self.mean), self.tent), self.tent)
        details = half - near, _off_hue(half, near), _off_hue(half, far)
        dimness = steps.rsqrt(steps.channel_dot(half, half) + DARK**2)
        images = [half * dimness, *(limited(detail, scale) for detail in details)]
        images = [steps.convolve(image, gains) for image in images]
        return self.read(steps.concat(*images, steps.shrink(pull, self.tent) / 2)), Surroundings(
            details, scale, dimness
        )

    def change(self, x: Tensor, a: Tensor, around: Surroundings, gains: Tensor) -> Tensor:
        """Of the components ``a``. It goes with each pixel's light, so that no colour bleeds into the dark."""
        change, *gates = self.write(x).split([a.shape[1], *[1] * DETAILS], 1)
        change = around.scale * steps.convolve(change, gains)
        for gate, detail in zip(gates, around.details, strict=True):
            change = change - steps.tanh(gate) * detail
        change = change * around.dimness
        change = change * steps.rsqrt(1 + steps.channel_dot(change, change))
        return steps.grow(change, self.tent) * torch.sqrt(steps.channel_dot(a, a) + DARK**2)


def limited(detail: Tensor, scale: Tensor) -> Tensor:
    """In units of the doubt, up to a length of about 3."""
    return detail * steps.rsqrt(scale * scale + 0.1 * steps.channel_dot(detail, detail))


def _off_hue(a: Tensor, usual: Tensor) -> Tensor:
    return a - usual * (steps.channel_dot(a, usual) / (steps.channel_dot(usual, usual) + DARK**2))
