"""The camera's operations on the fastest backend, for tensors whose shapes the caller has checked.

Each takes the arguments of its namesake in ``definitions``, ``stencil`` or ``shots``.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cassi_fast.ops import backends
from cassi_fast.ops.physics import autograd, definitions, shots, shots_autograd, stencil, stencil_autograd
from cassi_fast.ops.physics.definitions import extent, grown
from cassi_fast.ops.physics.stencil import Stencil


def _choose(tensor: Tensor) -> backends.Choice:
    # The kernels have no forward derivatives or batching rules, and would drop a tangent without a word.
    if backends.is_transformed():
        return "torch"
    return backends.choose(tensor, on_gpu="native")


def shear(cube: Tensor, offsets: Sequence[float], vertical: bool) -> Tensor:
    if (backend := _choose(cube)) == "torch":
        return definitions.shear(cube, offsets, vertical)
    shape = (*cube.shape[:2], *grown(cube.shape, extent(offsets), vertical))
    return autograd.spread(cube, None, shape, cube.dtype, 1, offsets, vertical, backend)


def unshear(cube: Tensor, offsets: Sequence[float], vertical: bool) -> Tensor:
    if (backend := _choose(cube)) == "torch":
        return definitions.unshear(cube, offsets, vertical)
    shape = (*cube.shape[:2], *grown(cube.shape, -extent(offsets), vertical))
    return autograd.spread(cube, None, shape, cube.dtype, 1, offsets, vertical, backend)


def roll(cube: Tensor, offsets: Sequence[float], vertical: bool) -> Tensor:
    if (backend := _choose(cube)) == "torch":
        return definitions.roll(cube, offsets, vertical)
    return autograd.roll(cube, offsets, vertical, backend)


def measure(cube: Tensor, mask: Tensor, offsets: Sequence[float], vertical: bool, power: int = 1) -> Tensor:
    if (backend := _choose(cube)) == "torch":
        return definitions.measure(cube, mask, offsets, vertical, power)
    image = autograd.measure(cube, mask, power, offsets, vertical, backend)
    return image if image.dtype == cube.dtype else image.to(cube.dtype)


def adjoint(image: Tensor, mask: Tensor, offsets: Sequence[float], vertical: bool) -> Tensor:
    if (backend := _choose(image)) == "torch":
        return definitions.adjoint(image, mask, offsets, vertical)
    shape = (image.shape[0], len(offsets), *grown(image.shape, -extent(offsets), vertical))
    return autograd.spread(mask, image.float(), shape, image.dtype, 1, offsets, vertical, backend)


def project(
    cube: Tensor,
    image: Tensor,
    mask: Tensor,
    penalty: Tensor | float,
    gram: Tensor | None,
    offsets: Sequence[float],
    vertical: bool,
) -> Tensor:
    if (backend := _choose(cube)) == "torch":
        return definitions.project(cube, image, mask, penalty, gram, offsets, vertical)
    return autograd.project(cube, image.float(), mask, gram, *_parts(penalty, cube), offsets, vertical, backend)[0]


def project_shots(
    cube: Tensor, image: Tensor, masks: list[Tensor], penalty: Tensor | float, offsets: Sequence[float], vertical: bool
) -> Tensor:
    if (backend := _choose(cube)) == "torch" or len(masks) > shots.MOST_FUSED:
        return shots.project(cube, image, masks, penalty, offsets, vertical)[0]
    masks = [mask.float() for mask in masks]
    return shots_autograd.project(cube, image.float(), *_parts(penalty, cube), masks, offsets, vertical, backend)[0]


def _parts(penalty: Tensor | float, cube: Tensor) -> tuple[Tensor | None, float]:
    """The penalty as the kernels take it: one for each sample, and a constant."""
    if isinstance(penalty, Tensor):
        return penalty, 0.0
    if torch.compiler.is_compiling():  # as an argument of the operator, each new value would compile again
        return cube.new_ones((1, 1, 1), dtype=torch.float32) * penalty, 0.0
    return None, float(penalty)


def scatter(cube: Tensor, mask: Tensor | None, taps: Stencil, size: Sequence[int]) -> Tensor:
    table = taps.table_for(cube)
    if (backend := _choose(cube)) == "torch":
        return stencil.scatter(cube, mask, table, taps.height, size)
    return stencil_autograd.scatter(cube, mask, (cube.shape[0], *size), table, taps.height, backend)


def gather(image: Tensor, mask: Tensor | None, taps: Stencil, scene: Sequence[int], dtype: torch.dtype) -> Tensor:
    table = taps.table_for(image)
    if (backend := _choose(image)) == "torch":
        return stencil.gather(image, mask, table, taps.height, scene).to(dtype)
    shape = (image.shape[0], table.shape[0], *scene)
    return stencil_autograd.gather(mask, image.float(), shape, dtype, table, taps.height, backend)
