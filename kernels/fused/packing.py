"""Copies weights into the order, padding and precision in which the kernels load them as whole vectors.

This is redone on every call, so no cache can fall behind the weights.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .functions import PACKED_AT_ONCE
from .slots import batches, filled, on_device, slot_kernel
from .tiling import OPTIONS
from .values import Pack

MOST_WEIGHTS = 64  # in one launch

Weight = tuple[tuple[Pack, ...], Tensor]


def _places(pack: Pack, strides: tuple[int, ...]) -> np.ndarray:
    """Where its elements lie in a weight with these strides."""
    axes = np.unravel_index(np.maximum(pack.index.ravel(), 0), pack.operand.shape)
    return np.where(pack.index.ravel() < 0, -1, np.dot(strides, axes))


@functools.cache
def places(pack: Pack, strides: tuple[int, ...], device: torch.device) -> Tensor:
    return on_device(_places(pack, strides), device)


@functools.cache
def _tables(
    weights: tuple[tuple[tuple[Pack, ...], tuple[int, ...]], ...], device: torch.device
) -> tuple[Tensor, Tensor, list[list[int]]]:
    """Each program's row, each element's place, and the start of each pack of each weight."""
    rows: list[tuple[int, bool]] = []
    found, starts = [], []
    for slot, (packs, strides) in enumerate(weights):
        starts.append(list[int]())
        for pack in packs:
            starts[-1].append(len(rows) * PACKED_AT_ONCE.value)
            found.append(
                np.pad(_places(pack, strides), (0, -pack.index.size % PACKED_AT_ONCE.value), constant_values=-1)
            )
            rows += [(slot, pack.is_matrix)] * (len(found[-1]) // PACKED_AT_ONCE.value)
    return on_device(rows, device), on_device(np.concatenate(found), device), starts


def packed(weights: Sequence[Weight], dtype: torch.dtype, precision: str) -> list[dict[Pack, Tensor]]:
    """Each weight's packs: vectors in float32, and matrices in ``dtype``."""
    found: list[dict[Pack, Tensor]] = [{} for _ in weights]
    for batch in batches(range(len(weights)), lambda number: weights[number][1].dtype, MOST_WEIGHTS):
        packs, tensors = zip(*(weights[number] for number in batch), strict=True)
        rows, elements, starts = _tables(tuple(zip(packs, map(Tensor.stride, tensors), strict=True)), tensors[0].device)
        vectors = tensors[0].new_empty(len(elements), dtype=torch.float32)
        matrices = vectors if dtype is torch.float32 else torch.empty_like(vectors, dtype=dtype)
        count, fields = filled([[tensor] for tensor in tensors], MOST_WEIGHTS)
        shared = "places", "vectors", "matrices"
        body = (f"pack(weight, is_matrix, places, vectors, matrices, {precision == 'tf32'})",)
        kernel = slot_kernel("pack_weights", shared, ("weight",), count, ("is_matrix",), body)
        kernel[(len(rows),)](rows, elements, vectors, matrices, *fields, **OPTIONS)
        for number, own, firsts in zip(batch, packs, starts, strict=True):
            for pack, start in zip(own, firsts, strict=True):
                found[number][pack] = (matrices if pack.is_matrix else vectors)[start : start + pack.index.size]
    return found
