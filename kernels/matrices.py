"""Tiles of small matrices, and several products of such matrices in one launch. Sums are in full float32."""

# mypy: allow-untyped-defs

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .keys import fix_keys
from .options import OPTIONS

SIDE = tl.constexpr(32)


@triton.jit
def load_tile(matrix, rows, columns, row_count, column_count, row_stride, column_stride):
    """float32, and zero outside the matrix."""
    inside = (rows[:, None] < row_count) & (columns[None, :] < column_count)
    return tl.load(matrix + rows[:, None] * row_stride + columns[None, :] * column_stride, inside, 0.0).to(tl.float32)


@triton.jit
def store_tile(matrix, rows, columns, row_count, column_count, row_stride, column_stride, tile):
    inside = (rows[:, None] < row_count) & (columns[None, :] < column_count)
    tl.store(matrix + rows[:, None] * row_stride + columns[None, :] * column_stride, tile, inside)


@triton.jit
def product_tile(a, b, rows, columns, sizes, a_strides, b_strides):
    """Those rows and columns of a @ b. ``sizes`` are a's rows, a's columns and b's columns."""
    total = tl.full((rows.shape[0], columns.shape[0]), 0.0, tl.float32)
    for start in range(0, sizes[1], SIDE):
        inner = start + tl.arange(0, SIDE)
        left = load_tile(a, rows, inner, sizes[0], sizes[1], a_strides[0], a_strides[1])
        right = load_tile(b, inner, columns, sizes[1], sizes[2], b_strides[0], b_strides[1])
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def products_kernel(tensors, strides, sizes, column_blocks):
    rows = tl.program_id(0) // column_blocks * SIDE + tl.arange(0, SIDE)
    columns = tl.program_id(0) % column_blocks * SIDE + tl.arange(0, SIDE)
    item = tl.program_id(1)
    for job in tl.static_range(len(tensors)):
        if (tl.program_id(2) == job) & (item < sizes[job][0]):
            _product(tensors[job], strides[job], sizes[job], item, rows, columns)


@triton.jit
def _product(tensors, strides, sizes, item, rows, columns):
    a, b = tensors[1] + item * strides[1][0], tensors[2] + item * strides[2][0]
    a_strides, b_strides = (strides[1][1], strides[1][2]), (strides[2][1], strides[2][2])
    total = product_tile(a, b, rows, columns, (sizes[1], sizes[2], sizes[3]), a_strides, b_strides)
    if len(tensors) == 4:
        addend = tensors[3] + item * strides[3][0]
        total += load_tile(addend, rows, columns, sizes[1], sizes[3], strides[3][1], strides[3][2])
    store_tile(
        tensors[0] + item * strides[0][0], rows, columns, sizes[1], sizes[3], strides[0][1], strides[0][2], total
    )


class Product(NamedTuple):
    """out = a @ b + addend, for stacks of matrices with any strides. A stack of one broadcasts."""

    out: Tensor
    a: Tensor
    b: Tensor
    addend: Tensor | None = None


def multiply(*jobs: Product) -> None:
    tensors = tuple(tuple(t.expand(len(job.out), -1, -1) for t in job if t is not None) for job in jobs)
    strides = tuple(tuple(tensor.stride() for tensor in job) for job in tensors)
    sizes = tuple((len(job.out), *job.a.shape[1:], job.b.shape[2]) for job in jobs)
    items, rows, _, columns = map(max, zip(*sizes, strict=True))
    row_blocks, column_blocks = (triton.cdiv(size, SIDE.value) for size in (rows, columns))
    products_kernel[row_blocks * column_blocks, items, len(jobs)](tensors, strides, sizes, column_blocks, **OPTIONS)


fix_keys(globals())
