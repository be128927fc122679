"""The pixels that the network works on, and a coarse grid over them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cassi_fast.physics.camera import CASSI

from .belief import LEVELS

KNOTS_APART = 32, 96  # pixels; what a knot sees is about as large as a crop in training


class Grid(NamedTuple):
    """Tents over images (B, H, W), which add up to 1. Its knots are (B, h, w) in the canvas's orientation."""

    down: Tensor  # (H, h)
    along: Tensor  # (W, w)
    turned: bool

    def sums(self, images: Tensor) -> Tensor:
        knots = self.down.T @ (images @ self.along)
        return knots.mT if self.turned else knots

    def ratio(self, above: Tensor, below: Tensor) -> Tensor:
        """Of the two at each pixel."""
        above, below = (self.down @ (k.mT if self.turned else k) @ self.along.T for k in (above, below))
        return above / below


class Canvas:
    """The scene with its rows along ``camera``'s dispersion, and a margin for halving it."""

    def __init__(self, camera: CASSI, like: Tensor) -> None:
        self._transposed, self._like = camera.axis == "height", like
        self._size = camera.scene_shape[:: -1 if self._transposed else 1]
        self._margins = 0, -self._size[1] % 2**LEVELS, 0, -self._size[0] % 2**LEVELS
        apart = KNOTS_APART[0], max(KNOTS_APART[1], max(camera.offsets))
        self._knots = [max(1, round(size / distance)) for size, distance in zip(self._size, apart, strict=True)]
        whole = [size + margin for size, margin in zip(self._size, self._margins[::-2], strict=True)]
        self.grid = Grid(self._tents(0, whole[0], 0), self._tents(1, whole[1], 0), False)

    def from_scene(self, planes: Tensor) -> Tensor:
        planes = planes.mT if self._transposed else planes
        return pad(planes, self._margins) if any(self._margins) else planes

    def to_scene(self, planes: Tensor) -> Tensor:
        planes = planes[..., : self._size[0], : self._size[1]] if any(self._margins) else planes
        return planes.mT if self._transposed else planes

    def grid_for(self, camera: CASSI, shape: Sequence[int]) -> Grid:
        """The same knots over frames of that ``shape``, whose rows run along their camera's dispersion."""
        turned = (camera.axis == "height") != self._transposed
        axes = zip((1, 0) if turned else (0, 1), shape, strict=True)
        down, along = (self._tents(axis, length, (length - self._size[axis]) / 2) for axis, length in axes)
        return Grid(down, along, turned)

    def _tents(self, axis: int, length: int, first: float) -> Tensor:
        count = self._knots[axis]
        pixels, knots = (torch.arange(n, dtype=self._like.dtype, device=self._like.device) for n in (length, count))
        places = ((pixels - first + 0.5) * (count / self._size[axis]) - 0.5).clamp(0, count - 1)
        return (1 - (places[:, None] - knots).abs()).clamp_min(0)
