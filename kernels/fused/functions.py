"""The device functions that generated kernels call. Tiles are float32, whatever the tensors hold."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

FAN_IN = tl.constexpr(16)
STRIP = tl.constexpr(512)


@triton.jit
def gelu(x):
    return x * (0.5 + 0.5 * tl.erf(x * 0.7071067811865476))


@triton.jit
def gelu_slope(x):
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476) + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)


@triton.jit
def hard_sigmoid(x):
    ramp = x * (1 / 6) + 0.5
    return tl.where(ramp < 0, 0.0, tl.where(ramp > 1, 1.0, ramp))  # unlike a minimum, this keeps NaN


@triton.jit
def rounded_to_tf32(x):
    # The tensor cores would cut the low bits off, and so shrink every product by about 0.07%.
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def product(a, b, total, PRECISION: tl.constexpr):
    """total + a @ b."""
    if PRECISION == "float16":
        total = tl.dot(a.to(tl.float16), b.to(tl.float16), total)
    elif PRECISION == "bfloat16":
        total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    elif PRECISION == "tf32":
        total = tl.dot(rounded_to_tf32(a), rounded_to_tf32(b), total, input_precision="tf32")
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def add_up(rows, arrivals, row, count, SIZE: tl.constexpr):
    """Called by each of ``count`` programs once it has stored its ``row`` of partial sums.

    The last of every `FAN_IN` programs to arrive adds their rows and goes on to the next round, so nobody waits and the
    order of the additions is fixed. It returns true in the one program that leaves the total in the first row.
    ``arrivals`` holds ``count`` zeros.
    """
    members = tl.arange(0, FAN_IN)[:, None]
    is_last = row >= 0
    spacing = count * 0 + 1
    while is_last & (spacing < count):
        first = row - row % (spacing * FAN_IN)
        size = tl.minimum((count - first + spacing - 1) // spacing, FAN_IN)
        if size > 1:
            tl.debug_barrier()  # every thread's stores come before the arrival
            is_last = tl.atomic_add(arrivals + first + spacing, 1, sem="acq_rel", scope="gpu") == size - 1
            tl.debug_barrier()
            if is_last:
                for start in range(0, SIZE, STRIP):
                    columns = start + tl.arange(0, STRIP)[None, :]
                    sums = rows + first.to(tl.int64) * SIZE + columns
                    others = sums + (members * spacing).to(tl.int64) * SIZE
                    parts = tl.load(others, (members < size) & (columns < SIZE), 0.0, cache_modifier=".cg")
                    tl.store(sums, tl.sum(parts, 0, keep_dims=True), columns < SIZE)
        spacing *= FAN_IN
    tl.debug_barrier()
    return is_last


@triton.jit
def copy_total(result, total, scale, SIZE: tl.constexpr):
    for start in range(0, SIZE, STRIP):
        index = start + tl.arange(0, STRIP)
        tl.store(result + index, scale * tl.load(total + index, index < SIZE, cache_modifier=".cg"), index < SIZE)
