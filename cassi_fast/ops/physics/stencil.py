"""A small separable filter for each band, and in plain PyTorch the two operations that apply it.

Cubes, masks and images are as in ``definitions``, but never sheared.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cassi_fast.ops.physics.definitions import working_dtype


class Taps(NamedTuple):
    """Along one axis, pixel n of band l gives the share ``weights[l, k]`` to the image's pixel n + first[l] + k."""

    first: np.ndarray
    weights: np.ndarray


class Stencil:
    """The taps along the rows and along the columns. What they take beyond the image is lost."""

    def __init__(self, rows: Taps, columns: Taps) -> None:
        self.tops, self.lefts = rows.first.tolist(), columns.first.tolist()
        self.height, self.width = rows.weights.shape[1], columns.weights.shape[1]
        self.weights = torch.from_numpy(np.concatenate([rows.weights, columns.weights], 1))


def scatter(cube: Tensor, mask: Tensor | None, stencil: Stencil, size: Sequence[int]) -> Tensor:
    """The image of that size to which the masked bands add up, in float32 or better."""
    light = cube.to(working_dtype(cube))
    light = light if mask is None else light * mask
    down, right = _shares(stencil, light)
    light = sum(pad(light * share, (0, 0, k, len(down) - 1 - k)) for k, share in enumerate(down))
    light = sum(pad(light * share, (k, len(right) - 1 - k)) for k, share in enumerate(right))
    bands = zip(light.unbind(1), stencil.tops, stencil.lefts, strict=True)
    return sum(_moved(band, top, left, size) for band, top, left in bands)


def gather(image: Tensor, mask: Tensor | None, stencil: Stencil, scene: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The transpose of `scatter`."""
    y, (height, width) = image.to(working_dtype(image)), scene
    size = height + stencil.height - 1, width + stencil.width - 1
    seen = torch.stack([_moved(y, -top, -left, size) for top, left in zip(stencil.tops, stencil.lefts, strict=True)], 1)
    down, right = _shares(stencil, seen)
    seen = sum(seen[..., k : k + height, :] * share for k, share in enumerate(down))
    seen = sum(seen[..., k : k + width] * share for k, share in enumerate(right))
    return (seen if mask is None else seen * mask).to(dtype)


def _shares(stencil: Stencil, like: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Each tap's weights as (L, 1, 1), along the rows and along the columns."""
    shares = stencil.weights.to(like)[..., None, None].unbind(1)
    return shares[: stencil.height], shares[stencil.height :]


def _moved(image: Tensor, top: int, left: int, size: Sequence[int]) -> Tensor:
    """An image of that size in which ``image`` starts at (top, left)."""
    height, width = image.shape[-2:]
    padded = pad(image, (max(left, 0), max(size[1] - width - left, 0), max(top, 0), max(size[0] - height - top, 0)))
    return padded.narrow(-2, max(-top, 0), size[0]).narrow(-1, max(-left, 0), size[1])
