"""Runs a program on a back end, with autograd, and as a registered operator where PyTorch has to see it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends import KERNEL_DTYPES
from ..gpu import programs
from ..memory import new_result
from . import native
from .gradients import backward_of
from .graph import PROGRAMS, Node, Program
from .plain import evaluate

Dtypes = Sequence[torch.dtype]


class Launch(NamedTuple):
    """Takes a program's operands, and returns its results as ``dtypes``."""

    program: Program
    dtypes: Dtypes
    backend: str

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        program, dtypes, backend = self
        first = tensors[0]
        dtype = first.dtype
        if torch.is_autocast_enabled(first.device.type):
            dtype = torch.get_autocast_dtype(first.device.type)
            if backend != "native":  # whose images are float32, so that a narrower result would only cost conversions
                dtypes = [own if node.is_sum else dtype for node, own in zip(program.results, dtypes, strict=True)]
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
            return _Differentiable.apply((program.key, dtypes, dtype, backend), *tensors)
        return _dispatch(program.key, tensors, dtypes, dtype, backend)


def _shapes(program: Program, first: Tensor) -> list[tuple[int, ...]]:
    batch, _, height, width = first.shape
    return program.result_shapes(batch, height, width)


def _empty_results(key: str, tensors: Sequence[Tensor], dtypes: Dtypes, _: torch.dtype, backend: str) -> list[Tensor]:
    program, first = PROGRAMS[key], tensors[0]
    formats = [torch.contiguous_format if backend == "native" else _gpu_format(n, tensors) for n in program.results]
    return [
        torch.empty(shape, dtype=dtype, device=first.device, memory_format=memory_format)
        for shape, dtype, memory_format in zip(_shapes(program, first), dtypes, formats, strict=True)
    ]


def _gpu_format(result: Node, tensors: Sequence[Tensor]) -> torch.memory_format:
    """Channels-last, in which a stencil's shifted loads stay aligned. A residual keeps its format, as in PyTorch."""
    terms = result.inputs if result.kind == "add" else ()
    is_planar = any(tensors[term.operand].is_contiguous() for term in terms if term.operand is not None)
    return torch.contiguous_format if is_planar or result.is_sum else torch.channels_last


def _run(key: str, tensors: Sequence[Tensor], dtypes: Dtypes, dtype: torch.dtype, backend: str) -> list[Tensor]:
    program, first = PROGRAMS[key], tensors[0]
    # The kernels read memory, which does not hold these tensors' values.
    tensors = [tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor for tensor in tensors]
    if backend == "native":
        results = [new_result(first, shape, own) for shape, own in zip(_shapes(program, first), dtypes, strict=True)]
        native.run(program, tensors, results, dtype)
    else:
        results = _empty_results(key, tensors, dtypes, dtype, backend)
        (programs if backend == "guarded" else backends.kernels("fused")).run(program, tensors, results, dtype)
    return results


def _with_numbered_dtypes(function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    return lambda key, tensors, numbers, *rest: function(key, tensors, [KERNEL_DTYPES[n] for n in numbers], *rest)


backends.LIBRARY.define("fused(str key, Tensor[] tensors, int[] dtypes, ScalarType dtype, str backend) -> Tensor[]")
backends.LIBRARY.impl("fused", _with_numbered_dtypes(_run), "CompositeExplicitAutograd")
torch.library.register_fake("cassi_fast::fused", _with_numbered_dtypes(_empty_results), lib=backends.LIBRARY)
_PLAIN_TYPES = {Tensor, torch.nn.Parameter}


def _dispatch(key: str, tensors: Sequence[Tensor], dtypes: Dtypes, dtype: torch.dtype, backend: str) -> list[Tensor]:
    """PyTorch's dispatcher costs as much as a small program, so it is left out unless something listens there."""
    is_watched = torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled()
    if is_watched or set(map(type, tensors)) - _PLAIN_TYPES:
        return torch.ops.cassi_fast.fused.default(key, tensors, list(map(KERNEL_DTYPES.index, dtypes)), dtype, backend)
    return _run(key, tensors, dtypes, dtype, backend)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[str, Dtypes, torch.dtype, str], *tensors: Tensor) -> tuple[Tensor, ...]:
        key, dtypes, dtype, backend = ctx.call = call
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(_dispatch(key, tensors, dtypes, dtype, backend))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        key, _, dtype, backend = ctx.call
        forward, tensors = PROGRAMS[key], ctx.saved_tensors
        wanted = tuple([index for index, needed in enumerate(ctx.needs_input_grad[1:]) if needed])
        unused = tuple([number for number, gradient in enumerate(gradients) if gradient is None])
        given = [gradient for gradient in gradients if gradient is not None]
        program, owners = backward_of(forward, wanted, unused)
        is_batched = any(map(torch._C._functorch.is_legacy_batchedtensor, given))
        terms: Sequence[Tensor] = ()
        if owners and (torch.is_grad_enabled() or is_batched or backends.is_transformed()):
            owners = tuple(dict.fromkeys(owners))
            terms = _plain_gradients(forward, tensors, owners, gradients)
        elif owners:
            terms = _dispatch(program.key, [*tensors, *given], [tensors[i].dtype for i in owners], dtype, backend)
        found: list[Tensor | None] = [None] * len(tensors)
        for index, term in zip(owners, terms, strict=True):
            found[index] = term if (total := found[index]) is None else total + term
        return None, *found


def _plain_gradients(
    program: Program, tensors: Sequence[Tensor], wanted: Sequence[int], gradients: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """Gradients that can be differentiated, batched or counted in their turn."""
    with torch.enable_grad():
        # New nodes in autograd's graph, so that nothing flows from one operand into another that it was made from.
        operands = [tensor.view_as(tensor) for tensor in tensors]
        pairs = zip(evaluate(program, operands), gradients, strict=True)
    results, given = zip(*((a, b) for a, b in pairs if a.requires_grad and b is not None), strict=True)
    inputs = [operands[index] for index in wanted]
    return torch.autograd.grad(results, inputs, given, create_graph=torch.is_grad_enabled())
