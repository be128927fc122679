"""Kernels that serve many tensors in one launch. A table says which of them each program takes."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..options import OPTIONS
from .kernel import define, loaded

T = TypeVar("T")


@dataclass(frozen=True)
class SlotKernel:
    """It always has ``count`` slots, so that it is compiled once.

    Attributes:
        shared: the arguments that all programs get.
        fields: those that each slot has.
        columns: what a program's row of the table holds after the number of its slot.
        body: the lines that use all of these.
    """

    name: str
    count: int
    shared: tuple[str, ...]
    fields: tuple[str, ...]
    columns: tuple[str, ...]
    body: tuple[str, ...]

    def batches(self, items: Iterable[T], kind: Callable[[T], Hashable]) -> Iterator[list[T]]:
        """As many at a time as there are slots, all of one ``kind``."""
        kinds: dict[Hashable, list[T]] = {}
        for item in items:
            kinds.setdefault(kind(item), []).append(item)
        for same in kinds.values():
            yield from (same[start : start + self.count] for start in range(0, len(same), self.count))

    def launch(self, table: Tensor, samples: int, shared: Sequence[Any], slots: Sequence[Sequence[Any]]) -> None:
        fields = [field for slot in (*slots, *[slots[0]] * (self.count - len(slots))) for field in slot]
        self._kernel[len(table), samples](table, *shared, *fields, **OPTIONS)

    @functools.cached_property
    def _kernel(self) -> Any:
        given = [f"{field}{slot}" for slot in range(self.count) for field in self.fields]
        row = "slot", *self.columns
        lines = [f"{column} = tl.load(table + tl.program_id(0) * {len(row)} + {n})" for n, column in enumerate(row)]
        body = [*lines, *self._choice(range(self.count)), *self.body]
        return loaded(self.name, define(self.name, ["table", *self.shared, *given], body, given))

    def _choice(self, slots: range) -> list[str]:
        if len(slots) == 1:
            return [f"{field} = {field}{slots[0]}" for field in self.fields]
        middle = len(slots) // 2
        low, high = ([f"    {line}" for line in self._choice(half)] for half in (slots[:middle], slots[middle:]))
        return [f"if slot < {slots[middle]}:", *low, "else:", *high]


def on_device(table: Any, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(table, np.int32)).to(device)
