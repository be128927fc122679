"""Φ and Φᵀ of a camera with optics. cassi_fast/ops/physics/stencil.py describes the table."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from ..keys import fix_keys
from .geometry import COLUMNS, Call, at, load, offsets_of, tile


@triton.jit
def taps_of(table, height, width, band, exists):
    """Each band's top and left, and the addresses of its weights down and to the right."""
    row = table + band * (2 + height + width)
    top, left = tl.load(row, exists, 0.0), tl.load(row + 1, exists, 0.0)
    return top.to(tl.int32), left.to(tl.int32), row + 2, row + 2 + height


@triton.jit
def filtered(view, mask, size, sample, band, row, col, valid, taps, height, width, SIGN: tl.constexpr):
    """Σ down[i] right[j] view ⊙ mask at (row, col) + SIGN (top + i, left + j), where that is within ``size``."""
    top, left, down, right = taps
    total = tl.zeros(valid.shape, tl.float32)
    exists = tl.max(valid.to(tl.int32), 1, keep_dims=True) > 0
    i = 0
    while i < height:
        at_row, share = row + SIGN * (top + i), tl.load(down + i, exists, 0.0)
        j = 0
        while j < width:
            at_col = col + SIGN * (left + j)
            inside = valid & (at_row >= 0) & (at_row < size[0]) & (at_col >= 0) & (at_col < size[1])
            value = load(view, sample, band, at_row, at_col, 0, inside)
            if mask is not None:
                value *= load(mask, sample, band, at_row, at_col, 0, inside)
            total += share * tl.load(right + j, exists, 0.0) * value
            j += 1
        i += 1
    return total


@triton.jit
def scatter_kernel(
    optics, rows, cols, out, cube, mask, scene, table, height, width, VERTICAL: tl.constexpr, BANDS: tl.constexpr
):
    sample, row, col = tile(rows, cols)
    total = tl.zeros((BANDS, COLUMNS), tl.float32)
    first_band = 0
    while first_band < optics[0]:
        band, exists, _, _ = offsets_of(optics, first_band, BANDS)
        taps = taps_of(table, height, width, band, exists)
        total += filtered(cube, mask, scene, sample, band, row, col, exists & (col < cols), taps, height, width, -1)
        first_band += BANDS
    tl.store(at(out, sample, 0, row, col, 0), tl.sum(total, 0, keep_dims=True), col < cols)


def scatter(out: Tensor, cube: Tensor, mask: Tensor | None, table: Tensor, height: int, _: int) -> None:
    call, taps = Call(out, [0] * len(table), False), (table, height, table.shape[1] - 2 - height)
    call.launch(scatter_kernel, out, *map(call.view, (out, cube, mask)), tuple(cube.shape[2:]), *taps)


@triton.jit
def gather_kernel(
    optics, rows, cols, out, cube, image, base, detector, samples, table, height, width,
    SUM_BANDS: tl.constexpr, VERTICAL: tl.constexpr, BANDS: tl.constexpr,
):  # fmt: skip
    out_sample, row, col = tile(rows, cols)
    total = tl.zeros((BANDS, COLUMNS), tl.float32)
    first_band = 0
    while first_band < optics[0]:
        band, exists, _, _ = offsets_of(optics, first_band, BANDS)
        taps, inside = taps_of(table, height, width, band, exists), exists & (col < cols)
        sample = out_sample
        while sample < out_sample + samples:
            term = filtered(image, None, detector, sample, 0, row, col, inside, taps, height, width, 1)
            if cube is not None:
                term *= load(cube, sample, band, row, col, 0, inside)
            total += term
            sample += 1
        if not SUM_BANDS:
            if base is not None:
                total += load(base, out_sample, band, row, col, 0, inside)
            tl.store(at(out, out_sample, band, row, col, 0), total, inside)
            total = tl.zeros((BANDS, COLUMNS), tl.float32)
        first_band += BANDS
    if SUM_BANDS:
        tl.static_assert(base is None)
        tl.store(at(out, out_sample, 0, row, col, 0), tl.sum(total, 0, keep_dims=True), col < cols)


def gather(
    out: Tensor, cube: Tensor | None, image: Tensor, base: Tensor | None, table: Tensor, height: int, _: int
) -> None:
    call, taps = Call(out, [0] * len(table), False), (table, height, table.shape[1] - 2 - height)
    views, samples = map(call.view, (out, cube, image, base)), len(image) if len(out) == 1 else 1
    call.launch(gather_kernel, out, *views, tuple(image.shape[1:]), samples, *taps, SUM_BANDS=out.shape[1] < len(table))


fix_keys(globals())
