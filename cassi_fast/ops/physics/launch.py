"""Allocates the physics operations' outputs and runs their kernels, which csrc/physics/jobs.h describes."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cassi_fast.ops import backends
from cassi_fast.ops.memory import new_result
from cassi_fast.ops.physics import guarded
from cassi_fast.ops.physics.definitions import divide, extent, grown, is_whole

# glibc can keep smaller blocks itself, and recycling those would add a tenth to these short kernels.
_FEWEST_RECYCLED = 2**23


@functools.cache
def cuda_module_problem(device: int = 0) -> str | None:
    """Why the CUDA module cannot be used on a GPU, if it cannot."""
    try:
        return backends.kernels("_cuda").problem(device) or None
    except ImportError as error:
        return f"the CUDA module is built only where nvcc is found: {error.__cause__}"


@functools.cache
def _gpu_module(device: int, bands: int) -> str:
    problem = cuda_module_problem(device)
    if problem is None and bands > (most := backends.kernels("_cuda").MAX_BANDS):
        problem = f"the CUDA module takes up to {most} bands"
    if problem is None:
        return "_cuda"
    warnings.warn(f"cassi_fast runs the camera's operations on its Triton kernels ({problem})", stacklevel=1)
    return "physics"


def kernels_for(backend: str, tensor: Tensor, bands: int) -> tuple[Any, int]:
    """The module to launch from, and the number of threads or the stream that its functions take last."""
    if backend == "triton":
        return backends.kernels("physics"), 0
    if backend == "guarded":
        return guarded.module(_gpu_module(tensor.get_device(), bands)), 0
    if tensor.is_cpu:
        return backends.cpu_kernels(), torch.get_num_threads()
    device = tensor.get_device()
    return backends.kernels(_gpu_module(device, bands)), torch._C._cuda_getCurrentRawStream(device)


def new_image(cube: Tensor, mask: Tensor, offsets: Sequence[float], vertical: bool) -> Tensor:
    """An empty detector image for a cube and a mask, at least one of which has the scene's size."""
    (batch, _, rows, cols), (masks, _, mask_rows, mask_cols) = cube.shape, mask.shape
    if vertical:
        rows = min(rows, mask_rows) + extent(offsets)
    else:
        cols = min(cols, mask_cols) + extent(offsets)
    return cube.new_empty((masks if batch == 1 else batch, rows, cols), dtype=torch.float32)


def measure(cube: Tensor, mask: Tensor, power: int, offsets: list[float], vertical: bool, backend: str) -> Tensor:
    kernels, context = kernels_for(backend, cube, len(offsets))
    out = new_image(cube, mask, offsets, vertical)
    kernels.measure(out, cube, mask, power, offsets, vertical, context)
    return out


def spread(
    cube: Tensor,
    image: Tensor | None,
    shape: list[int],
    dtype: torch.dtype,
    power: int,
    offsets: list[float],
    vertical: bool,
    backend: str,
) -> Tensor:
    kernels, context = kernels_for(backend, cube, len(offsets))
    out = new_result(cube, shape, dtype, _FEWEST_RECYCLED)
    kernels.spread(out, cube, image, None, None, None, None, power, offsets, vertical, context)
    return out


def roll(cube: Tensor, offsets: list[float], vertical: bool, backend: str) -> Tensor:
    kernels, context = kernels_for(backend, cube, len(offsets))
    out = new_result(cube, cube.shape, cube.dtype, _FEWEST_RECYCLED)
    if length := cube.shape[-2 if vertical else -1]:
        kernels.roll(out, cube, [offset % length for offset in offsets], vertical, context)
    return out


def project(
    cube: Tensor,
    image: Tensor | None,
    mask: Tensor,
    gram: Tensor | None,
    penalty: Tensor | None,
    constant: float,
    offsets: list[float],
    vertical: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The projection and its dual variable. Without an image, the gradients of the cube and of the image."""
    kernels, context = kernels_for(backend, cube, len(offsets))
    out = new_result(cube, cube.shape, cube.dtype, _FEWEST_RECYCLED)
    dual = new_image(cube, mask, offsets, vertical)
    if is_whole(offsets):
        kernels.project(out, dual, cube, image, mask, gram, penalty, constant, offsets, vertical, context)
        return out, dual

    # Fractional offsets couple the pixels of a detector line, so no single pass can finish one.
    kernels.measure(dual, cube, mask, 1, offsets, vertical, context)
    if image is not None:
        torch.sub(image, dual, out=dual)
    if gram is None:
        scratch = dual.new_empty(4 * (len(mask) + len(dual)) * dual.shape[1] * dual.shape[2])
        kernels.solve(dual, mask, scratch, penalty, constant, offsets, vertical, context)
    else:
        dual.copy_(divide(dual, gram + constant if penalty is None else gram + (penalty + constant)))
    kernels.spread(out, mask, -dual if image is None else dual, cube, None, None, None, 1, offsets, vertical, context)
    return out, dual


def project_mask_gradient(
    gradient: Tensor,
    dual: Tensor,
    cube: Tensor,
    image_gradient: Tensor,
    mask: Tensor,
    through_gram: bool,
    offsets: list[float],
    vertical: bool,
    backend: str,
) -> Tensor:
    kernels, context = kernels_for(backend, cube, len(offsets))
    out = mask.new_empty(mask.shape)
    weights = mask if through_gram else None
    kernels.spread(out, gradient, dual, None, cube, image_gradient, weights, 1, offsets, vertical, context)
    return out


def new_shots(cube: Tensor, masks: Sequence[Tensor], offsets: Sequence[float], vertical: bool) -> Tensor:
    """Empty detector images (B, S, H, W') for a cube in the scene's layout."""
    size = grown(cube.shape, extent(offsets), vertical)
    return cube.new_empty((cube.shape[0], len(masks), *size), dtype=torch.float32)


def project_shots(
    cube: Tensor,
    image: Tensor | None,
    penalty: Tensor | None,
    constant: float,
    masks: list[Tensor],
    offsets: list[float],
    vertical: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    kernels, context = kernels_for(backend, cube, len(offsets))
    out, dual = new_result(cube, cube.shape, cube.dtype, _FEWEST_RECYCLED), new_shots(cube, masks, offsets, vertical)
    image = None if image is None else image.contiguous()
    kernels.project_shots(out, dual, cube, image, penalty, constant, masks, offsets, vertical, context)
    return out, dual


def scatter(cube: Tensor, mask: Tensor | None, shape: list[int], table: Tensor, height: int, backend: str) -> Tensor:
    kernels, context = kernels_for(backend, cube, table.shape[0])
    out = cube.new_empty(shape, dtype=torch.float32)
    kernels.scatter(out, cube, mask, table, height, context)
    return out


def gather(
    cube: Tensor | None, image: Tensor, shape: list[int], dtype: torch.dtype, table: Tensor, height: int, backend: str
) -> Tensor:
    kernels, context = kernels_for(backend, image, table.shape[0])
    out = new_result(image, shape, dtype, _FEWEST_RECYCLED)
    kernels.gather(out, cube, image.contiguous(), None, table, height, context)
    return out
