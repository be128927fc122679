"""Chambolle's total-variation denoising of each plane, all steps in one launch.

Each warp takes 32 columns of one plane and walks down the rows, with step s one row above step s − 1. The dual variable
never leaves the registers: vertical neighbours are carried by the loop, and horizontal ones are warp shuffles.
"""

# mypy: disable-error-code="assignment, var-annotated, no-untyped-def"

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .options import OPTIONS

COLUMNS = 32
PLANES = 4  # one warp each
ROWS = 32


@triton.jit
def total_variation_kernel(
    planes,
    weights,
    out,
    count,
    height,
    width,
    SIZES: tl.constexpr,
    PLANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    # A false edge disturbs one more row and column with each step, so tiles overlap by that much.
    STEPS: tl.constexpr = len(SIZES)
    lane = tl.broadcast_to(tl.arange(0, COLUMNS)[None, :], (PLANES, COLUMNS))
    column = tl.program_id(0) * (COLUMNS - 2 * STEPS) - STEPS + lane
    first = tl.program_id(1) * ROWS
    plane = tl.program_id(2) * PLANES + tl.arange(0, PLANES)[:, None]
    start = plane.to(tl.int64) * height * width + column
    inside = (plane < count) & (column >= 0) & (column < width)
    kept = inside & (lane >= STEPS) & (lane < COLUMNS - STEPS)
    has_right = inside & (column < width - 1)
    right_lane, left_lane = (lane + 1) % COLUMNS, (lane + COLUMNS - 1) % COLUMNS
    softness = 1 / tl.load(weights + plane, plane < count, 1.0)

    # For each step: the input, result and dual of the row that waits for it, and the new dual of the row above.
    zero = tl.zeros((PLANES, COLUMNS), tl.float32)
    waiting = ()
    for _ in tl.static_range(STEPS):
        waiting += ((zero, zero, zero, zero, zero),)

    top = first - STEPS
    ahead = tl.load(planes + start + top.to(tl.int64) * width, inside & (top >= 0), 0.0)
    for offset in range(ROWS + 2 * STEPS):
        newest = top + offset
        arriving = (ahead, ahead, zero, zero)
        # The next row is fetched while this one is worked on.
        exists = (newest + 1 >= 0) & (newest + 1 < height)
        ahead = tl.load(planes + start + (newest + 1).to(tl.int64) * width, inside & exists, 0.0)
        still_waiting = ()
        for step in tl.static_range(STEPS):
            given, result, across, down, down_above = waiting[step]
            row = newest - 1 - step
            to_right = tl.where(has_right, tl.gather(result, right_lane, 1) - result, 0.0)
            to_below = tl.where((row >= 0) & (row < height - 1), arriving[1] - result, 0.0)
            damping = 1 / (1 + SIZES[step] * softness * tl.sqrt(to_right * to_right + to_below * to_below))
            across = (across + SIZES[step] * to_right) * damping
            down = (down + SIZES[step] * to_below) * damping
            result = given + (across - tl.gather(across, left_lane, 1)) + (down - down_above)
            still_waiting += ((arriving[0], arriving[1], arriving[2], arriving[3], down),)
            arriving = (given, result, across, down)
        waiting = still_waiting
        done = newest - STEPS
        tl.store(out + start + done.to(tl.int64) * width, arriving[1], kept & (done >= first) & (done < height))


def total_variation(planes: Tensor, weights: Tensor, step_sizes: Sequence[float], out: Tensor) -> None:
    count, height, width = planes.shape
    grid = triton.cdiv(width, COLUMNS - 2 * len(step_sizes)), triton.cdiv(height, ROWS), triton.cdiv(count, PLANES)
    with torch.cuda.device_of(planes):
        total_variation_kernel[grid](
            planes,
            weights,
            out,
            count,
            height,
            width,
            tuple(step_sizes),
            PLANES,
            ROWS,
            COLUMNS,
            num_warps=PLANES,
            **OPTIONS,
        )
