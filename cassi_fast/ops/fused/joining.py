"""Joins consecutive fused operations into one program on a GPU, where launches and trips to memory count most."""

import functools
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from .operation import DEFINITIONS, Definition, apply, deferring, prepare_once, specs_of


@dataclass(eq=False)
class _Deferred:
    name: str
    operands: list[Any]
    options: tuple[int, ...]


class _Pending(NamedTuple):
    """Stands for a result of a deferred call."""

    call: _Deferred
    result: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


# The number of one of the joined program's operands, or (call, result), or None for an absent operand.
_Source = int | tuple[int, int] | None
_Call = tuple[str, tuple[_Source, ...], tuple[int, ...]]


def joining(like: Tensor) -> AbstractContextManager[None]:
    """Within it, fused operations wait for `computed` if tensors ``like`` this go to the Triton kernels.

    Until then their results can only be passed on to other fused operations, as images.
    """
    on_gpu = backends.choose(like) in ("triton", "guarded")
    joins = on_gpu and not backends.is_transformed() and not torch.compiler.is_compiling()
    return deferring(_defer) if joins else nullcontext()


def _defer(name: str, operands: list[Any], options: list[int]) -> list[_Pending]:
    first, call = operands[0], _Deferred(name, operands, tuple(options))
    _, results = prepare_once(name, specs_of(operands), call.options, (), first.dtype)
    return [_Pending(call, index, *result, first.device) for index, result in enumerate(results)]


def computed(*results: Tensor) -> Any:
    """These results of fused operations as tensors: one, or a tuple. All that they wait for runs as one operation."""
    values: list[Any] = list(results)
    if waiting := [index for index, value in enumerate(values) if isinstance(value, _Pending)]:
        for index, tensor in zip(waiting, _run_joined([values[index] for index in waiting]), strict=True):
            values[index] = tensor
    return values[0] if len(values) == 1 else tuple(values)


def _run_joined(wanted: list[_Pending]) -> Any:
    calls: dict[_Deferred, _Call] = {}
    tensors: list[Tensor] = []

    def source(value: Any, is_image: bool = True) -> _Source:
        if isinstance(value, _Pending):
            call = value.call
            if call not in calls:
                sources = tuple(map(source, call.operands, DEFINITIONS[call.name].is_image))
                calls[call] = call.name, sources, call.options
            return list(calls).index(call), value.result
        if value is None:
            return None
        for number, known in enumerate(tensors):
            if is_image and known is value:  # a weight is passed for each use, to get a gradient from each
                return number
        tensors.append(value)
        return len(tensors) - 1

    returned = tuple(map(source, wanted))
    return apply(_define(tuple(calls.values()), returned), tensors, [], backends.choose(tensors[0]))


@functools.cache
def _define(calls: tuple[_Call, ...], returned: tuple[_Source, ...]) -> str:
    operands = {
        source: operand
        for name, sources, _ in calls
        for source, *operand in zip(sources, DEFINITIONS[name].operands, DEFINITIONS[name].is_image, strict=True)
        if isinstance(source, int)
    }
    names, is_image = zip(*(operands[number] for number in sorted(operands)), strict=True)
    title = "_".join(name for name, _, _ in calls)
    key = f"{title} {calls} {returned}"
    DEFINITIONS[key] = Definition(functools.partial(_run, calls, returned), title, names, is_image, {})
    return key


def _run(calls: tuple[_Call, ...], returned: tuple[_Source, ...], *operands: Any) -> tuple[Any, ...]:
    values: dict[_Source, Any] = {None: None, **dict(enumerate(operands))}
    for number, (name, sources, options) in enumerate(calls):
        results = DEFINITIONS[name].plain([values[source] for source in sources], options)
        values |= {(number, index): result for index, result in enumerate(results)}
    return tuple(values[source] for source in returned)
