"""Records what a fused function does.

The function runs on every call, so whatever it reads counts at once: closures, globals, attributes and submodules. Only
the plan for what it has recorded is kept.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from .graph import Operand, is_per_sample, size_at, step
from .items import Form
from .plan import plan_for
from .shapes import results_of
from .values import Value, current, is_ordinary, leaves, mapped

Settings = tuple[tuple[str, Any], ...]


@functools.lru_cache(2**14)
def _form(kind: str, settings: Settings, dtype: torch.dtype, counts: tuple[int, ...], *weights: Any) -> Form:
    images = [step("load", channels=count) for count in counts]
    operands = {name: Operand(0, *weight) for name, weight in zip(("weight", "bias"), weights, strict=False)}
    node = step(kind, *images, **operands, **dict(settings))  # type: ignore[arg-type]
    return Form(node, torch.float32 if node.is_sum else dtype)


class _Deferred(NamedTuple):
    """A call whose tensors are still to come."""

    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __call__(self, *tensors: Tensor) -> Any:
        given = iter(tensors)
        args, kwargs = mapped(lambda leaf: next(given) if leaf is Tensor else leaf, self.arguments)
        return self.function(*args, **kwargs)


class Tape:
    """Each entry has a slot, and is () for what is given, (form, *slots) for a step, (None, *slots) for a call of the
    first slot on the others, or (number, slot) for one of a call's results. No entry depends on the images' sizes."""

    def __init__(self, device: torch.device, backend: str, name: str) -> None:
        self.device, self.device_type, self.backend = device, device.type, backend
        self.mode, self.is_inference = self._mode(), torch.is_inference_mode_enabled()
        self._begin(name)

    def _begin(self, name: str) -> None:
        self.entries: list[tuple[Any, ...]] = []
        self.given: dict[int, Any] = {}
        self.names = [(0, name)]  # of the function at work from each entry on
        self._slots: dict[int, int] = {}
        self._versions: list[tuple[Tensor, int]] = []
        self._values: list[weakref.ref[Value]] = []

    def step(
        self,
        kind: str,
        images: Sequence[Any],
        weights: Sequence[Any] = (),
        settings: Settings = (),
    ) -> Value | None:
        """The step's result, or None if the kernels do not take such tensors."""
        self.follow_mode()
        slots, counts, layouts = [], [], []
        for position, image in enumerate(images):
            if (found := self._find(image)) is None:
                return None
            slot, dims, dtype = found
            if len(dims) != 4:
                raise ValueError(f"expected images (B, C, H, W), got {tuple(dims)}")
            if 0 in dims:
                return None
            if position == 0:
                (batch, _, height, width), widest = dims, dtype
            elif (dims[0], dims[2], dims[3]) != (batch, height, width):
                raise ValueError(f"expected images of one size, got {tuple(images[0].shape)} and {tuple(dims)}")
            elif dtype is not widest:
                widest = torch.promote_types(widest, dtype)
            slots.append(slot)
            counts.append(int(dims[1]))
        for weight in weights:
            if (found := self._find(weight)) is None:
                return None
            slot, dims, _ = found
            per_sample = is_per_sample(len(dims))
            if not 0 < len(dims) < 6 or (per_sample and dims[0] != batch):
                raise ValueError(f"expected a weight for a batch of {batch}, got {tuple(dims)}")
            slots.append(slot)
            layouts.append((tuple(map(int, dims[1:] if per_sample else dims)), per_sample))
        form = _form(kind, settings, widest, tuple(counts), *layouts)
        node = form.node
        if node.shape:
            return self._add((form, *slots), (batch, *node.shape), form.dtype)
        if level := node.level:
            if level > 0 and (height % 2**level or width % 2**level):
                raise ValueError(f"expected sizes divisible by {2**level}, got {height} × {width}")
            height, width = size_at(height, level), size_at(width, level)
        return self._add((form, *slots), (batch, node.channels, height, width), form.dtype)

    def defer(self, function: Any, args: Any, kwargs: dict[str, Any], *, is_ours: bool = False) -> Any:
        """Values for the results of a plain call, or None if their shapes cannot be known without making it."""
        self.follow_mode()
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Value | Tensor)]
        values = [tensor for tensor in tensors if isinstance(tensor, Value)]
        if not all(isinstance(tensor, Value) or is_ordinary(tensor) for tensor in tensors):
            return None
        deferred = _Deferred(function, mapped(lambda a: Tensor if isinstance(a, Value | Tensor) else a, (args, kwargs)))
        if (results := results_of(deferred, tensors, is_ours)) is None:
            return None
        slots = [t.slot if isinstance(t, Value) and t.tape is self else self._slot(t) for t in tensors]
        self.entries.append((None, self._give(deferred), *slots))
        made = len(self.entries) - 1
        outputs = [self._add((number, made), *result) for number, result in enumerate(results.tensors)]
        for value in (*values, *outputs):
            value.is_shared = True
        for output in outputs if results.has_views else ():
            output.is_split = any(value.is_split for value in values)
        return outputs[0] if results.container is None else results.container(outputs)

    def run(self) -> None:
        """Compute all values that are still in use, and start afresh."""
        values = [value for reference in self._values if (value := reference()) is not None]
        entries, given, names, versions = self.entries, self.given, self.names, self._versions
        self._begin(names[-1][1])
        if not values:
            return
        if any(tensor._version != version for tensor, version in versions):
            raise RuntimeError(f"{names[0][1]} changed a tensor in place after a step had read it; change a copy")
        plan = plan_for(tuple(entries), tuple([value.slot for value in values]), self.backend, names)
        previous, current.tape = current.tape, None
        try:
            tensors = plan.run(given) if self.mode == self._mode() else self._in_own_mode(plan.run, given)
        finally:
            current.tape = previous
        for value, tensor in zip(values, tensors, strict=True):
            value.tape, value.tensor, value.dtype = None, tensor, tensor.dtype

    def follow_mode(self) -> None:
        """What was recorded before a switch of autograd or autocast runs as it would have."""
        if (mode := self._mode()) == self.mode:
            return
        if self.mode[0] and not mode[1] and not torch.is_inference_mode_enabled():
            raise RuntimeError("inside a fused function, call an autograd.Function as eagerly(Function.apply)(...)")
        self.run()
        self.mode, self.is_inference = mode, torch.is_inference_mode_enabled()

    def _mode(self) -> tuple[bool, bool, torch.dtype | None]:
        narrowed = torch.get_autocast_dtype(self.device_type) if torch.is_autocast_enabled(self.device_type) else None
        return torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled(), narrowed

    def _in_own_mode(self, run: Callable[..., list[Tensor]], given: dict[int, Any]) -> list[Tensor]:
        has_gradients, _, narrowed = self.mode
        autocast = torch.autocast(self.device_type, narrowed, enabled=narrowed is not None)
        with torch.inference_mode(self.is_inference), torch.set_grad_enabled(has_gradients), autocast:
            return run(given)

    def _add(self, entry: tuple[Any, ...], dims: tuple[int, ...], dtype: torch.dtype) -> Value:
        value = Value(self, len(self.entries), dims, dtype)
        self.entries.append(entry)
        self._values.append(weakref.ref(value))
        return value

    def _find(self, operand: Any) -> tuple[int, tuple[int, ...], torch.dtype] | None:
        if type(operand) is Value:
            if operand.tape is self:
                return (operand.slot, operand.dims, operand.dtype) if operand.dtype in backends.KERNEL_DTYPES else None
            operand = operand.computed()
        if not is_ordinary(operand) or operand.layout is not torch.strided:
            return None
        dims, dtype = operand.shape, operand.dtype
        if operand.device != self.device or not dtype.is_floating_point:
            raise ValueError(f"expected floats on {self.device}, got {dtype} on {operand.device}")
        return (self._slot(operand), dims, dtype) if dtype in backends.KERNEL_DTYPES else None

    def _slot(self, tensor: Any) -> int:
        tensor = tensor.computed() if type(tensor) is Value else tensor
        if (slot := self._slots.get(id(tensor))) is None:
            slot = self._slots[id(tensor)] = self._give(tensor)
            if not tensor.is_inference():
                self._versions.append((tensor, tensor._version))
        return slot

    def _give(self, given: Any) -> int:
        self.given[len(self.entries)] = given
        self.entries.append(())
        return len(self.entries) - 1
