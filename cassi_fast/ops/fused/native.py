"""Runs programs on the C++ row kernels, which compute in float32."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from .. import backends
from .graph import Program
from .schedule import schedule


@functools.cache
def plan(program: Program, module: ModuleType) -> Any:
    return module.Plan(schedule(program), program.coarsest - program.finest + 1)


def extent(program: Program, first: Tensor) -> tuple[int, int, int]:
    """The batch, height and width at the program's finest level."""
    batch, _, height, width = first.shape
    return batch, height << -program.finest, width << -program.finest


def run(program: Program, tensors: Sequence[Tensor | None], results: Sequence[Tensor]) -> None:
    given = [t if t is None or t.dtype is torch.float32 else t.float() for t in tensors]
    wide = [t if t.dtype is torch.float32 else torch.empty_like(t, dtype=torch.float32) for t in results]
    size = extent(program, cast(Tensor, tensors[0]))
    plan(program, backends.cpu_kernels()).run(given + wide, *size, torch.get_num_threads())
    for result, computed in zip(results, wide, strict=True):
        if computed is not result:
            result.copy_(computed)
