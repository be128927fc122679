"""All steps of the latent diffusion in one launch, and their backward pass in another.

Tokens do not interact, so each has a program, which streams the weights from the L2 cache. A layer's result passes from
one thread to another through memory, behind a barrier; the backward pass needs it there anyway.
"""

# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .keys import fix_keys
from .matrices import load_tile
from .options import OPTIONS

SLOPE = tl.constexpr(0.1)
WARPS = 16
WEIGHT_TILE = 32768


@triton.jit
def _layer(weight, row_stride, bias, given, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    tl.debug_barrier()
    vector = tl.load(given + columns[None, :], columns[None, :] < WIDTH, 0.0)
    for start in range(0, WIDTH, ROWS):
        rows = start + tl.arange(0, ROWS)
        total = tl.sum(load_tile(weight, rows, columns, WIDTH, WIDTH, row_stride, 1) * vector, 1)
        total += tl.load(bias + rows, rows < WIDTH, 0.0).to(tl.float32)
        tl.store(out + rows, tl.where(total > 0, total, SLOPE * total), rows < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def diffusion_kernel(
    start,
    conditioned,
    shares,
    share_stride,
    weights,
    row_strides,
    biases,
    layers,
    out,
    tokens,
    STEPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    """``layers`` (depth + 1, steps, tokens, width) gets each layer's input, and the last one's result."""
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    plane = tokens.to(tl.int64) * STEPS * WIDTH
    z = tl.load(start + token * WIDTH + lanes, lanes < WIDTH, 0.0).to(tl.float32)
    for step in range(STEPS):
        place = (tokens.to(tl.int64) * step + token) * WIDTH
        tl.store(layers + place + lanes, z, lanes < WIDTH)
        _layer(
            weights[0], row_strides[0], conditioned + place, layers + place, layers + place + plane, WIDTH, BLOCK, ROWS
        )
        for index in tl.static_range(1, len(weights)):
            given = layers + place + plane * index
            _layer(weights[index], row_strides[index], biases[index - 1], given, given + plane, WIDTH, BLOCK, ROWS)
        tl.debug_barrier()
        predicted = tl.load(layers + place + plane * len(weights) + lanes, lanes < WIDTH, 0.0)
        share = shares + step * share_stride
        z = predicted * tl.load(share).to(tl.float32) + z * tl.load(share + 1).to(tl.float32)
    tl.store(out + token * WIDTH + lanes, z, lanes < WIDTH)


@triton.jit
def _layer_backward(
    weight, row_stride, gradient, result, of_total, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
):
    """Stores the gradient in front of the activation, and returns that of the layer's input."""
    columns = tl.arange(0, BLOCK)
    is_positive = tl.load(result + columns, columns < WIDTH, 0.0) > 0
    tl.store(of_total + columns, tl.where(is_positive, gradient, SLOPE * gradient), columns < WIDTH)
    tl.debug_barrier()
    of_input = tl.full((BLOCK,), 0.0, tl.float32)
    for start in range(0, WIDTH, ROWS):
        rows = start + tl.arange(0, ROWS)
        part = tl.load(of_total + rows[:, None], rows[:, None] < WIDTH, 0.0)
        of_input += tl.sum(load_tile(weight, rows, columns, WIDTH, WIDTH, row_stride, 1) * part, 0)
    return of_input


@triton.jit(do_not_specialize=["tokens"])
def diffusion_backward_kernel(
    gradient,
    shares,
    share_stride,
    weights,
    row_strides,
    layers,
    of_totals,
    of_start,
    tokens,
    STEPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    plane = tokens.to(tl.int64) * STEPS * WIDTH
    of_z = tl.load(gradient + token * WIDTH + lanes, lanes < WIDTH, 0.0).to(tl.float32)
    for done in range(STEPS):
        step = STEPS - 1 - done
        share = shares + step * share_stride
        flowing = of_z * tl.load(share).to(tl.float32)
        for index in tl.static_range(len(weights) - 1, -1, -1):
            place = (tokens.to(tl.int64) * step + token) * WIDTH + plane * index
            result, of_total = layers + place + plane, of_totals + place
            flowing = _layer_backward(weights[index], row_strides[index], flowing, result, of_total, WIDTH, BLOCK, ROWS)
        of_z = flowing + of_z * tl.load(share + 1).to(tl.float32)
    tl.store(of_start + token * WIDTH + lanes, of_z, lanes < WIDTH)


def _with_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _shared_arguments(z: Tensor, shares: Tensor, layers: tuple[Tensor, ...]) -> tuple[tuple[Any, ...], dict[str, int]]:
    shares, weights = _with_rows(shares), tuple(_with_rows(layer) for layer in layers if layer.ndim == 2)
    block = triton.next_power_of_2(z.shape[-1])
    sizes = {"STEPS": len(shares), "WIDTH": z.shape[-1], "BLOCK": block, "ROWS": min(block, WEIGHT_TILE // block)}
    arguments = shares, shares.stride(0), weights, tuple(weight.stride(0) for weight in weights)
    return arguments, sizes | {"num_warps": WARPS} | OPTIONS


def diffusion_steps(z: Tensor, conditioned: Tensor, shares: Tensor, *layers: Tensor) -> tuple[Tensor, tuple[Tensor]]:
    arguments, options = _shared_arguments(z, shares, layers)
    biases, tokens = tuple(layer.contiguous() for layer in layers if layer.ndim == 1), z.shape[:-1].numel()
    kept, out = z.new_empty(len(biases) + 2, len(shares), *z.shape, dtype=torch.float32), z.new_empty(z.shape)
    given = z.contiguous(), conditioned.expand(kept.shape[1:]).contiguous()
    diffusion_kernel[(tokens,)](*given, *arguments, biases, kept, out, tokens, **options)
    return out, (kept,)


def diffusion_steps_backward(z: Tensor, _: Tensor, shares: Tensor, *rest: Tensor) -> tuple[Tensor | None, ...]:
    *layers, kept, gradient = rest
    (arguments, options), tokens = _shared_arguments(z, shares, tuple(layers)), z.shape[:-1].numel()
    of_totals, of_z = torch.empty_like(kept[1:]), z.new_empty(z.shape)
    diffusion_backward_kernel[(tokens,)](gradient.contiguous(), *arguments, kept, of_totals, of_z, tokens, **options)
    rows = of_totals.flatten(1, -2)
    return of_z, of_totals[0], None, *(rows.mT @ kept[:-1].flatten(1, -2)), *rows[1:].sum(1)


fix_keys(globals())
