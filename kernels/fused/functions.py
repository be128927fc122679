"""The device functions that generated kernels call. Tiles are float32, whatever the tensors hold."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ..keys import fix_keys

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
PACKED_AT_ONCE = tl.constexpr(1024)


@triton.jit
def normal_tail(t):
    """The normal distribution's tail beyond t ≥ 0: 2 to the power of a polynomial that falls without bound."""
    power = ((-0.0004957318305969238 * t + 0.007253098767250776) * t - 0.05228135362267494) * t - 0.4594598710536957
    return tl.exp2((power * t - 1.1510469913482666) * t - 1.0)


@triton.jit
def gelu(x):
    """The exact form, within 6e-7."""
    return tl.maximum(x, 0.0) - tl.abs(x) * normal_tail(tl.abs(x))


@triton.jit
def gelu_slope(x):
    t = tl.abs(x)
    below_zero = normal_tail(t) - t * tl.exp2(t * t * -0.7213475204444817 - 1.3257480647361592)
    return tl.where(x > 0, 1 - below_zero, below_zero)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def tanh(x):
    """Near zero the quotient would cancel, so there it is the series."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 2 * sigmoid(2 * x) - 1)


@triton.jit
def hard_sigmoid(x):
    ramp = x * (1 / 6) + 0.5
    return tl.where(ramp < 0, 0.0, tl.where(ramp > 1, 1.0, ramp))  # unlike a minimum, this keeps NaN


@triton.jit
def from_bfloat16(x):
    """Two at a time, which takes half of the instructions."""
    if IS_INTERPRETED:
        return x.to(tl.float32)
    else:
        return tl.inline_asm_elementwise(
            "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", "=&r,=r,r", [x], tl.float32, True, 2
        )


@triton.jit
def for_tf32(x):
    """The tensor cores cut the low bits off, which would shrink every product by 0.07%, so this rounds first."""
    if IS_INTERPRETED:
        rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        return tl.where(x == x, rounded, x)
    elif cuda_capability_geq(9):
        return tl.inline_asm_elementwise("cvt.rn.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def finished(x):
    """x. Without this, Triton would rearrange all that x is made from for the tensor cores, rather than x itself."""
    if IS_INTERPRETED:
        return x
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, False, 1)


@triton.jit
def pack(weight, is_matrix, places, vectors, matrices, rounds):
    lanes = tl.program_id(0) * PACKED_AT_ONCE + tl.arange(0, PACKED_AT_ONCE)
    place = tl.load(places + lanes)
    elements = tl.load(weight + place, place >= 0, 0.0).to(tl.float32)
    if is_matrix:
        tl.store(matrices + lanes, tl.where(rounds == 1, for_tf32(elements), elements))
    else:
        tl.store(vectors + lanes, elements)


@triton.jit
def add_up(partial, rows, size, first, places, result, scale, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Adds ``rows`` of partial sums in a fixed order, and puts the columns from ``first`` on in their places."""
    size = size // 4 * 4  # it is a multiple already, which this tells the compiler
    columns, down = first // COLUMNS * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, ROWS)[:, None]
    place = tl.load(places + columns, columns < size, -1)
    lanes = partial + (down * size + columns[None, :])
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, rows, ROWS):
        total += tl.load(lanes, (down < rows - start) & (columns[None, :] < size), 0.0)
        lanes += ROWS * size
    tl.store(result + place, tl.sum(total, 0) * scale, place >= 0)


fix_keys(globals())
