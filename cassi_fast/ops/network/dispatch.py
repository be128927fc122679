"""Gives a plain function of small tensors hand-written Triton kernels, since on a GPU its launches are its cost."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import backends

F = TypeVar("F", bound=Callable[..., Any])


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], kernels: Any, *tensors: Tensor) -> Any:
        with torch.cuda.device_of(tensors[0]):
            results, kept = getattr(kernels, function.__name__)(*tensors)
        ctx.function, ctx.kernels, ctx.count = function, kernels, len(tensors)
        ctx.save_for_backward(*tensors, *kept)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():  # a gradient that is itself to be differentiated
            return None, None, *_plain_gradients(ctx.function, saved[: ctx.count], gradients)
        with torch.cuda.device_of(saved[0]), torch.autocast(saved[0].device.type, enabled=False):
            return None, None, *getattr(ctx.kernels, f"{ctx.function.__name__}_backward")(*saved, *gradients)


def _plain_gradients(function: Callable[..., Any], tensors: Sequence[Tensor], gradients: Sequence[Tensor]) -> Any:
    with backends.backend("torch"):
        _, pull_back = torch.func.vjp(function, *(tensor.float() for tensor in tensors))[:2]
    return pull_back(gradients[0].float() if len(gradients) == 1 else tuple(g.float() for g in gradients))


def triton_kernels(module: str) -> Callable[[F], F]:
    """On the Triton backend, call the function's namesake in that module of kernels.

    It returns the results, and a tuple of tensors to keep. NAME_backward takes the arguments, what was kept and the
    results' gradients. Under ``torch.compile`` the plain function runs, which the compiler fuses with its neighbours.
    """

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*tensors: Tensor) -> Any:
            first = tensors[0]
            plain = backends.choose(first) != "triton" or backends.is_transformed() or torch.compiler.is_compiling()
            if plain or first.numel() == 0:
                return function(*tensors)
            if devices := {tensor.device for tensor in tensors} - {first.device}:
                raise ValueError(f"{function.__name__} expected tensors on {first.device}, got one on {devices.pop()}")
            return _Differentiable.apply(function, backends.kernels(module), *tensors)

        return cast(F, call)

    return decorate
