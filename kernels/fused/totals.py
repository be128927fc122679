"""Adds up the programs' partial sums in a fixed order, and puts each total in its place in a result."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .functions import TALL_COLUMNS, WIDE_COLUMNS
from .slots import batches, filled, on_device, slot_kernel
from .tiling import OPTIONS
from .values import Op, Value

MOST_SUMS = 24  # in one launch

_COLUMNS = "first", "size", "start", "result_size", "is_tall"
_BODY = (
    "sample = tl.program_id(1).to(tl.int64)",
    "partial += sample * rows * size // 4 * 4",
    "partial = tl.multiple_of(partial, 16)",
    "if is_tall:",
    "    add_up(partial, rows, size, first, places + start, result + sample * result_size, scale, TALL_COLUMNS)",
    "else:",
    "    add_up(partial, rows, size, first, places + start, result + sample * result_size, scale, WIDE_COLUMNS)",
)


class Total(NamedTuple):
    value: Value
    partial: Tensor  # (batch, parts, size)
    result: Tensor
    scale: float


@functools.cache
def _tables(sums: tuple[Value, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    rows, start = [], 0
    for slot, value in enumerate(sums):
        (target,), is_tall = value.packs, value.op is Op.SUM  # that one has a row for every tile
        size, columns = target.index.size, (TALL_COLUMNS if is_tall else WIDE_COLUMNS).value
        rows += [
            (slot, first, size, start, math.prod(target.operand.shape), is_tall) for first in range(0, size, columns)
        ]
        start += size
    return on_device(rows, device), on_device(np.concatenate([value.packs[0].index.ravel() for value in sums]), device)


def add_up(totals: Iterable[Total]) -> None:
    def kind(total: Total) -> tuple[torch.dtype, int]:
        return total.result.dtype, len(total.partial) if total.value.packs[0].operand.per_sample else 1

    for batch in batches(totals, kind, MOST_SUMS):
        (_, samples), device = kind(batch[0]), batch[0].result.device
        rows, places = _tables(tuple(total.value for total in batch), device)
        slots = [(t.partial, t.partial.shape[:2].numel() // samples, t.result, t.scale) for t in batch]
        count, fields = filled(slots, MOST_SUMS)
        kernel = slot_kernel("add_up_sums", ("places",), ("partial", "rows", "result", "scale"), count, _COLUMNS, _BODY)
        kernel[len(rows), samples](rows, places, *fields, **OPTIONS)
