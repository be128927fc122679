"""The pseudo-inverse of a tridiagonal ΦΦᵀ + penalty, by the method of csrc/physics/tridiagonal.h."""

# mypy: allow-untyped-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..keys import fix_keys
from ..options import OPTIONS
from .geometry import COLUMNS, DARK, SINGULAR, Call, at, lit, load, offsets_of, penalty_of, tile, weight

LINES = tl.constexpr(32)  # one for each thread of a warp, so that no thread reads what another wrote


@triton.jit
def gram_kernel(optics, rows, cols, diagonals, besides, mask, VERTICAL: tl.constexpr, BANDS: tl.constexpr):
    sample, row, col = tile(rows, cols)
    diagonal, beside = tl.zeros((1, COLUMNS), tl.float64), tl.zeros((1, COLUMNS), tl.float64)
    first_band = 0
    while first_band < optics[0]:
        band, exists, whole, fraction = offsets_of(optics, first_band, BANDS)
        for tap in tl.static_range(2):
            valid = exists & (col < cols) & lit(optics, row, col, whole + tap, VERTICAL)
            value = load(mask, sample, band, row, col, whole + tap, valid).to(tl.float64)
            light = value * weight(fraction, tap, 1).to(tl.float64)
            diagonal += tl.sum(light * light, 0, keep_dims=True)
            if tap == 0:
                beside += tl.sum(light * value * fraction.to(tl.float64), 0, keep_dims=True)
        first_band += BANDS
    tl.store(at(diagonals, sample, 0, row, col, 0), diagonal, col < cols)
    tl.store(at(besides, sample, 0, row, col, 0), beside, col < cols)


@triton.jit
def along(view, sample, line, k):
    return at(view, sample, 0, line, k, 0)


@triton.jit(do_not_specialize=["length"])
def solve_kernel(lines, length, dual, diagonals, besides, inverses, solution, penalty, constant):
    """The views have the lines as their rows."""
    groups = tl.cdiv(lines, LINES)
    sample = (tl.program_id(0) // groups).to(tl.int64)
    line = (tl.program_id(0) % groups * LINES + tl.arange(0, LINES)).to(tl.int64)
    exists = line < lines
    shift = tl.cast(penalty_of(penalty, constant, sample), tl.float64)
    zero = tl.zeros((LINES,), tl.float64)

    damping, k = zero + DARK, 0
    while k < length:
        diagonal = tl.load(along(diagonals, sample, line, k), exists, 1.0) + shift
        damping = tl.maximum(damping, tl.abs(diagonal) * SINGULAR)
        k += 1

    # First u = (A + δ)⁻¹ b, then (A + δ)⁻¹ (b − δu).
    for again in tl.static_range(2):
        carried, fill, k = zero, zero, 0
        while k < length:
            rhs = tl.load(along(dual, sample, line, k), exists, 0.0).to(tl.float64)
            beside = tl.load(along(besides, sample, line, k), exists, 0.0)
            if again:
                inverse = tl.load(along(inverses, sample, line, k), exists, 0.0)
                rhs -= damping * tl.load(along(solution, sample, line, k), exists, 0.0)
            else:
                inverse = 1 / (tl.load(along(diagonals, sample, line, k), exists, 1.0) + shift + damping - fill)
                tl.store(along(inverses, sample, line, k), inverse, exists)
                fill = beside * beside * inverse
            value = (rhs - carried) * inverse
            tl.store(along(solution, sample, line, k), value, exists)
            carried = beside * value
            k += 1
        following = zero
        while k > 0:
            k -= 1
            ratio = tl.load(along(besides, sample, line, k), exists, 0.0)
            ratio *= tl.load(along(inverses, sample, line, k), exists, 0.0)
            following = tl.load(along(solution, sample, line, k), exists, 0.0) - ratio * following
            if again:
                dark = tl.abs(tl.load(along(diagonals, sample, line, k), exists, 1.0) + shift) < DARK
                tl.store(along(dual, sample, line, k), tl.where(dark, 0.0, following), exists)
            else:
                tl.store(along(solution, sample, line, k), following, exists)


def solve(
    dual: Tensor,
    mask: Tensor,
    scratch: Tensor,
    penalty: Tensor | None,
    constant: float,
    offsets: Sequence[float],
    vertical: bool,
    _: int,
) -> None:
    if not dual.numel():
        return
    call = Call(dual, offsets, vertical)
    by_line = dual.mT if vertical else dual
    batch, lines, length = by_line.shape
    # Neighbouring lines are neighbours in memory.
    planes = scratch.view(torch.float64).view(-1, length, lines).mT.split([len(mask), len(mask), batch, batch])
    gram = [plane.mT if vertical else plane for plane in planes[:2]]
    call.launch(gram_kernel, gram[0], *map(call.view, (*gram, mask)))
    with torch.cuda.device_of(dual):
        solve_kernel[(batch * triton.cdiv(lines, LINES.value),)](
            lines, length, *map(call.view, (by_line, *planes, penalty)), constant, num_warps=1, **OPTIONS
        )


fix_keys(globals())
