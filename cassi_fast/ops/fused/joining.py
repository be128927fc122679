"""Joins consecutive fused operations into one program on a GPU, where launches and trips to memory count most."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from .. import backends
from .operation import DEFINITIONS, Definition, apply, deferring, prepare_once

R = TypeVar("R")


class _Pending(NamedTuple):
    """Stands for a result of a deferred call."""

    call: int
    result: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


# The number of one of the joined program's operands, or (call, result), or None for an absent operand.
_Source = int | tuple[int, int] | None
_Call = tuple[str, tuple[_Source, ...], tuple[int, ...]]


def together(calls: Callable[[], R], like: Tensor) -> R:
    """``calls()``, with its fused operations run as one where tensors ``like`` this go to the Triton kernels.

    It returns a result of theirs, or a tuple of them, and may otherwise only pass results on as images.
    """
    if backends.choose(like) != "triton" or backends.is_transformed() or torch.compiler.is_compiling():
        return calls()
    recorded: list[_Call] = []
    tensors: list[Tensor] = []

    def source(value: Any, is_image: bool) -> _Source:
        if not isinstance(value, Tensor):
            return None if value is None else (value.call, value.result)
        for number, known in enumerate(tensors):
            if is_image and known is value:
                return number
        tensors.append(value)
        return len(tensors) - 1

    def defer(name: str, operands: list[Any], options: list[int]) -> list[_Pending]:
        specs = tuple([None if t is None else (t.shape, t.dtype, t.device) for t in operands])
        _, results = prepare_once(name, specs, tuple(options), (), like.dtype)
        recorded.append((name, tuple(map(source, operands, DEFINITIONS[name].is_image)), tuple(options)))
        return [_Pending(len(recorded) - 1, index, *result, like.device) for index, result in enumerate(results)]

    with deferring(defer):
        returned: Any = calls()
    if not recorded:  # empty images go to the plain definitions
        return cast(R, returned)
    pending = [returned] if isinstance(returned, _Pending) else returned
    name = _define(tuple(recorded), tuple((result.call, result.result) for result in pending))
    results = apply(name, tensors, [], "triton")
    return cast(R, results[0] if isinstance(returned, _Pending) else tuple(results))


@functools.cache
def _define(calls: tuple[_Call, ...], returned: tuple[tuple[int, int], ...]) -> str:
    operands = {
        source: operand
        for name, sources, _ in calls
        for source, *operand in zip(sources, DEFINITIONS[name].operands, DEFINITIONS[name].is_image, strict=True)
        if isinstance(source, int)
    }
    names, is_image = zip(*operands.values(), strict=True)
    title = "_".join(name for name, _, _ in calls)
    key = f"{title} {calls} {returned}"
    DEFINITIONS[key] = Definition(functools.partial(_run, calls, returned), title, names, is_image, {})
    return key


def _run(calls: tuple[_Call, ...], returned: tuple[tuple[int, int], ...], *operands: Any) -> tuple[Any, ...]:
    values: dict[_Source, Any] = {None: None, **dict(enumerate(operands))}
    for number, (name, sources, options) in enumerate(calls):
        results = DEFINITIONS[name].plain([values[source] for source in sources], options)
        values |= {(number, index): result for index, result in enumerate(results)}
    return tuple(values[source] for source in returned)
