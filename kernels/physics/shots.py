"""The GAP projection onto several shots. cassi_fast/ops/physics/shots.py explains the solution of its blocks.

A program has the shots of a tile of columns in float64: vectors are (SHOTS, COLUMNS), and blocks are square.
"""

# mypy: allow-untyped-defs

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..keys import fix_keys
from .geometry import COLUMNS, DARK, SINGULAR, Call, at, lit, load, offsets_of, penalty_of, tile

PROJECTIONS = tl.constexpr(3)


@triton.jit
def one_view(masks, shot):
    """The masks' views as one, with a row for each shot."""
    none = tl.zeros_like(shot).to(tl.int64)
    data, sample, band, row, col, shift = masks[0][0] + none, none, none, none, none, none
    for index in tl.static_range(len(masks)):
        own, view = shot == index, masks[index]
        data, sample, band = tl.where(own, view[0], data), tl.where(own, view[1], sample), tl.where(own, view[2], band)
        row, col, shift = tl.where(own, view[3], row), tl.where(own, view[4], col), tl.where(own, view[5], shift)
    return data, sample, band, row, col, shift


@triton.jit
def entry(vector, shot, index):
    return tl.sum(tl.where(shot == index, vector, 0.0), 0, keep_dims=True)


@triton.jit
def pivot_row(block, shot, index):
    """A row of the block beyond the diagonal, and its entry on it."""
    row = tl.sum(tl.where(shot[:, :, None] == index, block, 0.0), 0)
    return tl.where(shot > index, row, 0.0), entry(row, shot, index)


@triton.jit
def solved(upper, x, shot, shots):
    index = 0
    while index < shots:
        beyond, pivot = pivot_row(upper, shot, index)
        x -= beyond / pivot * entry(x, shot, index)
        index += 1
    while index > 0:
        index -= 1
        beyond, pivot = pivot_row(upper, shot, index)
        x = tl.where(shot == index, (x - tl.sum(beyond * x, 0, keep_dims=True)) / pivot, x)
    return x


@triton.jit
def least_squares(block, x, penalty, shot, shots):
    on_diagonal = shot[:, :, None] == shot[None, :, :]
    diagonal = tl.sum(tl.where(on_diagonal, block, 0.0), 0) + penalty
    damping = tl.maximum(tl.max(tl.abs(diagonal), 0, keep_dims=True) * SINGULAR, DARK)
    block = tl.where(on_diagonal, (diagonal + damping)[None, :, :], block)
    index = 0
    while index < shots:
        beyond, pivot = pivot_row(block, shot, index)
        block -= (beyond / pivot)[:, None, :] * beyond[None, :, :]
        index += 1
    index = 0
    while index <= PROJECTIONS:
        x += tl.where(index < PROJECTIONS, -1, PROJECTIONS + 1) * damping * solved(block, x, shot, shots)
        index += 1
    return tl.where(tl.abs(diagonal) < DARK, 0.0, solved(block, x, shot, shots))


@triton.jit
def read_band(optics, cube, mask, sample, band, row, col, inside, present, VERTICAL: tl.constexpr):
    """The band's shift, where it is lit, its values, and each shot's mask."""
    _, _, shift, _ = offsets_of(optics, band, 1)
    window = inside & lit(optics, row, col, shift, VERTICAL)
    weights = load(mask, sample, band, row, col, shift, window & present)
    return shift, window, load(cube, sample, band, row, col, shift, window).to(tl.float64), weights.to(tl.float64)


@triton.jit
def project_shots_kernel(
    optics, rows, cols, out, dual, cube, image, masks, penalty, constant,
    SHOTS: tl.constexpr, VERTICAL: tl.constexpr, BANDS: tl.constexpr,
):  # fmt: skip
    sample, row, col = tile(rows, cols)
    shot = tl.arange(0, SHOTS)[:, None]
    mask, inside, present = one_view(masks, shot), col < cols, shot < len(masks)
    block, x = tl.zeros((SHOTS, SHOTS, COLUMNS), tl.float64), tl.zeros((SHOTS, COLUMNS), tl.float64)
    band = 0
    while band < optics[0]:
        _, _, values, weights = read_band(optics, cube, mask, sample, band, row, col, inside, present, VERTICAL)
        x += weights * values
        block += weights[:, None, :] * weights[None, :, :]
        band += 1

    if image is not None:
        x = load(image, sample, shot, row, col, 0, inside & present) - x
    x = least_squares(block, x, penalty_of(penalty, constant, sample), shot, len(masks))
    tl.store(at(dual, sample, shot, row, col, 0), x.to(tl.float32), inside & present)
    if image is None:
        x = -x

    band = 0
    while band < optics[0]:
        shift, window, values, weights = read_band(
            optics, cube, mask, sample, band, row, col, inside, present, VERTICAL
        )
        result = values + tl.sum(weights * x, 0, keep_dims=True)
        tl.store(at(out, sample, band, row, col, shift), result.to(tl.float32), window)
        band += 1


def project_shots(
    out: Tensor,
    dual: Tensor,
    cube: Tensor,
    image: Tensor | None,
    penalty: Tensor | None,
    constant: float,
    masks: Sequence[Tensor],
    offsets: Sequence[float],
    vertical: bool,
    _: int,
) -> None:
    call = Call(dual, offsets, vertical)
    views = *map(call.view, (out, dual, cube, image)), tuple(map(call.view, masks)), call.view(penalty)
    call.launch(project_shots_kernel, dual, *views, constant, SHOTS=triton.next_power_of_2(len(masks)))


fix_keys(globals())
