"""Allocates a program's scratch memory and launches its kernels on the tensors' device and its current stream."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from cassi_fast.ops.fused.graph import Program

from ..options import OPTIONS
from . import packing, totals
from .arguments import Argument, Count, Division, Given, Layout, Packed, Partial, Places, Scratch, Stride
from .kernel import Launch, generate
from .tiling import Tiling, precision_of, tiling_for


def _layout(tensor: Tensor | None, is_image: bool) -> Layout | None:
    if tensor is None or not is_image:
        return tensor if tensor is None else Layout(tensor.dtype)
    if tensor.is_contiguous(memory_format=torch.channels_last):
        return Layout(tensor.dtype, tensor.shape[1])
    return Layout(tensor.dtype, None, planar=tensor.stride(3) == 1)


def run(
    program: Program,
    tensors: Sequence[Tensor | None],
    results: Sequence[Tensor],
    dtype: torch.dtype,
    tiling: Tiling | None = None,
) -> None:
    """Fill ``results``, of which the sums are contiguous. ``dtype`` is that of scratch images and products."""
    first = cast(Tensor, tensors[0])
    precision = precision_of(dtype, first.device)
    tiling = tiling or tiling_for(precision, *first.shape[2:])
    images = {node.operand for node in program.nodes}
    layouts = [_layout(tensor, index in images) for index, tensor in enumerate(tensors)]
    layouts += [_layout(result, not node.is_sum) for node, result in zip(program.results, results, strict=True)]
    launches = generate(program, tuple(layouts), dtype, precision, tiling)

    with torch.cuda.device_of(first):
        call = _Call([*tensors, *results], len(tensors))
        call.memory |= {Packed(pack): copy for pack, copy in packing.packed(program, tensors, dtype, precision).items()}
        for launch in launches:
            call.launch(launch, tiling)
            for scratch in launch.last_used:
                del call.memory[scratch]
        totals.add_up(call.totals, tiling.total_columns)


class _Call:
    def __init__(self, tensors: list[Any], operands: int) -> None:
        self.tensors, self.results, self.first = tensors, tensors[operands:], tensors[0]
        self.memory: dict[Argument, Tensor] = {}
        self.totals: list[totals.Total] = []

    def launch(self, launch: Launch, tiling: Tiling) -> None:
        batch, _, height, width = self.first.shape
        divisions, ends = {}, [0]
        for task, *others in launch.families:
            division = divisions[task] = task.divide(height, width)
            ends.append(ends[-1] + batch * division.parts * task.blocks * (1 + len(others)))
        arguments = [self._argument(argument, divisions[task]) for argument, task in launch.arguments]
        launch.kernel[(ends[-1],)](*ends[1:], *arguments, **OPTIONS, num_warps=tiling.warps)

    def _argument(self, argument: Argument, division: Division) -> Tensor | int:
        batch, _, height, width = self.first.shape
        match argument:
            case Count(name):
                return getattr(division, name)
            case Given(number):
                return self.tensors[number]
            case Stride(Given(number), axis):
                return self.tensors[number].stride(axis)
            case Places(pack):
                return packing.places(pack, self.tensors[pack.operand.index].stride()[1:], self.first.device)
            case Partial(value):
                (target,) = value.packs
                partial = self.first.new_empty((batch, division.parts, target.index.size), dtype=torch.float32)
                scale = 1 / (division.height * division.width) if value.mean else 1.0
                self.totals.append(totals.Total(value, partial, self.results[target.operand.index], scale))
                return partial
            case Scratch(value, layout) if argument not in self.memory:
                size = int(batch * height * width / 4**value.level) * cast(int, layout.pitch)
                self.memory[argument] = self.first.new_empty(size, dtype=layout.dtype)
        return self.memory[argument]
