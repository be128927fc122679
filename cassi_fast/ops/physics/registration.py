"""How a physics kernel becomes a PyTorch operator with a derivative."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cassi_fast.ops.backends import LIBRARY

_OPERATORS = torch.ops.cassi_fast
DISPERSION = "float[] offsets, bool vertical, str backend"
STENCIL = "Tensor table, int height, str backend"
Gradients = tuple[Tensor | None, ...]


def define(name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Registers an operator, and returns a way to call it that skips its derivative."""
    LIBRARY.define(name + signature)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cassi_fast::{name}", fake, lib=LIBRARY)
    operator = getattr(_OPERATORS, name).default

    def below_autograd(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    return below_autograd


def differentiable(name: str, apply: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
    """Gives an operator its derivative. Outside a compiler, the result gets there without a second dispatch."""
    operator = getattr(_OPERATORS, name).default

    def with_autograd(*arguments: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return apply(*arguments)
        return run(*arguments)

    def call(*arguments: Any) -> Any:
        return operator(*arguments) if torch.compiler.is_compiling() else with_autograd(*arguments)

    LIBRARY.impl(name, with_autograd, "Autograd")
    return call


def plain_gradients(
    definition: Callable[..., Tensor], saved: Sequence[Tensor | None], needs: Sequence[bool], gradient: Tensor
) -> Gradients:
    """Gradients that can be differentiated again, of those among ``definition``'s arguments that need one."""
    # Through aliases, each gradient leaves out the ways in which the inputs depend on each other.
    inputs: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in saved]
    wanted = [tensor for tensor, needed in zip(inputs, needs, strict=True) if needed]
    found = iter(torch.autograd.grad(definition(*inputs), wanted, gradient, create_graph=True))
    return tuple(next(found) if needed else None for needed in needs)
