"""The decorator `fused`."""

import functools
import re
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from .. import backends
from . import steps, values
from .repeats import Call
from .tape import Tape
from .values import current, real, wrapped

Image = Annotated[Tensor, "image"]
Weight = Annotated[Tensor, "weight"]
P = ParamSpec("P")
R = TypeVar("R")


def fused(function: Callable[P, R]) -> Callable[P, R]:
    """Run the steps of a function, or of a module's ``forward``, as few kernels, forward and backward.

    Fused functions that it calls become part of it, and all that is not a step runs in PyTorch between the kernels.

    >>> @fused
    ... def gated(x, weight):
    ...     return x * torch.sigmoid(steps.convolve(x, weight))
    >>> gated(torch.rand(1, 4, 8, 8), torch.rand(4, 1, 3, 3)).shape
    torch.Size([1, 4, 8, 8])
    """
    title = re.sub(r".*<locals>\.|\.forward$", "", getattr(function, "__qualname__", "function"))
    name = "_".join(re.findall(r"[A-Z]*[a-z0-9]+|[A-Z]+", title)).lower() or "function"

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _under_dynamo(function, args, kwargs)
        if (tape := current.tape) is None:
            return _run(function, name, args, kwargs)
        outer = tape.names[-1][1]
        tape.names.append((len(tape.entries), name))
        results = function(*wrapped(args), **kwargs)
        tape.names.append((len(tape.entries), outer))
        return results

    return call


def eagerly(function: Callable[P, R]) -> Callable[P, R]:
    """``function`` for use inside a fused function, where it needs real tensors. All steps before it are run first."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or current.tape is None:
            return function(*args, **kwargs)
        return wrapped(values.call(function, args, kwargs, at_once=True))

    return call


def _kernels_for(arguments: list[Any]) -> tuple[torch.device, str] | None:
    """The first tensor's device and backend, unless the function has to run as it is written."""
    tensors = [leaf for leaf in values.leaves(arguments) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if not tensors or (backend := backends.choose(tensors[0])) == "torch" or backends.is_transformed():
        return None
    if any(isinstance(argument, nn.Module) and _has_inner_hooks(argument) for argument in arguments):
        return None  # so that they get tensors. Fused submodules still run as kernels.
    return tensors[0].device, backend


def _has_inner_hooks(module: nn.Module) -> bool:
    everywhere = nn.modules.module._has_any_global_hook()
    for child in module._modules.values():
        if child is not None:
            hooks = (
                child._forward_hooks or child._forward_pre_hooks or child._backward_hooks or child._backward_pre_hooks
            )
            if everywhere or hooks or (child._modules and _has_inner_hooks(child)):
                return True
    return False


def _run(function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = real(args), real(kwargs)
    if (kernels := _kernels_for([*args, *kwargs.values()])) is None:
        return function(*args, **kwargs)
    mode = *kernels, torch.is_grad_enabled(), *kwargs
    call = Call(function, [*args, *kwargs.values()], mode)
    if (repeat := call.known()) is not None:
        return repeat(call.tensors)
    tape = current.tape = Tape(*kernels, name)
    try:
        results = function(*wrapped(args), **{key: wrapped(value) for key, value in kwargs.items()})
        tape.run(None if call.key is None else functools.partial(call.remember, results=results))
    finally:
        current.tape = None
    return real(results)


# torch.compile traces the function itself, and so guards on all that it reads. The graph that it finds is then fused.


def _under_dynamo(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if current.is_captured or _kernels_for([*args, *kwargs.values()]) is None:
        return function(*args, **kwargs)
    _keep_steps_whole()
    current.is_captured = True
    try:
        return torch.ops.higher_order.dynamo_bypassing_wrapper(_fused_graph, lambda: function(*args, **kwargs))
    finally:
        current.is_captured = False


def _fused_graph(graph: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: _run(graph, "compiled", args, {})


def _keep_steps_whole() -> None:
    torch.compiler.allow_in_graph([getattr(steps, name) for name in steps.__all__])


# What torch.compiler.assume_constant_result does, without importing the compiler: dynamo calls it as it traces.
_keep_steps_whole._dynamo_marked_constant = True  # type: ignore[attr-defined]
