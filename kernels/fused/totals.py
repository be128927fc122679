"""Adds up the programs' partial sums in a fixed order, and puts each total in its place in a result."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .slots import SlotKernel, on_device
from .values import Op, Value

TALLER = 16  # a plain sum has a row for every tile, so a program takes that many times more rows and fewer columns


class Total(NamedTuple):
    value: Value
    partial: Tensor  # (batch, parts, size)
    result: Tensor
    scale: float


@functools.cache
def _kernel(columns: int) -> SlotKernel:
    call = "    add_up(partial, rows, size, first, places + start, result + sample * result_size, scale, {}, {})"
    return SlotKernel(
        "add_up_sums",
        16,
        shared=("places",),
        fields=("partial", "rows", "result", "scale"),
        columns=("first", "size", "start", "result_size", "is_tall"),
        body=(
            "sample = tl.program_id(1).to(tl.int64)",
            "partial = tl.multiple_of(partial + sample * rows * size, 16)",
            "if is_tall:",
            call.format(32 * TALLER, columns // TALLER),
            "else:",
            call.format(32, columns),
        ),
    )


@functools.cache
def _tables(sums: tuple[Value, ...], columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    rows, start = [], 0
    for slot, value in enumerate(sums):
        (target,), is_tall = value.packs, value.op is Op.SUM
        firsts = range(0, target.index.size, columns // TALLER if is_tall else columns)
        rows += [(slot, first, target.index.size, start, math.prod(target.operand.shape), is_tall) for first in firsts]
        start += target.index.size
    return on_device(rows, device), on_device(np.concatenate([value.packs[0].index.ravel() for value in sums]), device)


def add_up(totals: Iterable[Total], columns: int) -> None:
    def kind(total: Total) -> tuple[torch.dtype, int]:
        return total.result.dtype, len(total.partial) if total.value.packs[0].operand.per_sample else 1

    kernel = _kernel(columns)
    for batch in kernel.batches(totals, kind):
        _, samples = kind(batch[0])
        table, places = _tables(tuple(total.value for total in batch), columns, batch[0].result.device)
        slots = [(partial, partial.shape[:2].numel() // samples, result, scale) for _, partial, result, scale in batch]
        kernel.launch(table, samples, [places], slots)
