"""What stands for a tensor inside a fused function."""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .tape import Tape

# The torch functions and methods that steps can serve, by name. One returns None for arguments that they cannot.
RECOGNIZED: dict[str, Callable[..., Any]] = {}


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

    __slots__ = ("__weakref__", "dims", "dtype", "is_shared", "is_split", "slot", "tape", "tensor")

    def __init__(self, tape: "Tape | None", slot: int, dims: tuple[int, ...], dtype: torch.dtype) -> None:
        self.tape, self.slot, self.dims, self.dtype = tape, slot, dims, dtype
        self.tensor: Tensor | None = None
        self.is_shared = self.is_split = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Value":
        value = cls(None, -1, tensor.shape, tensor.dtype)
        value.tensor = tensor
        return value

    def computed(self) -> Tensor:
        if self.tensor is None:
            raise RuntimeError("expected a tensor, got a value of a fused function that failed or is in another thread")
        return self.tensor

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.dims) if self.tensor is None else self.tensor.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self.computed().device if self.tape is None else self.tape.device

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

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
    tape, name = current.tape, getattr(function, "__name__", "")
    if tape is not None and name in RECOGNIZED and (result := RECOGNIZED[name](tape, args, kwargs)) is not None:
        return result
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if is_in_place or kwargs.get("inplace") or kwargs.get("out") is not None:
        if any(isinstance(a, Value) and a.is_split for a in leaves((*args[:1], kwargs.get("out")))):
            raise RuntimeError(f"a fused function cannot change split channels in place: write {name} out of place")
        return wrapped(call(function, args, kwargs, at_once=True))
    return wrapped(call(function, args, kwargs, at_once=name.endswith(("batch_norm", "instance_norm"))))  # statistics


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, at_once: bool = False) -> Any:
    """``function`` in plain PyTorch. Unless it has to run ``at_once``, it waits on the tape for its arguments."""
    tape = current.tape
    if tape is not None and (at_once or any(isinstance(a, Value) and a.tape is tape for a in leaves((args, kwargs)))):
        if not at_once and (result := tape.defer(function, args, kwargs)) is not None:
            return result
        tape.run()
    elif tape is not None:
        tape.follow_mode()
    args, kwargs = real((args, kwargs))
    current.tape = None
    try:
        return function(*args, **kwargs)
    finally:
        current.tape = tape


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, tuple | list | dict):
        return [leaf for branch in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(branch)]
    return [tree]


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
    if not any(isinstance(leaf, Value) for leaf in leaves(tree)):
        return tree
    return mapped(lambda leaf: leaf.computed() if isinstance(leaf, Value) else leaf, tree)


def is_ordinary(tensor: Any) -> bool:
    """Whether it is a tensor without torch functions of its own."""
    kind = type(tensor)
    return kind is Tensor or (
        isinstance(tensor, Tensor) and kind.__torch_function__ is torch.nn.Parameter.__torch_function__
    )


def wrapped(given: Any) -> Any:
    """With values for images, so that torch functions on them become steps."""
    if type(given) is tuple:
        return tuple([wrapped(part) for part in given])
    is_image = is_ordinary(given) and given.ndim == 4 and not isinstance(given, torch.nn.Parameter)
    return Value.of(given) if is_image and current.tape is not None else given


@functools.cache
def _method(name: str) -> Callable[..., Any]:
    function = getattr(Tensor, name)

    def as_named(*args: Any, **kwargs: Any) -> Any:
        # The kernels choose their results' memory format, so a view that PyTorch could take may need a copy.
        is_reshape = name == "view" and not kwargs and not isinstance(args[-1], torch.dtype)
        return (Tensor.reshape if is_reshape else function)(*args, **kwargs)

    as_named.__name__ = name
    return lambda *args, **kwargs: _dispatch(as_named, args, kwargs)


_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
_IN_PLACE_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _ARITHMETIC)}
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
