"""The kernels for ``cassi_fast.ops.network.folds``: one launch forward, and one and a few sums backward."""

# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .keys import fix_keys
from .matrices import SIDE, Product, load_tile, multiply, product_tile, store_tile
from .options import OPTIONS

SMALLEST_NORM = tl.constexpr(1e-12)
EPSILON = tl.constexpr(1e-5)
ROWS = tl.constexpr(16)

Results = tuple[Any, tuple[Tensor, ...]]


def _launch(kernel: Any, grid: tuple[int, ...], tensors: list[Tensor], heads: int, width: int, **sizes: int) -> None:
    """The kernels take contiguous tensors, and hold all ``width`` channels of a head in one tile."""
    block = max(16, triton.next_power_of_2(width))
    kernel[grid](*[t.contiguous() for t in tensors], HEADS=heads, WIDTH=width, BLOCK=block, **sizes, **OPTIONS)


@triton.jit
def _store_mixed(out, tile, mix, rows, row_count, WIDTH: tl.constexpr, CHANNELS: tl.constexpr):
    """out[rows] = tile @ mix, for a ``mix`` of (WIDTH, CHANNELS)."""
    for start in range(0, CHANNELS, SIDE):
        columns = start + tl.arange(0, SIDE)
        part = load_tile(mix, tl.arange(0, tile.shape[1]), columns, WIDTH, CHANNELS, CHANNELS, 1)
        store_tile(out, rows, columns, row_count, CHANNELS, CHANNELS, 1, tl.dot(tile, part, input_precision="ieee"))


@triton.jit
def _inverse_norms(squares, index, WIDTH: tl.constexpr):
    """1 / norm, and its derivative by the squared norm divided by itself."""
    square = tl.load(squares + index, index < WIDTH, 1.0).to(tl.float32)
    is_clamped = square < SMALLEST_NORM * SMALLEST_NORM
    inverse = tl.rsqrt(tl.where(is_clamped, SMALLEST_NORM * SMALLEST_NORM, square))
    return inverse, tl.where(is_clamped, 0.0, -0.5 * inverse * inverse)


