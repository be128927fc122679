"""Copies weights into the order, padding and precision in which the kernels load them as whole vectors.

This is redone on every call, so no cache can fall behind the weights.
"""

import contextlib
import functools
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from cassi_fast.ops.fused import upcoming
from cassi_fast.ops.fused.graph import Program

from .functions import PACKED_AT_ONCE
from .lowering import lowered
from .slots import SlotKernel, on_device
from .values import Pack

_KERNEL = SlotKernel(
    "pack_weights",
    64,
    shared=("places", "vectors", "matrices", "rounds"),
    fields=("weight",),
    columns=("is_matrix",),
    body=("pack(weight, is_matrix, places, vectors, matrices, rounds)",),
)


@dataclass(frozen=True)
class _Weight:
    packs: tuple[Pack, ...]
    tensor: Tensor = field(compare=False)
    identity: int  # the tensor's, which stays taken while this holds it
    precision: str


def packed(
    program: Program, tensors: Sequence[Tensor | None], dtype: torch.dtype, precision: str
) -> dict[Pack, Tensor]:
    """Vectors in float32, and matrices in ``dtype``. Weights that differ from sample to sample are left as they are."""
    weights, announcement = _weights(program, tensors, precision), upcoming.current.announcement
    ahead: dict[_Weight, list[Tensor]] = {}
    if announcement and weights:
        if announcement.prepared is None and set(weights) <= set(announced := _announced(announcement, precision)):
            announcement.prepared = _pack(announced, dtype)
        ahead = announcement.prepared or {}
    found = ChainMap(ahead, _pack([weight for weight in weights if weight not in ahead], dtype))
    return {pack: copy for weight in weights for pack, copy in zip(weight.packs, found[weight], strict=True)}


def _announced(announcement: upcoming.Announcement, precision: str) -> list[_Weight]:
    weights: list[_Weight] = []
    for program, tensors in announcement.calls():
        with contextlib.suppress(Exception):  # a program that cannot be lowered says so in its own turn
            weights += _weights(program, tensors, precision)
    return list(dict.fromkeys(weights))


def _weights(program: Program, tensors: Sequence[Tensor | None], precision: str) -> list[_Weight]:
    given = ((packs, tensors[index]) for index, packs in _packs(program).items())
    return [_Weight(packs, tensor, id(tensor), precision) for packs, tensor in given if tensor is not None]


@functools.cache
def _packs(program: Program) -> dict[int, tuple[Pack, ...]]:
    found: dict[int, tuple[Pack, ...]] = {}
    for pack in lowered(program).packs:
        if not pack.operand.per_sample:
            found[pack.operand.index] = *found.get(pack.operand.index, ()), pack
    return found


def _pack(weights: Sequence[_Weight], dtype: torch.dtype) -> dict[_Weight, list[Tensor]]:
    found: dict[_Weight, list[Tensor]] = {}
    for batch in _KERNEL.batches(weights, lambda weight: weight.tensor.dtype):
        first, rounds = batch[0].tensor, batch[0].precision == "tf32"
        table, elements, sizes = _tables(tuple((each.packs, each.tensor.stride()) for each in batch), first.device)
        vectors = first.new_empty(len(elements), dtype=torch.float32)
        matrices = vectors if dtype is torch.float32 else torch.empty_like(vectors, dtype=dtype)
        _KERNEL.launch(table, 1, (elements, vectors, matrices, int(rounds)), [[weight.tensor] for weight in batch])
        copies = zip(vectors.split(sizes), matrices.split(sizes), strict=True)
        found |= {weight: [next(copies)[pack.is_matrix] for pack in weight.packs] for weight in batch}
    return found


@functools.cache
def _tables(
    weights: tuple[tuple[tuple[Pack, ...], tuple[int, ...]], ...], device: torch.device
) -> tuple[Tensor, Tensor, list[int]]:
    """Each program's row, each element's place in its weight, and each pack's share of the elements."""
    rows, found, share = list[tuple[int, bool]](), [], PACKED_AT_ONCE.value
    for slot, (packs, strides) in enumerate(weights):
        for pack in packs:
            found.append(np.pad(_places(pack, strides), (0, -pack.index.size % share), constant_values=-1))
            rows += [(slot, pack.is_matrix)] * (len(found[-1]) // share)
    return on_device(rows, device), on_device(np.concatenate(found), device), list(map(len, found))


@functools.cache
def places(pack: Pack, strides: tuple[int, ...], device: torch.device) -> Tensor:
    """Where its elements lie in a weight with these strides."""
    return on_device(_places(pack, strides), device)


def _places(pack: Pack, strides: tuple[int, ...]) -> np.ndarray:
    axes = np.unravel_index(np.maximum(pack.index.ravel(), 0), pack.operand.shape)
    return np.where(pack.index.ravel() < 0, -1, np.dot(strides, axes))
