"""Allocates a program's scratch memory and launches its kernels on the tensors' device and its current stream."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .kernel import CLEARED_AT_ONCE, generate
from .nodes import REDUCTIONS, Program
from .tasks import Tiling
from .tiles import ImageLayout

TENSOR_CORE_TILING = Tiling()
FLOAT32_TILING = Tiling(window_elements=2048, weight_tile=512)  # these products keep their operands in registers


def tiling_for(precision: str, height: int, width: int) -> Tiling:
    """The same for all sizes, so that a new size compiles nothing. Tests in the interpreter choose by the size."""
    return FLOAT32_TILING if precision == "ieee" else TENSOR_CORE_TILING


def precision_of(dtype: torch.dtype, device: torch.device) -> str:
    """That of the matrix products. They stand for convolutions, so cuDNN's flag decides on TF32."""
    if dtype is not torch.float32:
        return str(dtype).removeprefix("torch.")
    is_allowed = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return "tf32" if is_allowed and _has_tf32(device) else "ieee"


@functools.cache
def _has_tf32(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def _image_layout(image: Tensor, name: str, arguments: dict[str, Any]) -> ImageLayout:
    if image.is_contiguous(memory_format=torch.channels_last):
        return ImageLayout(image.shape[1])
    for axis, stride in zip(("sample", "channel", "row", "column"), image.stride(), strict=True):
        arguments[f"{name}_{axis}"] = arguments[f"{name}_read_{axis}"] = stride
    return ImageLayout(None, planar=image.stride(3) == 1)


def run(program: Program, tensors: Sequence[Tensor | None], results: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Fill ``results``, of which the reductions are contiguous. ``dtype`` is that of scratch images and products."""
    first = cast(Tensor, tensors[0])
    batch, _, height, width = first.shape
    arguments: dict[str, Any] = {"batch": batch, "height": height, "width": width}

    images = {node.operand for node in program.nodes}
    operands: list[Any] = [None] * len(tensors)
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            name = f"operand{index}"
            arguments[name] = tensor
            operands[index] = _image_layout(tensor, name, arguments) if index in images else tensor.stride()
    layouts = []
    for index, (node, result) in enumerate(zip(program.results, results, strict=True)):
        arguments[f"result{index}"] = arguments[f"result{index}_read"] = result
        layouts.append(None if node.kind in REDUCTIONS else _image_layout(result, f"result{index}", arguments))
    precision = precision_of(dtype, first.device)
    tiling = tiling_for(precision, height, width)
    kernels = generate(program, tuple(operands), tuple(layouts), tiling, precision)

    for name, (channels, level) in kernels.scratch.items():
        pixels = height * width >> 2 * level if level >= 0 else height * width << -2 * level
        arguments[name] = arguments[f"{name}_read"] = first.new_empty(batch * pixels * channels, dtype=dtype)
    grids, arrivals = [], 0
    for launch in kernels.launches:
        end = 0
        for task in launch.tasks:
            parts = arguments[f"{task.name}_parts"] = task.parts(height, width)
            programs = batch * parts * task.blocks
            end = arguments[f"{task.name}_end"] = end + programs
            for tally in task.tallies:
                arguments[tally.name] = first.new_empty(programs * tally.size, dtype=torch.float32)
                arguments[f"{tally.name}_arrivals"] = arrivals
                arrivals += programs
        grids.append(end)
    if arrivals:
        arguments["arrivals"], arguments["arrivals_count"] = first.new_empty(arrivals, dtype=torch.int32), arrivals
        grids[0] += -(-arrivals // CLEARED_AT_ONCE)

    with torch.cuda.device_of(first):
        for launch, grid in zip(kernels.launches, grids, strict=True):
            launch.function[(grid,)](
                *[arguments[name] for name in launch.parameters], num_warps=tiling.warps, num_stages=1
            )
