"""Records what a fused function does.

A user's function runs on every call, so whatever it reads counts at once: closures, globals, attributes and submodules.
Only the plan for what it has recorded is kept.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled, is_grad_enabled
from torch.nn import Parameter

from . import shapes
from .plan import Recording, plan_for
from .values import Value, current, is_ordinary


class Tape:
    """Its entries do not depend on the images' sizes.

    An entry is (form, *slots) for a step, (None, *slots) for a call of the first slot on the others, or (number, slot)
    for one of a call's results. Slot n is the result of entry n, and slot ~n the nth thing that the tape was given.
    """

    def __init__(self, device: torch.device, backend: str, name: str) -> None:
        self.device_type, self.backend = device.type, backend
        self._has_run = False
        self._take_mode()
        self._begin(name)

    def _begin(self, name: str) -> None:
        self.entries: list[tuple[Any, ...]] = []
        self.names = [(0, name)]  # of the function at work from each entry on
        self._given: list[Any] = []
        self._slots: dict[int, int] = {}
        self._versions: list[tuple[Tensor, int]] = []
        self._values: list[weakref.ref[Value]] = []

    def step(
        self, kind: str, images: tuple[Any, ...], weights: tuple[Any, ...] = (), settings: shapes.Settings = ()
    ) -> Value | None:
        """The step's result, or None if the kernels do not take such tensors."""
        if is_grad_enabled() is not self._has_gradients or self._narrowed or _is_any_autocast_enabled():
            self.follow_mode()
        slots, specs = [], []
        for operand in images + weights:
            if type(operand) is Value and operand.tape is self:
                slots.append(operand.slot)
                specs.append(operand.spec)
            elif type(operand) is Parameter or is_ordinary(operand := _tensor(operand)):
                slots.append(self._slot(operand))
                specs.append((operand.shape, operand.dtype, operand.device))
            else:
                return None
        try:
            known = shapes.of_step(kind, settings, len(images), *specs)
        except TypeError:  # torch.compile's symbolic sizes cannot be looked up
            known = shapes.of_step.__wrapped__(kind, settings, len(images), *specs)
        return None if known is None else self._add((known[0], *slots), known[1])

    def defer(self, function: Callable[..., Any], arguments: Sequence[Any], *, is_ours: bool = False) -> Any:
        """Values for a plain call on tensors and integers, or None if only making it can tell their shapes."""
        self.follow_mode()
        specs: list[shapes.Spec | int] = []
        slots, values = [self._give(function)], []
        for argument in arguments:
            if type(argument) is Value:
                values.append(argument)
            if type(argument) is int:
                slots.append(self._give(argument))
                specs.append(argument)
            elif type(argument) is Value and argument.tape is self:
                slots.append(argument.slot)
                specs.append(argument.spec)
            elif is_ordinary(tensor := _tensor(argument)):
                slots.append(self._slot(tensor))
                specs.append((tensor.shape, tensor.dtype, tensor.device))
            else:
                return None
        try:
            results = shapes.of_call(function, is_ours, *specs)
        except TypeError:
            results = shapes.of_call.__wrapped__(function, is_ours, *specs)
        if results is None:
            return None
        if results.container is None:
            outputs = [self._add((None, *slots), results.specs[0])]
        else:
            made = len(self.entries)
            self.entries.append((None, *slots))
            outputs = [self._add((number, made), spec) for number, spec in enumerate(results.specs)]
        is_split = results.has_views and any(value.is_split for value in values)
        for value in values + outputs:
            value.is_shared = True
        for output in outputs:
            output.is_split = is_split
        return outputs[0] if results.container is None else results.container(outputs)

    def run(self, remember: Callable[..., None] | None = None) -> None:
        """Compute all values that are still in use, and start afresh.

        If this is the tape's only run, ``remember`` gets its plan, what that takes, and the values that it gives.
        """
        remember, self._has_run = None if self._has_run else remember, True
        values = [value for reference in self._values if (value := reference()) is not None]
        entries, given, names, versions = self.entries, self._given, self.names, self._versions
        self._begin(names[-1][1])
        if not values:
            return
        if [tensor for tensor, version in versions if tensor._version != version]:
            raise RuntimeError(f"{names[0][1]} changed a tensor in place after a step had read it; change a copy")
        wanted = tuple([value.slot for value in values])
        plan = plan_for(Recording(tuple(entries), wanted, self.backend, self._has_gradients, names))
        if remember is not None:
            remember(plan, given, values)
        previous, current.tape = current.tape, None
        try:
            tensors = plan.run(given) if self._is_in_mode() else self._in_mode(plan.run, given)
        finally:
            current.tape = previous
        for value, tensor in zip(values, tensors, strict=True):
            value.tape, value.tensor = None, tensor

    def follow_mode(self) -> None:
        """What was recorded before a switch of autograd or autocast runs as it would have."""
        if self._is_in_mode():
            return
        if self._has_gradients and not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            raise RuntimeError("inside a fused function, call an autograd.Function as eagerly(Function.apply)(...)")
        self.run()
        self._take_mode()

    def _take_mode(self) -> None:
        self._has_gradients, self._narrowed = is_grad_enabled(), self._autocast_dtype()
        self._is_inference = torch.is_inference_mode_enabled()

    def _is_in_mode(self) -> bool:
        return is_grad_enabled() is self._has_gradients and self._autocast_dtype() is self._narrowed

    def _autocast_dtype(self) -> torch.dtype | None:
        return torch.get_autocast_dtype(self.device_type) if torch.is_autocast_enabled(self.device_type) else None

    def _in_mode(self, run: Callable[..., list[Tensor]], given: list[Any]) -> list[Tensor]:
        autocast = torch.autocast(self.device_type, self._narrowed, enabled=self._narrowed is not None)
        with torch.inference_mode(self._is_inference), torch.set_grad_enabled(self._has_gradients), autocast:
            return run(given)

    def _add(self, entry: tuple[Any, ...], spec: shapes.Spec) -> Value:
        value = Value(self, len(self.entries), spec)
        self.entries.append(entry)
        self._values.append(weakref.ref(value))
        return value

    def _slot(self, tensor: Tensor) -> int:
        unused = ~len(self._given)
        if (slot := self._slots.setdefault(id(tensor), unused)) == unused:
            self._given.append(tensor)
            if not tensor.is_inference():
                self._versions.append((tensor, tensor._version))
        return slot

    def _give(self, given: Any) -> int:
        self._given.append(given)
        return -len(self._given)


def _tensor(operand: Any) -> Any:
    return operand.computed() if type(operand) is Value else operand
