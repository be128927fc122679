"""Kernels that serve many tensors in one launch. A table says which of them each program takes."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .kernel import chosen, define, loaded

T = TypeVar("T")
FEW = 4


def batches(items: Iterable[T], kind: Callable[[T], Hashable], most: int) -> Iterator[tuple[T, ...]]:
    """Up to ``most`` at a time, all of one ``kind``."""
    kinds: dict[Hashable, list[T]] = {}
    for item in items:
        kinds.setdefault(kind(item), []).append(item)
    for same in kinds.values():
        yield from (tuple(same[start : start + most]) for start in range(0, len(same), most))


def filled(slots: Sequence[Sequence[Any]], most: int) -> tuple[int, list[Any]]:
    """One of two numbers of slots, so that few kernels are compiled, and their fields. Spare ones repeat the first."""
    count = FEW if len(slots) <= FEW else most
    return count, [field for slot in (*slots, *[slots[0]] * (count - len(slots))) for field in slot]


@functools.cache
def slot_kernel(
    name: str,
    shared: tuple[str, ...],
    fields: tuple[str, ...],
    count: int,
    columns: tuple[str, ...],
    body: tuple[str, ...],
) -> Any:
    """It takes the table, ``shared`` and each slot's ``fields``. A program's row holds its slot, and then ``columns``."""
    given = [f"{field}{slot}" for slot in range(count) for field in fields]
    row = ("slot", *columns)
    lines = [f"{column} = tl.load(table + tl.program_id(0) * {len(row)} + {n})" for n, column in enumerate(row)]
    lines += [f"{field} = {chosen('slot', given[n :: len(fields)])}" for n, field in enumerate(fields)]
    return loaded(name, define(name, ["table", *shared, *given], [*lines, *body], given))


def on_device(table: Any, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(table, np.int32)).to(device)
