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
        rows, columns = (-size % 2**LEVELS for size in camera.scene_shape)
        self._margins = 0, columns, 0, rows
        apart = KNOTS_APART[0], max(KNOTS_APART[1], max(camera.offsets))
        self._knots = [max(1, round(size / distance)) for size, distance in zip(self._size, apart, strict=True)]
        whole = [size + -size % 2**LEVELS for size in self._size]
        self.grid = Grid(self._tents(0, whole[0], 0), self._tents(1, whole[1], 0), False)

    def turned(self, planes: Tensor) -> Tensor:
        """From the scene's orientation to the canvas's, or back."""
        return planes.mT if self._transposed else planes

    def padded(self, images: Tensor) -> Tensor:
        """Images of the scene or of a detector, with the margin."""
        return pad(images, self._margins) if any(self._margins) else images

    def camera_for(self, camera: CASSI) -> CASSI:
        """The camera for the scene with its margin, where the mask is shut."""
        if not any(self._margins):
            return camera
        mask = self.padded(camera.window_mask())
        return camera.with_mask(camera.shear(mask) if camera.sheared else mask)

    def from_scene(self, planes: Tensor) -> Tensor:
        return self.turned(self.padded(planes))

    def to_scene(self, planes: Tensor) -> Tensor:
        return self.turned(planes[..., : self._size[0], : self._size[1]])

    def grid_for(self, camera: CASSI, shape: Sequence[int]) -> Grid:
        """The same knots over frames of that ``shape``, whose rows run along their camera's dispersion."""
        turned = (camera.axis == "height") != self._transposed
        axes = zip((1, 0) if turned else (0, 1), shape, strict=True)
        down, along = (
            self._tents(axis, length, (length - len((self.grid.down, self.grid.along)[axis])) / 2)
            for axis, length in axes
        )
        return Grid(down, along, turned)

    def _tents(self, axis: int, length: int, first: float) -> Tensor:
        count = self._knots[axis]
        pixels, knots = (torch.arange(n, dtype=self._like.dtype, device=self._like.device) for n in (length, count))
        places = ((pixels - first + 0.5) * (count / self._size[axis]) - 0.5).clamp(0, count - 1)
        return (1 - (places[:, None] - knots).abs()).clamp_min(0)
