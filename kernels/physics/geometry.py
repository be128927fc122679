"""Which element of a cube lands on which detector pixel, as in csrc/physics/geometry.h.

A program has a tile of bands × columns in one row. A view is a tensor with its strides for the sample, band, row,
column and shift, and is addressed by detector pixel.
"""

# mypy: allow-untyped-defs

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..keys import fix_keys
from ..options import OPTIONS

COLUMNS = tl.constexpr(64)
# These two are explained in cassi_fast/ops/physics/definitions.py.
DARK = tl.constexpr(1e-30)
SINGULAR = tl.constexpr(1e-10)


@triton.jit
def tile(rows, cols):
    """This program's sample, row and (1, COLUMNS) columns."""
    tiles = tl.cdiv(cols, COLUMNS)
    line = (tl.program_id(0) // tiles).to(tl.int64)
    return line // rows, line % rows, (tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]


@triton.jit
def offsets_of(optics, first_band, BANDS: tl.constexpr):
    """(BANDS, 1) bands, whether each exists, and the whole and fractional parts of their offsets."""
    bands, _, first, step = optics[:4]
    band = (first_band + tl.arange(0, BANDS))[:, None]
    exists = band < bands
    if len(optics) == 4:
        whole, fraction = first + band * step, tl.zeros((BANDS, 1), tl.float32)
    else:
        whole, fraction = tl.load(optics[4] + band, exists, 0), tl.load(optics[5] + band, exists, 0.0)
    return band, exists, whole, fraction


@triton.jit
def lit(optics, row, col, shift, VERTICAL: tl.constexpr):
    """Whether any of the scene falls on a detector pixel once it is moved by ``shift``."""
    along = (row if VERTICAL else col) - shift
    return (along >= 0) & (along < optics[1])


@triton.jit
def moved(row, col, shift, VERTICAL: tl.constexpr):
    if VERTICAL:
        row = row + shift
    else:
        col = col + shift
    return row, col


@triton.jit
def at(view, sample, band, row, col, shift):
    planes = view[0] + sample * view[1] + tl.cast(band, tl.int64) * view[2] - tl.cast(shift, tl.int64) * view[5]
    return planes + row * view[3] + tl.cast(col, tl.int64) * view[4]


@triton.jit
def load(view, sample, band, row, col, shift, valid):
    return tl.load(at(view, sample, band, row, col, shift), valid, 0.0).to(tl.float32)


@triton.jit
def weight(fraction, TAP: tl.constexpr, POWER: tl.constexpr):
    share = fraction if TAP else 1 - fraction
    return share * share if POWER == 2 else share


@triton.jit
def penalty_of(values, constant, sample):
    if values is not None:
        constant += tl.load(values[0] + sample * values[1])
    return constant


@triton.jit
def write_offsets_kernel(wholes, fractions, WHOLES: tl.constexpr, FRACTIONS: tl.constexpr):
    for band in tl.static_range(len(WHOLES)):
        tl.store(wholes + band, WHOLES[band])
        tl.store(fractions + band, FRACTIONS[band])


class Call:
    """The geometry of one call. ``detector`` has the detector's size in its last two axes."""

    def __init__(self, detector: Tensor, offsets: Sequence[float], vertical: bool) -> None:
        self.size, self.offsets, self.vertical = detector.shape[-2:], offsets, vertical
        self.taps = 2 if any(offset % 1 for offset in offsets) else 1

    def view(self, tensor: Tensor | None) -> tuple[Any, ...] | None:
        if tensor is None:
            return None
        (*leading, row, col), shape = tensor.stride(), tensor.shape
        sample = 0 if shape[0] == 1 else leading[0]
        band = 0 if len(shape) == 3 or shape[1] == 1 else leading[1]
        return tensor, sample, band, row, col, 0 if shape[-2:] == self.size else row if self.vertical else col

    def launch(self, kernel: Any, out: Tensor, *arguments: Any, **constants: Any) -> None:
        """Runs a program for each tile of ``out``, with the optics and its size before the other arguments."""
        rows, cols = out.shape[-2:]
        if out.numel():
            with torch.cuda.device_of(out):
                kernel[(len(out) * rows * triton.cdiv(cols, COLUMNS.value),)](
                    self._optics(out),
                    rows,
                    cols,
                    *arguments,
                    **constants,
                    **OPTIONS,
                    VERTICAL=self.vertical,
                    BANDS=min(32, triton.next_power_of_2(len(self.offsets))),
                )

    def _optics(self, like: Tensor) -> tuple[Any, ...]:
        """The number of bands, the scene's length, the first offset and the step, then any table that replaces them."""
        offsets = self.offsets
        wholes = tuple(map(int, offsets))
        step = wholes[1] - wholes[0] if len(wholes) > 1 else 0
        optics = len(wholes), self.size[0 if self.vertical else 1] - math.ceil(max(offsets)), wholes[0], step
        if all(offset == wholes[0] + band * step for band, offset in enumerate(offsets)):
            return optics
        # A kernel writes the table, since a copy from the host would make the host wait.
        table = like.new_empty(len(wholes), dtype=torch.int32), like.new_empty(len(wholes), dtype=torch.float32)
        write_offsets_kernel[(1,)](*table, wholes, tuple(offset % 1.0 for offset in offsets), num_warps=1)
        return *optics, *table


fix_keys(globals())
