"""Copies weights into the order, padding and precision in which the kernels load them as whole vectors.

This is redone on every call, so no cache can fall behind the weights.
"""

import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cassi_fast.ops.fused.graph import Program

from .functions import PACKED_AT_ONCE
from .lowering import lowered
from .slots import SlotKernel, on_device
from .values import Pack

_KERNELS = {
    rounds: SlotKernel(
        "pack_weights",
        64,
        shared=("places", "vectors", "matrices"),
        fields=("weight",),
        columns=("is_matrix",),
        body=(f"pack(weight, is_matrix, places, vectors, matrices, {rounds})",),
    )
    for rounds in (False, True)
}


class _Weight(NamedTuple):
    packs: tuple[Pack, ...]
    tensor: Tensor

    def key(self, precision: str) -> tuple[tuple[Pack, ...], int, str]:
        return self.packs, id(self.tensor), precision


class _Ahead(threading.local):
    """The weights that are announced, and the packs of those that have been packed. Holding one keeps its id taken."""

    weights: Sequence[_Weight] = ()
    packed: dict[tuple[tuple[Pack, ...], int, str], list[Tensor]] | None = None


_ahead = _Ahead()


@contextmanager
def announced(calls: Iterable[tuple[Program, Sequence[Tensor | None]]]) -> Iterator[None]:
    """Names programs that are about to run, with those of their tensors that exist. The first packs for them all."""
    before = _ahead.weights, _ahead.packed
    _ahead.weights, _ahead.packed = [weight for call in calls for weight in _weights(*call)], {}
    try:
        yield
    finally:
        _ahead.weights, _ahead.packed = before


def packed(
    program: Program, tensors: Sequence[Tensor | None], dtype: torch.dtype, precision: str
) -> dict[Pack, Tensor]:
    """Vectors in float32, and matrices in ``dtype``. Weights that differ from sample to sample are left as they are."""
    weights, known = _weights(program, tensors), _ahead.packed
    found = dict(known or {})
    missing = [weight for weight in weights if weight.key(precision) not in found]
    if known == {} and any(weight.tensor is other.tensor for weight in missing for other in _ahead.weights):
        known |= _pack(_ahead.weights, dtype, precision)
        return packed(program, tensors, dtype, precision)
    found |= _pack(missing, dtype, precision)
    return {
        pack: copy for weight in weights for pack, copy in zip(weight.packs, found[weight.key(precision)], strict=True)
    }


def _weights(program: Program, tensors: Sequence[Tensor | None]) -> list[_Weight]:
    return [
        _Weight(packs, tensor) for index, packs in _packs(program).items() if (tensor := tensors[index]) is not None
    ]


@functools.cache
def _packs(program: Program) -> dict[int, tuple[Pack, ...]]:
    found: dict[int, tuple[Pack, ...]] = {}
    for pack in lowered(program).packs:
        if not pack.operand.per_sample:
            found[pack.operand.index] = *found.get(pack.operand.index, ()), pack
    return found


def _pack(
    weights: Sequence[_Weight], dtype: torch.dtype, precision: str
) -> dict[tuple[tuple[Pack, ...], int, str], list[Tensor]]:
    found, kernel = {}, _KERNELS[precision == "tf32"]
    for batch in kernel.batches(weights, lambda weight: weight.tensor.dtype):
        first = batch[0].tensor
        table, elements, sizes = _tables(tuple((packs, tensor.stride()) for packs, tensor in batch), first.device)
        vectors = first.new_empty(len(elements), dtype=torch.float32)
        matrices = vectors if dtype is torch.float32 else torch.empty_like(vectors, dtype=dtype)
        kernel.launch(table, 1, (elements, vectors, matrices), [[weight.tensor] for weight in batch])
        copies = zip(vectors.split(sizes), matrices.split(sizes), strict=True)
        found |= {weight.key(precision): [next(copies)[pack.is_matrix] for pack in weight.packs] for weight in batch}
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
