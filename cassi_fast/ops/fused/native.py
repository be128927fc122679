"""Runs programs on the C++ row kernels, which compute in float32 but for the products that bfloat16 speeds up."""

import functools
import timeit
from collections.abc import Sequence
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from .. import backends
from .graph import Program
from .schedule import schedule

WORTHWHILE = 1.5  # times the rate of float32, where twice is the most


@functools.cache
def plan(program: Program, module: ModuleType, narrow: bool) -> Any:
    return module.Plan(schedule(program), program.coarsest - program.finest + 1, narrow)


def peak_rate(module: ModuleType, *, narrow: bool = False, threads: int = 1, rounds: int = 2000) -> float:
    """Multiply-adds a second. It is the best of many short tries, so a busy machine does not change it."""
    run = functools.partial(module.multiply_adds, rounds, threads, narrow)
    return run() / min(timeit.repeat(run, number=1, repeat=20))


@functools.cache
def gains_from_bfloat16(module: ModuleType) -> bool:
    """A processor may have the instructions, and yet run them no faster than those for float32."""
    return peak_rate(module, narrow=True) > WORTHWHILE * peak_rate(module)


def extent(program: Program, first: Tensor) -> tuple[int, int, int]:
    """The batch, height and width at the program's finest level."""
    batch, _, height, width = first.shape
    return batch, height << -program.finest, width << -program.finest


def run(program: Program, tensors: Sequence[Tensor | None], results: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Fill ``results``. ``dtype`` is the least precision that the products may have."""
    given = [t if t is None or t.dtype is torch.float32 else t.float() for t in tensors]
    wide = [t if t.dtype is torch.float32 else torch.empty_like(t, dtype=torch.float32) for t in results]
    size, module = extent(program, cast(Tensor, tensors[0])), backends.cpu_kernels()
    narrow = dtype is torch.bfloat16 and gains_from_bfloat16(module)
    plan(program, module, narrow).run(given + wide, *size, torch.get_num_threads())
    for result, computed in zip(results, wide, strict=True):
        if computed is not result:
            result.copy_(computed)
