"""Spares this package's own layers the recording, which on a small image takes a fifth of a network's time.

Other code may read anything, so it is recorded on every call. These layers and functions read only their arguments,
their modules' attributes and their own classes and globals. While all that stays the same, so does their plan.
"""

import sys
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .plan import Plan
from .values import Value, leaves, mapped

_KNOWN_CODE = "cassi_fast.", "torch.nn.modules."
_SETTINGS = {bool, int, float, str, NoneType}
_MOST_KEPT = 1024


class _Repeat(NamedTuple):
    plan: Plan
    given: list[Any]  # what the plan takes, with gaps for the call's tensors
    gaps: list[tuple[int, int]]  # each one's place there, and among those tensors
    results: Any  # as the function returns them, with their numbers among the plan's
    definitions: list[Any]  # kept, so that no other object gets one of their ids

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        given = self.given.copy()
        for place, number in self.gaps:
            given[place] = tensors[number]
        return mapped(self.plan.run(given).__getitem__, self.results)


_repeats: dict[tuple[Any, ...], _Repeat] = {}


class Call:
    """All that a call of a known function depends on. ``key`` is None for other functions, modules or arguments."""

    def __init__(self, function: Callable[..., Any], arguments: Any, mode: tuple[Any, ...]) -> None:
        self.tensors: list[Tensor] = []
        self._facts: list[Any] = [function, mode]
        self._classes: dict[type, None] = {}
        self.key: tuple[Any, ...] | None = None
        if _is_known(function) and not getattr(function, "__closure__", True) and self._describe(arguments):
            spaces: list[Any] = [vars(kind) for kind in self._classes]
            files = dict.fromkeys(code.__module__ for code in (function, *self._classes))
            spaces += [vars(sys.modules[name]) for name in files if name.startswith(_KNOWN_CODE[0])]
            self._definitions = [definition for space in spaces for definition in space.values()]
            first = {id(tensor): number for number, tensor in enumerate(self.tensors)}
            specs = [(type(t), t.shape, t.dtype, t.device, first[id(t)]) for t in self.tensors]
            self.key = *self._facts, *specs, *map(id, self._definitions)

    def known(self) -> _Repeat | None:
        return None if self.key is None else _repeats.get(self.key)

    def remember(self, plan: Plan, given: list[Any], values: list[Value], results: Any) -> None:
        """Unless the plan takes a tensor that was made along the way, or the function returns more than it gives."""
        numbers = {id(tensor): number for number, tensor in enumerate(self.tensors)}
        outputs = {id(value): number for number, value in enumerate(values)}
        fixed = [None if id(thing) in numbers else thing for thing in given]
        assert self.key is not None
        if not outputs.keys() >= set(map(id, leaves([results]))):
            return
        if any(isinstance(thing, Tensor) and not hasattr(thing, "is_constant") for thing in fixed):
            return
        if len(_repeats) >= _MOST_KEPT:
            _repeats.clear()
        gaps = [(place, numbers[id(thing)]) for place, thing in enumerate(given) if id(thing) in numbers]
        _repeats[self.key] = _Repeat(plan, fixed, gaps, mapped(lambda v: outputs[id(v)], results), self._definitions)

    def _describe(self, things: Any) -> bool:
        for thing in things:
            kind = type(thing)
            self._facts.append(kind)
            if kind is nn.Parameter or kind is Tensor:
                self.tensors.append(thing)
            elif kind in _SETTINGS:
                self._facts.append(thing)
            elif isinstance(thing, nn.Module) and _is_known(kind):
                self._classes[kind] = None
                public = {name: value for name, value in vars(thing).items() if name[0] != "_"}
                members = public | thing._parameters | thing._buffers | thing._modules
                self._facts.append(tuple(members))
                if not self._describe(members.values()):
                    return False
            elif kind in (tuple, list) or (isinstance(thing, tuple) and _is_known(kind)):
                self._facts.append(len(thing))
                if not self._describe(thing):
                    return False
            else:
                return False
        return True


def _is_known(code: Any) -> bool:
    return (getattr(code, "__module__", None) or "").startswith(_KNOWN_CODE)
