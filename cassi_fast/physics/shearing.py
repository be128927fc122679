"""Moving a cube between the scene's layout and the detector's."""

from collections.abc import Iterable
from numbers import Integral

from torch import Tensor

from cassi_fast.ops import physics as ops
from cassi_fast.ops.fused import eagerly
from cassi_fast.ops.physics.definitions import extent, grown
from cassi_fast.physics.checks import batched, check_shearable
from cassi_fast.physics.dispersion import DEFAULT_STEP, Axis, band_offsets, is_vertical


@eagerly
def shear(
    x: Tensor, step: int | None = None, *, offsets: Iterable[float] | None = None, axis: Axis = "width"
) -> Tensor:
    """Move band l by l · ``step`` pixels (2 by default), or by ``offsets[l]``, and fill the margins with 0.

    (B, L, H, W) becomes (B, L, H, W'); the batch may be left out.
    """
    cube = batched(x, "x", 4)
    offsets = band_offsets(int(cube.shape[1]), step, offsets)
    check_shearable(offsets, "a sheared cube")
    sheared = ops.shear(cube, offsets, is_vertical(axis))
    return sheared if x.ndim == 4 else sheared[0]


@eagerly
def unshear(
    x: Tensor, step: int | None = None, *, offsets: Iterable[float] | None = None, axis: Axis = "width"
) -> Tensor:
    """Cut each band's window out of a sheared cube: the transpose of `shear`, which it undoes."""
    cube = batched(x, "x", 4)
    offsets = band_offsets(int(cube.shape[1]), step, offsets)
    check_shearable(offsets, "a sheared cube")
    if min(grown(cube.shape, -extent(offsets), is_vertical(axis))) < 0:
        raise ValueError(f"expected a sheared cube with a {axis} of {extent(offsets)} or more, got {tuple(x.shape)}")
    windows = ops.unshear(cube, offsets, is_vertical(axis))
    return windows if x.ndim == 4 else windows[0]


@eagerly
def roll_bands(x: Tensor, step: int = DEFAULT_STEP, *, axis: Axis = "width") -> Tensor:
    """Roll band l by l · ``step`` pixels, so that what leaves at one end comes back at the other. ``-step`` undoes it.

    The cube keeps its shape, (B, L, H, W) with or without the batch. On a cube as wide as the detector, this is the MST
    toolbox's ``shift_3d``, and ``shift_back_3d`` with a negative step. Unlike those it leaves ``x`` unchanged.

    >>> import torch
    >>> roll_bands(torch.arange(4.0).expand(3, 1, 4), step=1)[:, 0].tolist()
    [[0.0, 1.0, 2.0, 3.0], [3.0, 0.0, 1.0, 2.0], [2.0, 3.0, 0.0, 1.0]]
    """
    cube = batched(x, "x", 4)
    if not isinstance(step, int | Integral):
        raise TypeError(f"expected step to be a whole number of pixels, got {step!r}")
    offsets = [float(step * band) for band in band_offsets(int(cube.shape[1]), 1)]
    rolled = ops.roll(cube, offsets, is_vertical(axis))
    return rolled if x.ndim == 4 else rolled[0]
