"""Φ, its transposes, the roll and the GAP projection."""

# mypy: allow-untyped-defs

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..keys import fix_keys
from .geometry import COLUMNS, DARK, Call, at, lit, load, moved, offsets_of, penalty_of, tile, weight


@triton.jit
def measure_kernel(
    optics, rows, cols, out, cube, mask,
    TAPS: tl.constexpr, POWER: tl.constexpr, VERTICAL: tl.constexpr, BANDS: tl.constexpr,
):  # fmt: skip
    sample, row, col = tile(rows, cols)
    total = tl.zeros((BANDS, COLUMNS), tl.float32)
    first_band = 0
    while first_band < optics[0]:
        band, exists, whole, fraction = offsets_of(optics, first_band, BANDS)
        for tap in tl.static_range(TAPS):
            shift = whole + tap
            valid = exists & (col < cols) & lit(optics, row, col, shift, VERTICAL) & ((fraction > 0) | (tap == 0))
            light = load(cube, sample, band, row, col, shift, valid) * load(mask, sample, band, row, col, shift, valid)
            total += weight(fraction, tap, POWER) * light
        first_band += BANDS
    tl.store(at(out, sample, 0, row, col, 0), tl.sum(total, 0, keep_dims=True), col < cols)


def measure(
    out: Tensor, cube: Tensor, mask: Tensor, power: int, offsets: Sequence[float], vertical: bool, _: int
) -> None:
    call = Call(out, offsets, vertical)
    call.launch(measure_kernel, out, *map(call.view, (out, cube, mask)), TAPS=call.taps, POWER=power)


@triton.jit
def gather(image, sample, row, col, fraction, valid, TAPS: tl.constexpr, POWER: tl.constexpr, VERTICAL: tl.constexpr):
    """Sᵀimage, with its first tap at (row, col)."""
    col, _ = tl.broadcast(col, valid)
    total = load(image, sample, 0, row, col, 0, valid)
    if TAPS == 2:
        row, col = moved(row, col, 1, VERTICAL)
        far = load(image, sample, 0, row, col, 0, valid & (fraction > 0))
        total = weight(fraction, 0, POWER) * total + weight(fraction, 1, POWER) * far
    return total


@triton.jit
def spread_kernel(
    optics, rows, cols, out, cube, image, base, other_cube, other_image, mask, samples,
    SHEARED: tl.constexpr, SUM_BANDS: tl.constexpr, TAPS: tl.constexpr, POWER: tl.constexpr, VERTICAL: tl.constexpr,
    BANDS: tl.constexpr,
):  # fmt: skip
    out_sample, own_row, own_col = tile(rows, cols)
    total = tl.zeros((BANDS, COLUMNS), tl.float32)
    first_band = 0
    while first_band < optics[0]:
        band, exists, shift, fraction = offsets_of(optics, first_band, BANDS)
        row, col = moved(own_row, own_col, 0 if SHEARED else shift, VERTICAL)
        inside = exists & (own_col < cols)
        valid = inside & lit(optics, row, col, shift, VERTICAL)
        sample = out_sample
        while sample < out_sample + samples:
            term = load(cube, sample, band, row, col, shift, valid)
            if image is not None:
                gathered = gather(image, sample, row, col, fraction, valid, TAPS, POWER, VERTICAL)
                term *= gathered
                if other_image is not None:
                    factor = load(other_cube, sample, band, row, col, shift, valid)
                    if mask is not None:
                        factor += 2 * load(mask, sample, band, row, col, shift, valid) * gathered
                    term -= factor * gather(other_image, sample, row, col, fraction, valid, TAPS, POWER, VERTICAL)
            total += term
            sample += 1
        if not SUM_BANDS:
            if base is not None:
                total += load(base, out_sample, band, own_row, own_col, 0, inside)
            tl.store(at(out, out_sample, band, own_row, own_col, 0), total, inside)
            total = tl.zeros((BANDS, COLUMNS), tl.float32)
        first_band += BANDS
    if SUM_BANDS:
        tl.static_assert(base is None)
        tl.store(at(out, out_sample, 0, own_row, own_col, 0), tl.sum(total, 0, keep_dims=True), own_col < cols)


def spread(
    out: Tensor,
    cube: Tensor,
    image: Tensor | None,
    base: Tensor | None,
    other_cube: Tensor | None,
    other_image: Tensor | None,
    mask: Tensor | None,
    power: int,
    offsets: Sequence[float],
    vertical: bool,
    _: int,
) -> None:
    detector = max(cube, out, key=lambda tensor: tensor.shape[2:]) if image is None else image
    call = Call(detector, offsets, vertical)
    call.launch(
        spread_kernel,
        out,
        *map(call.view, (out, cube, image, base, other_cube, other_image, mask)),
        len(detector) if len(out) == 1 else 1,
        SHEARED=out.shape[2:] == call.size,
        SUM_BANDS=out.shape[1] < len(offsets),
        TAPS=call.taps,
        POWER=power,
    )