@triton.jit
def channel_attention_kernel(
    products, squares, temperature, mix, attention, out, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    CHANNELS: tl.constexpr = HEADS * WIDTH
    sample, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, columns = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    first, norms = (sample * HEADS + head) * WIDTH, sample * 2 * CHANNELS + head * WIDTH
    q = _inverse_norms(squares + norms, rows, WIDTH)[0] * tl.load(temperature + head).to(tl.float32)
    k = _inverse_norms(squares + norms + CHANNELS, columns, WIDTH)[0]
    logits = load_tile(products + first * WIDTH, rows, columns, WIDTH, WIDTH, WIDTH, 1) * q[:, None] * k[None, :]
    logits = tl.where(columns[None, :] < WIDTH, logits, float("-inf"))
    shares = tl.exp(logits - tl.max(logits, 1)[:, None])
    shares = shares / tl.sum(shares, 1)[:, None]
    store_tile(attention + first * WIDTH, rows, columns, WIDTH, WIDTH, WIDTH, 1, shares)
    _store_mixed(out + first * CHANNELS, shares, mix + head * WIDTH * CHANNELS, rows, WIDTH, WIDTH, CHANNELS)


@triton.jit
def channel_attention_backward_kernel(
    products,
    squares,
    temperature,
    mix,
    attention,
    gradient,
    of_products,
    of_squares,
    of_temperature,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    CHANNELS: tl.constexpr = HEADS * WIDTH
    sample, head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    first, norms = (sample * HEADS + head) * WIDTH, sample * 2 * CHANNELS + head * WIDTH
    scale = tl.load(temperature + head).to(tl.float32)
    k, k_slope = _inverse_norms(squares + norms + CHANNELS, columns, WIDTH)
    given, mixing = gradient + first * CHANNELS, mix + head * WIDTH * CHANNELS
    column_sums = tl.full((BLOCK,), 0.0, tl.float32)
    for start in range(0, WIDTH, ROWS):
        rows = start + tl.arange(0, ROWS)
        q, q_slope = _inverse_norms(squares + norms, rows, WIDTH)
        shares = load_tile(attention + first * WIDTH, rows, columns, WIDTH, WIDTH, WIDTH, 1)
        of_shares = product_tile(given, mixing, rows, columns, (WIDTH, CHANNELS, WIDTH), (CHANNELS, 1), (1, CHANNELS))
        of_scaled = shares * (of_shares - tl.sum(shares * of_shares, 1)[:, None]) * q[:, None] * k[None, :]
        store_tile(of_products + first * WIDTH, rows, columns, WIDTH, WIDTH, WIDTH, 1, of_scaled * scale)
        terms = of_scaled * load_tile(products + first * WIDTH, rows, columns, WIDTH, WIDTH, WIDTH, 1)
        tl.store(of_squares + norms + rows, tl.sum(terms, 1) * scale * q_slope, rows < WIDTH)
        column_sums += tl.sum(terms, 0)
    tl.store(of_squares + norms + CHANNELS + columns, column_sums * scale * k_slope, columns < WIDTH)
    tl.store(of_temperature + sample * HEADS + head, tl.sum(column_sums, 0))


def channel_attention(products: Tensor, squares: Tensor, temperature: Tensor, mix: Tensor) -> Results:
    (batch, channels, width), heads = products.shape, len(temperature)
    attention, out = products.new_empty(products.shape), mix.new_empty(batch, channels, channels)
    grid = batch, heads, triton.cdiv(width, ROWS.value)
    _launch(channel_attention_kernel, grid, [products, squares, temperature, mix, attention, out], heads, width)
    return out, (attention,)


def channel_attention_backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    products, squares, temperature, mix, attention, gradient = tensors
    (batch, _, width), heads = products.shape, len(temperature)
    found = [products.new_empty(shape) for shape in (products.shape, squares.shape, (batch, *temperature.shape))]
    _launch(channel_attention_backward_kernel, (batch, heads), [*tensors, *found], heads, width)
    of_mix = _mix_gradient(attention.view(batch, heads, width, width), gradient)
    return found[0], found[1], found[2].sum(0), of_mix.view(mix.shape)


def _mix_gradient(tiles: Tensor, gradient: Tensor) -> Tensor:
    """For `_store_mixed`, from its tiles (B, heads, rows, width) and its results' gradient (B, heads · rows, C)."""
    return (tiles.mT @ gradient.to(tiles.dtype).unflatten(1, tiles.shape[1:3])).sum(0)


@triton.jit
def _unit(keys):
    norms = tl.sqrt(tl.sum(keys * keys, 1))[:, None]
    norms = tl.where(norms < SMALLEST_NORM, SMALLEST_NORM, norms)
    return keys / norms, norms


@triton.jit
def token_keys_values_kernel(
    tokens,
    weight,
    bias,
    temperature,
    mix,
    projected,
    out,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
    FEATURES: tl.constexpr,
):
    """The grid's second axis has the heads' keys, and then their values."""
    CHANNELS: tl.constexpr = HEADS * WIDTH
    sample, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, columns = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    given, part = tokens + sample * COUNT * FEATURES, weight + head * WIDTH * FEATURES
    tile = product_tile(given, part, rows, columns, (COUNT, FEATURES, WIDTH), (FEATURES, 1), (1, FEATURES))
    tile += tl.load(bias + head * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)[None, :]
    store_tile(
        projected + sample * COUNT * 2 * CHANNELS + head * WIDTH, rows, columns, COUNT, WIDTH, 2 * CHANNELS, 1, tile
    )
    if head < HEADS:
        keys = _unit(tile)[0] * tl.load(temperature + head).to(tl.float32)
        first = (sample * HEADS + head) * COUNT
        _store_mixed(out + first * CHANNELS, keys, mix + head * WIDTH * CHANNELS, rows, COUNT, WIDTH, CHANNELS)


@triton.jit
def token_keys_values_backward_kernel(
    temperature,
    mix,
    projected,
    gradient,
    keys,
    of_projected,
    of_temperature,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
):
    CHANNELS: tl.constexpr = HEADS * WIDTH
    sample, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, columns = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    first, place = (sample * HEADS + head) * COUNT, sample * COUNT * 2 * CHANNELS + head * WIDTH
    scale = tl.load(temperature + head).to(tl.float32)
    unit, norms = _unit(load_tile(projected + place, rows, columns, COUNT, WIDTH, 2 * CHANNELS, 1))
    store_tile(keys + first * WIDTH, rows, columns, COUNT, WIDTH, WIDTH, 1, unit * scale)
    given, mixing = gradient + first * CHANNELS, mix + head * WIDTH * CHANNELS
    of_keys = product_tile(given, mixing, rows, columns, (COUNT, CHANNELS, WIDTH), (CHANNELS, 1), (1, CHANNELS))
    along = tl.sum(of_keys * unit, 1)
    tl.store(of_temperature + first + rows, along, rows < COUNT)
    across = of_keys - tl.where(norms > SMALLEST_NORM, unit * along[:, None], 0.0)
    store_tile(of_projected + place, rows, columns, COUNT, WIDTH, 2 * CHANNELS, 1, across * scale / norms)


def token_keys_values(tokens: Tensor, weight: Tensor, bias: Tensor, temperature: Tensor, mix: Tensor) -> Results:
    (batch, count, features), heads, channels = tokens.shape, len(temperature), len(mix)
    projected = tokens.new_empty(batch, count, 2 * channels, dtype=torch.float32)
    out, grid = mix.new_empty(batch, heads * count, channels), (batch, 2 * heads, triton.cdiv(count, ROWS.value))
    tensors = [tokens, weight, bias, temperature, mix, projected, out]
    _launch(token_keys_values_kernel, grid, tensors, heads, channels // heads, COUNT=count, FEATURES=features)
    return (out, projected[..., channels:].mT), (projected,)


def token_keys_values_backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    tokens, weight, _, temperature, mix, projected, gradient, of_values = tensors
    (batch, count, _), heads, channels = tokens.shape, len(temperature), len(mix)
    keys, of_temperature = (
        projected.new_empty(batch, heads, count, channels // heads),
        projected.new_empty(batch, heads, count),
    )
    of_projected = torch.empty_like(projected)
    of_projected[..., channels:] = of_values.mT
    arguments = [temperature, mix, projected, gradient, keys, of_projected, of_temperature]
    grid = batch, heads, triton.cdiv(count, ROWS.value)
    _launch(token_keys_values_backward_kernel, grid, arguments, heads, channels // heads, COUNT=count)
    return (
        of_projected @ weight.float(),
        of_projected.flatten(0, 1).T @ tokens.flatten(0, 1).float(),
        of_projected.sum((0, 1)),
        of_temperature.sum((0, 2)).view(temperature.shape),
        _mix_gradient(keys, gradient).view(mix.shape),
    )


def _taps(weight: Tensor) -> Tensor:
    """A convolution's weight, or a bias, as a stack of one matrix for each tap."""
    return weight[None, :, None] if weight.ndim == 1 else weight.flatten(2).permute(2, 0, 1)


def _composed(second: Tensor, first: Tensor) -> tuple[Tensor, Product]:
    # With the taps outermost, a tile of one tap's weights is contiguous.
    out = second.new_empty(*second.shape[2:], len(second), first.shape[1]).permute(2, 3, 0, 1)
    return out, Product(_taps(out), _taps(second), _taps(first))


def _composed_backward(second: Tensor, first: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, list[Product]]:
    """The gradients of ``second`` and, for each of its taps, of ``first``; and the products that fill them."""
    of_second, taps = second.new_empty(second.shape), _taps(second)
    of_first = first.new_empty(len(taps), *first.shape)
    jobs = [
        Product(_taps(of_second), _taps(gradient), _taps(first).mT),
        Product(of_first.view(len(taps), len(first), -1), taps.mT, _taps(gradient)),
    ]
    return of_second, of_first, jobs


def compose(second: Tensor, first: Tensor) -> Results:
    out, job = _composed(second, first)
    multiply(job)
    return out, ()


def compose_backward(second: Tensor, first: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    of_second, of_first, jobs = _composed_backward(second, first, gradient)
    multiply(*jobs)
    return of_second, of_first.sum(0)


def compose_merge(
    of_flows: Tensor, of_prior: Tensor, bias: Tensor, first: Tensor, first_bias: Tensor, prior_project: Tensor
) -> Results:
    (flows, flows_job), (prior, prior_job) = _composed(of_flows, first), _composed(of_prior, prior_project)
    total = bias.new_empty(bias.shape)
    multiply(flows_job, prior_job, Product(_taps(total), _taps(of_flows), _taps(first_bias), _taps(bias)))
    return (flows, prior, total), ()


def compose_merge_backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    last_of_flows, last_of_prior, _, first, first_bias, prior_project, of_flows, of_prior, of_bias = tensors
    of_last_of_flows, of_first, flows_jobs = _composed_backward(last_of_flows, first, of_flows)
    of_last_of_prior, of_prior_project, prior_jobs = _composed_backward(last_of_prior, prior_project, of_prior)
    of_first_bias = first_bias.new_empty(first_bias.shape)
    multiply(*flows_jobs, *prior_jobs, Product(_taps(of_first_bias), _taps(last_of_flows).mT, _taps(of_bias)))
    of_last_of_flows.flatten(1).addr_(of_bias, first_bias)
    return of_last_of_flows, of_last_of_prior, of_bias, of_first[0], of_first_bias, of_prior_project[0]


@triton.jit
def _moments(means, mean_squares, weight, places, channels, inside):
    mean = tl.load(means + places, inside, 0.0).to(tl.float32)
    variance = tl.load(mean_squares + places, inside, 0.0).to(tl.float32) - mean * mean
    inverse = tl.rsqrt(tl.where(variance < 0, 0.0, variance) + EPSILON)
    return mean, variance, inverse, inverse * tl.load(weight + channels, inside, 0.0).to(tl.float32)


@triton.jit
def norm_factors_kernel(means, mean_squares, weight, bias, gains, shifts, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    channels = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * WIDTH + channels, channels < WIDTH
    mean, _, _, gain = _moments(means, mean_squares, weight, places, channels, inside)
    tl.store(gains + places, gain, inside)
    tl.store(shifts + places, tl.load(bias + channels, inside, 0.0).to(tl.float32) - mean * gain, inside)


@triton.jit
def norm_factors_backward_kernel(
    means, mean_squares, weight, of_gains, of_shifts, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """``out`` (B, 4, C) gets each sample's gradients of the four arguments."""
    channels = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * WIDTH + channels, channels < WIDTH
    mean, variance, inverse, gain = _moments(means, mean_squares, weight, places, channels, inside)
    of_shift = tl.load(of_shifts + places, inside, 0.0).to(tl.float32)
    of_gain = tl.load(of_gains + places, inside, 0.0).to(tl.float32) - mean * of_shift
    of_variance = tl.where(variance < 0, 0.0, -0.5 * of_gain * gain * inverse * inverse)
    out += tl.program_id(0) * 4 * WIDTH + channels
    tl.store(out, -gain * of_shift - 2 * mean * of_variance, inside)
    tl.store(out + WIDTH, of_variance, inside)
    tl.store(out + 2 * WIDTH, of_gain * inverse, inside)
    tl.store(out + 3 * WIDTH, of_shift, inside)


def _for_each_sample(kernel: Any, *tensors: Tensor) -> None:
    batch, width = tensors[0].shape
    kernel[(batch,)](*[t.contiguous() for t in tensors], WIDTH=width, BLOCK=triton.next_power_of_2(width), **OPTIONS)


def norm_factors(means: Tensor, mean_squares: Tensor, weight: Tensor, bias: Tensor) -> Results:
    factors = means.new_empty(means.shape), means.new_empty(means.shape)
    _for_each_sample(norm_factors_kernel, means, mean_squares, weight, bias, *factors)
    return factors, ()


def norm_factors_backward(
    means: Tensor, mean_squares: Tensor, weight: Tensor, _: Tensor, of_gains: Tensor, of_shifts: Tensor
) -> tuple[Tensor, ...]:
    out = means.new_empty(len(means), 4, means.shape[1])
    _for_each_sample(norm_factors_backward_kernel, means, mean_squares, weight, of_gains, of_shifts, out)
    return out[:, 0], out[:, 1], *out[:, 2:].sum(0)


fix_keys(globals())
