"""Gives a plain function of small tensors hand-written Triton kernels, since on a GPU its launches are its cost."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from .. import backends
from ..gpu import guard
from ..gpu.operation import PLAIN, Operation, described, weight_scale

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


@dataclass(frozen=True)
class _Call(Operation):
    """The guard's view of a call. Its results are followed by the gradients of the arguments ``wanted``."""

    function: Any = field(repr=False)  # as decorated, which is how another process finds it
    module: str
    wanted: tuple[int, ...]
    allows_tf32: bool  # in PyTorch's own products, which give the weights' gradients

    def run(self, arguments: Sequence[Any], tiling: str) -> Sequence[Tensor]:
        kernels = functools.partial(_Differentiable.apply, self.function.__wrapped__, backends.kernels(self.module))
        return self._with_gradients(kernels, arguments)

    def plain(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        return self._with_gradients(functools.partial(_plain, self.function.__wrapped__), arguments)

    def _with_gradients(self, function: Callable[..., Any], arguments: Sequence[Tensor]) -> list[Tensor]:
        tensors = [tensor.detach().requires_grad_(index in self.wanted) for index, tensor in enumerate(arguments)]
        with torch.enable_grad():
            results = tree_leaves(function(*tensors))
        if not self.wanted:
            return results
        varying = [result for result in results if result.requires_grad]
        generator = torch.Generator(tensors[0].device).manual_seed(1)
        probes = [torch.randn(r.shape, generator=generator, device=r.device).to(r.dtype) for r in varying]
        return [*results, *torch.autograd.grad(varying, [tensors[index] for index in self.wanted], probes)]

    @property
    def precision(self) -> str:
        return "tf32" if self.wanted and self.allows_tf32 else "ieee"

    def scale(self, index: int) -> float | None:
        shape = self.arguments[index].shape
        return weight_scale(shape if len(shape) == 4 else shape[-2:])


def _plain(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """In the place of the kernels, which compute in float32 whatever autocast says."""
    dtypes = [tensor.dtype for tensor in tensors]
    wide = functools.reduce(torch.promote_types, dtypes, torch.float32)
    with backends.backend("torch"), torch.autocast(tensors[0].device.type, enabled=False):
        results = function(*(tensor.to(wide) for tensor in tensors))
    return tree_map(lambda result: result.to(functools.reduce(torch.promote_types, dtypes)), results)


def triton_kernels(module: str) -> Callable[[F], F]:
    """On the Triton backend, call the function's namesake in that module of kernels.

    It returns the results, and a tuple of tensors to keep. NAME_backward takes the arguments, what was kept and the
    results' gradients. Under ``torch.compile`` the plain function runs, which the compiler fuses with its neighbours.
    """

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*tensors: Tensor) -> Any:
            first = tensors[0]
            backend = backends.choose(first)
            if backend == "torch" or backends.is_transformed() or torch.compiler.is_compiling() or first.numel() == 0:
                return function(*tensors)
            if backend == "native":  # casting such small tensors takes longer than multiplying them
                return _plain(function, *tensors) if torch.is_autocast_enabled("cpu") else function(*tensors)
            if devices := {tensor.device for tensor in tensors} - {first.device}:
                raise ValueError(f"{function.__name__} expected tensors on {first.device}, got one on {devices.pop()}")
            if backend == "guarded":
                wanted = tuple(i for i, t in enumerate(tensors) if t.requires_grad and torch.is_grad_enabled())
                allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
                operation = _Call(function.__name__, described(tensors), call, module, wanted, allows_tf32)
                if guard.choose(operation, first.device) == PLAIN:
                    return _plain(function, *tensors)
            return _Differentiable.apply(function, backends.kernels(module), *tensors)

        return cast(F, call)

    return decorate
