"""What stands for a tensor inside a fused function."""

import functools
import sys
import threading
from collections.abc import Callable
from types import EllipsisType, NoneType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .shapes import Spec

if TYPE_CHECKING:
    from .tape import Tape

# The torch functions and methods that steps can serve. One returns None for arguments that they cannot.
RECOGNIZED: dict[Any, Callable[..., Any]] = {}


_CONTAINERS = tuple, list, dict
_APPLY = torch.autograd.Function.apply.__code__


class _Current(threading.local):
    def __init__(self) -> None:
        self.tape: Tape | None = None
        self.is_captured = False  # whether torch.compile is tracing a fused function


current = _Current()


class Value:
    """A tensor that may not have been computed yet. Until it is, it has a ``slot`` on a ``tape``.

    It takes every torch function and method. ``is_shared`` means that another value may be a view of it, and
    ``is_split`` that PyTorch would have made it share its channels with one, while we make copies.
    """

    __slots__ = ("__weakref__", "is_shared", "is_split", "slot", "spec", "tape", "tensor")

    __array_priority__ = Tensor.__array_priority__  # so that NumPy's numbers leave arithmetic to it

    def __init__(self, tape: "Tape | None", slot: int, spec: Spec, tensor: Tensor | None = None) -> None:
        self.tape = tape
        self.slot = slot
        self.spec = spec
        self.tensor = tensor
        self.is_shared = self.is_split = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """All that an autograd.Function asks of this. It would take it for a constant, and lose its backward."""
        if sys._getframe(1).f_code is _APPLY and torch.is_grad_enabled():
            raise RuntimeError("inside a fused function, call an autograd.Function as eagerly(Function.apply)(...)")
        return Value

    def computed(self) -> Tensor:
        if self.tensor is None:
            raise RuntimeError("expected a tensor, got a value of a fused function that failed or is in another thread")
        return self.tensor

    @property
    def shape(self) -> torch.Size:
        return self.spec[0] if self.tensor is None else self.tensor.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.spec[1] if self.tensor is None else self.tensor.dtype

    @property
    def device(self) -> torch.device:
        return self.spec[2]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return repr(call(Tensor.detach, (self,), {}, at_once=True))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if callable(getattr(Tensor, name)):
            return functools.partial(_method(name), self)
        return call(getattr, (self, name), {}, at_once=name not in ("T", "mT"))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return _dispatch(function, args, kwargs or {})


def _dispatch(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tape, rule = current.tape, RECOGNIZED.get(function)
    if tape is not None and rule is not None and (result := rule(tape, args, kwargs)) is not None:
        return result
    name = getattr(function, "__name__", "")
    if function is Tensor.view and not kwargs and not isinstance(args[-1], torch.dtype):
        function = Tensor.reshape  # the kernels choose their results' memory format, so it may need a copy
    is_in_place = function in _CHANGES_IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    if is_in_place or kwargs.get("inplace") or kwargs.get("out") is not None:
        if any(isinstance(a, Value) and a.is_split for a in leaves((*args[:1], kwargs.get("out")))):
            raise RuntimeError(f"a fused function cannot change split channels in place: write {name} out of place")
        return wrapped(call(function, args, kwargs, at_once=True))
    return wrapped(call(function, args, kwargs, at_once=name.endswith(("batch_norm", "instance_norm"))))  # statistics


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, at_once: bool = False) -> Any:
    """``function`` in plain PyTorch. Unless it has to run ``at_once``, it waits on the tape for its arguments."""
    if (tape := current.tape) is not None:
        tape.follow_mode()
        given = leaves((*args, *kwargs.values()))
        is_early = any(type(leaf) is Value and leaf.tape is tape for leaf in given)
        if is_early and not at_once and (result := _defer(tape, function, args, kwargs, given)) is not None:
            return result
        if is_early or at_once:
            tape.run()
    args, kwargs = real((args, kwargs))
    current.tape = None
    try:
        return function(*args, **kwargs)
    finally:
        current.tape = tape


class _Deferred:
    """A call whose tensors are still to come. It equals those whose results have the same shapes."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
        self.function = function
        self.arguments = mapped(lambda leaf: Tensor if isinstance(leaf, Value | Tensor) else leaf, arguments)
        self.key = function, repr(self.arguments)

    def __call__(self, *tensors: Tensor) -> Any:
        given = iter(tensors)
        args, kwargs = mapped(lambda leaf: next(given) if leaf is Tensor else leaf, self.arguments)
        return self.function(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Deferred) and self.key == other.key


_CONSTANTS = int, float, str, NoneType, EllipsisType, torch.dtype, torch.memory_format, torch.SymInt


def _defer(tape: "Tape", function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], given: list[Any]) -> Any:
    if not kwargs and {*map(type, args)} <= {Value, Tensor, int}:
        return tape.defer(function, args)
    tensors = [leaf for leaf in given if isinstance(leaf, Value | Tensor)]
    others = [(a.start, a.stop, a.step) if type(a) is slice else a for a in given if not isinstance(a, Value | Tensor)]
    if not all(isinstance(other, _CONSTANTS) for other in leaves(others)):
        return None
    return tape.defer(_Deferred(function, (args, kwargs)), tensors)


def leaves(tree: Any) -> list[Any]:
    found = []
    for branch in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(branch, _CONTAINERS):
            found += leaves(branch)
        else:
            found.append(branch)
    return found


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of nested tuples, lists and dictionaries with each leaf changed."""
    if isinstance(tree, dict):
        return type(tree)({name: mapped(change, branch) for name, branch in tree.items()})
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([mapped(change, branch) for branch in tree])
    return change(tree)


def real(tree: Any) -> Any:
    """With tensors for values. What holds none stays the same object."""
    if isinstance(tree, Value):
        return tree.computed()
    if Value not in map(type, leaves([tree])):
        return tree
    return mapped(lambda leaf: leaf.computed() if isinstance(leaf, Value) else leaf, tree)


def is_ordinary(tensor: Any) -> bool:
    """Whether it is a dense tensor without torch functions of its own."""
    overrides = getattr(type(tensor), "__torch_function__", None)
    return (type(tensor) is Tensor or overrides is Parameter.__torch_function__) and tensor.layout is torch.strided


def wrapped(given: Any) -> Any:
    """With values for images, so that torch functions on them become steps."""
    if type(given) is tuple:
        return tuple([part if type(part) is Value else wrapped(part) for part in given])
    if not is_ordinary(given) or given.ndim != 4 or isinstance(given, Parameter) or current.tape is None:
        return given
    return Value(None, 0, (given.shape, given.dtype, given.device), given)


def _method(name: str) -> Callable[..., Any]:
    function = getattr(Tensor, name)
    return lambda *args, **kwargs: _dispatch(function, args, kwargs)


_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
_IN_PLACE_OPERATORS = ["__setitem__", *(f"__i{name}__" for name in _ARITHMETIC)]
_CHANGES_IN_PLACE = {getattr(Tensor, name) for name in _IN_PLACE_OPERATORS}
_OPERATORS = [*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "matmul", "rmatmul", "neg", "pos", "abs", "invert"]
_OPERATORS += [
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "getitem",
    "iter",
    "bool",
    "int",
    "float",
    "index",
    "array",
    "format",
]
for _name in [*_IN_PLACE_OPERATORS, *(f"__{name}__" for name in _OPERATORS)]:
    setattr(Value, _name, _method(_name))
