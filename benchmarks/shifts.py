"""The baselines' shear and its inverse: a loop over the bands as published, and gathers for the compiler."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Shifts(NamedTuple):
    shear: Callable[[Tensor, int], Tensor]
    unshear: Callable[[Tensor, int], Tensor]


def shear(x: Tensor, step: int) -> Tensor:
    batch, bands, height, width = x.shape
    result = x.new_zeros(batch, bands, height, width + step * (bands - 1))
    for band in range(bands):
        result[:, band, :, step * band : step * band + width] = x[:, band]
    return result


def unshear(x: Tensor, step: int) -> Tensor:
    batch, bands, height, sheared_width = x.shape
    width = sheared_width - step * (bands - 1)
    result = x.new_zeros(batch, bands, height, width)
    for band in range(bands):
        result[:, band] = x[:, band, :, step * band : step * band + width]
    return result


def _gathered(x: Tensor, step: int) -> Tensor:
    """The shear, or for a negative step its inverse."""
    batch, bands, height, width = x.shape
    columns = torch.arange(width + step * (bands - 1), device=x.device)
    source = columns - step * torch.arange(bands, device=x.device)[:, None, None]
    if step < 0:
        return x.gather(3, source.expand(batch, -1, height, -1))
    values = x.gather(3, source.clamp(0, width - 1).expand(batch, -1, height, -1))
    return values.where((source >= 0) & (source < width), 0)


class _Gather(torch.autograd.Function):
    """Its gradient is a gather too, where autograd's would add with atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, step: int) -> Tensor:
        ctx.step = step
        return _gathered(x, step)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _gathered(gradient, -ctx.step), None


LOOPS = Shifts(shear, unshear)
GATHERS = Shifts(lambda x, step: _Gather.apply(x, step), lambda x, step: _Gather.apply(x, -step))
