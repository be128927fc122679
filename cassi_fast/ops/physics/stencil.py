"""A small separable filter for each band, and in plain PyTorch the two operations that apply it.

Cubes, masks and images are as in ``definitions``, but never sheared. A table has a row for each band: the whole numbers
top and left, then ``height`` weights down and the remaining ones to the right. Pixel (r, c) of the band gives the share
down[i] · right[j] to the image's pixel (r + top + i, c + left + j). What falls beyond the image is lost.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cassi_fast.ops import backends
from cassi_fast.ops.physics.definitions import working_dtype


class Stencil:
    """A float64 table on the CPU, and its copies for the devices that it has met."""

    def __init__(self, table: Tensor, height: int) -> None:
        self._table, self.height = table, height
        self._copies: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def table_for(self, data: Tensor) -> Tensor:
        """A copy from the host would make it wait, and cannot be captured in a CUDA graph, so it is made once."""
        key = data.device, working_dtype(data)
        if (table := self._copies.get(key)) is not None:
            return table
        if torch.compiler.is_compiling() or backends.is_transformed():  # their tensors must not outlive them
            return self._table.to(*key)
        with torch.inference_mode(False):  # a later call may save it for a backward pass
            return self._copies.setdefault(key, self._table.to(*key))

    def __reduce__(self) -> tuple[Any, ...]:
        return Stencil, (self._table, self.height)


def scatter(cube: Tensor, mask: Tensor | None, table: Tensor, height: int, size: Sequence[int]) -> Tensor:
    """The image of that size to which the masked bands add up, in float32 or better."""
    light = cube.to(working_dtype(cube))
    light = (light if mask is None else light * mask).expand(-1, len(table), -1, -1)
    for axis, first, weights in _axes(table, height):
        around = _window(light, axis, -first - (len(weights) - 1), size[axis] + len(weights) - 1)
        light = _correlated(around, axis, weights[::-1])
    return light.sum(1)


def gather(image: Tensor, mask: Tensor | None, table: Tensor, height: int, scene: Sequence[int]) -> Tensor:
    """The transpose of `scatter`."""
    seen = image.to(working_dtype(image))[:, None].expand(-1, len(table), -1, -1)
    for axis, first, weights in _axes(table, height):
        seen = _correlated(_window(seen, axis, first, scene[axis] + len(weights) - 1), axis, weights)
    return seen if mask is None else seen * mask


def _axes(table: Tensor, height: int) -> list[tuple[int, Tensor, Sequence[Tensor]]]:
    """For each axis: its number, and each band's first pixel and weights as (L, 1, 1)."""
    top, left, *weights = table[..., None, None].unbind(1)
    return [(-2, top.long(), weights[:height]), (-1, left.long(), weights[height:])]


def _window(cube: Tensor, axis: int, first: Tensor, length: int) -> Tensor:
    """``length`` pixels of each band from its ``first`` on, with 0 beyond the cube."""
    steps = torch.arange(length, device=cube.device)
    places = (first + 1 + (steps if axis == -1 else steps[:, None])).clamp(0, cube.shape[axis] + 1)
    shape = list(cube.shape)
    shape[axis] = length
    return pad(cube, (1, 1) if axis == -1 else (0, 0, 1, 1)).gather(axis, places.expand(shape))


def _correlated(cube: Tensor, axis: int, weights: Sequence[Tensor]) -> Tensor:
    length = cube.shape[axis] - len(weights) + 1
    terms = (cube.narrow(axis, tap, length) * weight for tap, weight in enumerate(weights))
    return sum(terms, next(terms))
