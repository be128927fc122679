"""Householder's QR of each sample's few rows, and its gradient. One program holds a sample's matrix in registers."""

# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .keys import fix_keys
from .matrices import load_tile, store_tile
from .options import OPTIONS


@triton.jit
def _row(matrix, is_chosen):
    return tl.sum(tl.where(is_chosen, matrix, 0.0), 0)[None, :]


@triton.jit
def _products(matrix, row):
    return tl.sum(matrix * row, 1)[:, None]


@triton.jit
def orthonormal_kernel(
    given, out, COUNT: tl.constexpr, LENGTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows, columns, start = tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.program_id(0).to(tl.int64) * COUNT * LENGTH
    matrix = load_tile(given + start, rows, columns, COUNT, LENGTH, LENGTH, 1)
    for j in range(COUNT):  # each row in turn is replaced by the normal of its reflection, of length √2
        row = _row(matrix, rows[:, None] == j)
        head, tail = tl.sum(tl.where(columns[None, :] == j, row, 0.0)), tl.where(columns[None, :] > j, row, 0.0)
        squares = tl.sum(tail * tail)
        norm = tl.where(squares == 0, 1.0, tl.sqrt_rn(head * head + squares))
        normal = tl.where(columns[None, :] == j, tl.where(head < 0, head - norm, head + norm), tail)
        normal = tl.where(squares == 0, 0.0, normal) / tl.sqrt_rn(norm * (norm + tl.abs(head)))
        later = matrix - _products(matrix, normal) * normal
        matrix = tl.where(rows[:, None] > j, later, tl.where(rows[:, None] == j, normal, matrix))
    result = tl.where(rows[:, None] == columns[None, :], 1.0, 0.0)
    for done in range(COUNT):
        normal = _row(matrix, rows[:, None] == COUNT - 1 - done)
        result -= _products(result, normal) * normal
    store_tile(out + start, rows, columns, COUNT, LENGTH, LENGTH, 1, result)


@triton.jit
def orthonormal_backward_kernel(
    given, results, gradients, out, COUNT: tl.constexpr, LENGTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """For A = Rᵀ q it is R⁻¹ (g − S q), where S is the symmetric matrix with the lower triangle of g qᵀ."""
    rows, columns, start = tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.program_id(0).to(tl.int64) * COUNT * LENGTH
    matrix = load_tile(given + start, rows, columns, COUNT, LENGTH, LENGTH, 1)
    q = load_tile(results + start, rows, columns, COUNT, LENGTH, LENGTH, 1)
    gradient = load_tile(gradients + start, rows, columns, COUNT, LENGTH, LENGTH, 1)
    total = gradient
    for j in range(COUNT):
        own_q, own_gradient = _row(q, rows[:, None] == j), _row(gradient, rows[:, None] == j)
        total -= tl.where(rows[:, None] >= j, _products(gradient, own_q), _products(q, own_gradient)) * own_q
    for done in range(COUNT):
        j = COUNT - 1 - done
        of_r = _products(q, _row(matrix, rows[:, None] == j))
        solved = _row(total, rows[:, None] == j) / _row(of_r, rows[:, None] == j)
        total = tl.where(rows[:, None] < j, total - of_r * solved, tl.where(rows[:, None] == j, solved, total))
    store_tile(out + start, rows, columns, COUNT, LENGTH, LENGTH, 1, total)


def _options(rows: Tensor) -> dict[str, Any]:
    count, length = rows.shape[1:]
    height, width = triton.next_power_of_2(count), triton.next_power_of_2(length)
    warps = min(8, max(1, height * width // 512))
    return {"COUNT": count, "LENGTH": length, "ROWS": height, "COLUMNS": width, "num_warps": warps} | OPTIONS


def orthonormal_rows(rows: Tensor) -> tuple[Tensor, tuple[Tensor]]:
    out = rows.new_empty(rows.shape, dtype=torch.float32)
    orthonormal_kernel[(len(rows),)](rows.contiguous(), out, **_options(rows))
    return out.to(rows.dtype), (out,)


def orthonormal_rows_backward(rows: Tensor, results: Tensor, gradient: Tensor) -> tuple[Tensor]:
    out = rows.new_empty(rows.shape)
    orthonormal_backward_kernel[(len(rows),)](rows.contiguous(), results, gradient.contiguous(), out, **_options(rows))
    return (out,)


fix_keys(globals())
