"""The camera's operations on the fastest backend, for tensors whose shapes the caller has checked.

Each takes the arguments of its namesake in ``definitions``.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cassi_fast.ops import backends
from cassi_fast.ops.physics import autograd, definitions
from cassi_fast.ops.physics.definitions import extent, grown
from cassi_fast.ops.physics.stencil import gather as gather
from cassi_fast.ops.physics.stencil import scatter as scatter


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
    if isinstance(penalty, Tensor):
        per_sample, constant = penalty, 0.0
    elif torch.compiler.is_compiling():  # as an argument of the operator, each new value would compile again
        per_sample, constant = cube.new_ones((1, 1, 1), dtype=torch.float32) * penalty, 0.0
    else:
        per_sample, constant = None, float(penalty)
    return autograd.project(cube, image.float(), mask, gram, per_sample, constant, offsets, vertical, backend)[0]