@triton.jit
def roll_kernel(optics, rows, cols, out, cube, VERTICAL: tl.constexpr, BANDS: tl.constexpr):
    sample, row, col = tile(rows, cols)
    first_band = 0
    while first_band < optics[0]:
        band, exists, shift, _ = offsets_of(optics, first_band, BANDS)
        wrapped = tl.where((row if VERTICAL else col) < shift, rows if VERTICAL else cols, 0)
        from_row, from_col = moved(row, col, wrapped - shift, VERTICAL)
        inside = exists & (col < cols)
        values = tl.load(at(cube, sample, band, from_row, from_col, 0), inside)
        tl.store(at(out, sample, band, row, col, 0), values, inside)
        first_band += BANDS


def roll(out: Tensor, cube: Tensor, offsets: Sequence[float], vertical: bool, _: int) -> None:
    call = Call(out, offsets, vertical)
    call.launch(roll_kernel, out, call.view(out), call.view(cube))


@triton.jit
def read_bands(
    optics, cube, mask, sample, first_band, row, col, cols,
    SHEARED: tl.constexpr, VERTICAL: tl.constexpr, BANDS: tl.constexpr,
):  # fmt: skip
    """A tile's place, its values and its mask. The margins of a sheared cube are there, but are not lit."""
    band, exists, shift, _ = offsets_of(optics, first_band, BANDS)
    inside = exists & (col < cols)
    window = inside & lit(optics, row, col, shift, VERTICAL)
    present = inside if SHEARED else window
    values = load(cube, sample, band, row, col, shift, present)
    return band, shift, present, window, values, load(mask, sample, band, row, col, shift, window)


@triton.jit
def band_sums(bands):
    _, _, _, window, values, weights = bands
    light = tl.where(window, weights * values, 0.0)
    return tl.sum(light, 0, keep_dims=True), tl.sum(weights * weights, 0, keep_dims=True)


@triton.jit
def write_bands(out, sample, row, col, bands, step):
    band, shift, present, window, values, weights = bands
    tl.store(at(out, sample, band, row, col, shift), tl.where(window, values + weights * step, values), present)


@triton.jit
def project_kernel(
    optics, rows, cols, out, dual, cube, image, mask, gram, penalty, constant,
    SHEARED: tl.constexpr, VERTICAL: tl.constexpr, BANDS: tl.constexpr,
):  # fmt: skip
    sample, row, col = tile(rows, cols)
    # The first tile of bands waits in registers for the dual variable. Later ones are read twice.
    held = read_bands(optics, cube, mask, sample, 0, row, col, cols, SHEARED, VERTICAL, BANDS)
    total, denominator = band_sums(held)
    first = tl.cast(BANDS, tl.int32)
    while first < optics[0]:
        sums = band_sums(read_bands(optics, cube, mask, sample, first, row, col, cols, SHEARED, VERTICAL, BANDS))
        total += sums[0]
        denominator += sums[1]
        first += BANDS

    if gram is not None:
        denominator = load(gram, sample, 0, row, col, 0, col < cols)
    denominator += penalty_of(penalty, constant, sample)
    if image is not None:
        total = load(image, sample, 0, row, col, 0, col < cols) - total
    dark = tl.abs(denominator) < DARK
    step = tl.where(dark, 0.0, total / tl.where(dark, 1.0, denominator))
    tl.store(at(dual, sample, 0, row, col, 0), step, col < cols)
    if image is None:
        step = -step

    write_bands(out, sample, row, col, held, step)
    first = tl.cast(BANDS, tl.int32)
    while first < optics[0]:
        bands = read_bands(optics, cube, mask, sample, first, row, col, cols, SHEARED, VERTICAL, BANDS)
        write_bands(out, sample, row, col, bands, step)
        first += BANDS


def project(
    out: Tensor,
    dual: Tensor,
    cube: Tensor,
    image: Tensor | None,
    mask: Tensor,
    gram: Tensor | None,
    penalty: Tensor | None,
    constant: float,
    offsets: Sequence[float],
    vertical: bool,
    _: int,
) -> None:
    call = Call(dual, offsets, vertical)
    views = map(call.view, (out, dual, cube, image, mask, gram, penalty))
    call.launch(project_kernel, dual, *views, constant, SHEARED=cube.shape[2:] == call.size)


fix_keys(globals())
