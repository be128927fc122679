"""Finds the shapes of a plain call's results before its arguments have been computed."""

import functools
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from .values import leaves

_CONSTANTS = (int, float, str, NoneType, EllipsisType, slice, torch.dtype, torch.memory_format, torch.SymInt)


class Results(NamedTuple):
    tensors: list[tuple[torch.Size, torch.dtype]]
    container: Any  # the type of the sequence that holds them, if any
    has_views: bool


class _Question(NamedTuple):
    """Equal to another with the same answer."""

    key: tuple[Any, ...]
    call: Any

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: Any) -> bool:
        return bool(self.key == other.key)


def results_of(call: Any, tensors: Sequence[Any], is_ours: bool) -> Results | None:
    """None if only the call itself can tell: it needs the values, or gives something other than tensors.

    A function that ``is_ours`` is known to work on small tensors, and is tried on zeros: the first arithmetic on the
    meta device imports torch's compiler, which takes a second.
    """
    constants = [leaf for leaf in leaves(call.arguments) if leaf is not Tensor]
    bounds = [bound for part in constants if isinstance(part, slice) for bound in (part.start, part.stop, part.step)]
    if not all(isinstance(constant, _CONSTANTS) for constant in (*constants, *bounds)):
        return None
    specs = tuple([(tensor.shape, tensor.dtype) for tensor in tensors])
    question = _Question((call.function, repr(call.arguments), specs, "cpu" if is_ours else "meta"), call)
    return _answer.__wrapped__(question) if torch.compiler.is_compiling() else _answer(question)


@functools.lru_cache(4096)
def _answer(question: _Question) -> Results | None:
    *_, specs, device = question.key
    with torch.inference_mode(False), torch.no_grad(), backends.backend("torch"):
        blanks = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in specs]
        try:
            results = question.call(*blanks)
        except Exception:  # if the arguments are wrong, the real call says so
            return None
    container = type(results) if isinstance(results, tuple | list) else None
    found = results if container else [results]
    if not all(isinstance(result, Tensor) and result.device.type == device for result in found):
        return None
    has_views = any(blank is result or blank is result._base for result in found for blank in blanks)
    return Results([(result.shape, result.dtype) for result in found], container, has_views)
