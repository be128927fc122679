"""Turns a function of `steps` into an operation: tracing, registration, autograd and the choice of backend."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, ParamSpec, TypeVar, cast, get_args

import torch
from torch import Tensor

from .. import backends
from ..gpu import programs
from ..memory import new_result
from . import native
from .gradients import backward_of
from .graph import REDUCTIONS, Node, Operand, Program, is_per_sample, program_of, size_at

Image = Annotated[Tensor, "image"]
Weight = Annotated[Tensor, "weight"]

Tensors = Sequence[Tensor | None]
Spec = tuple[torch.Size, torch.dtype, torch.device]
Specs = tuple[Spec | None, ...]
Layout = tuple[tuple[int, ...] | None, ...]
Results = list[tuple[tuple[int, ...], torch.dtype]]
P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Definition:
    """A fused operation's function, its operands' names and kinds, and its options' defaults."""

    function: Callable[..., Any]
    name: str
    operands: Sequence[str]
    is_image: Sequence[bool]
    options: dict[str, int]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Definition":
        parameters = inspect.signature(function).parameters.values()
        operands = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
        is_image = [Image in (p.annotation, *get_args(p.annotation)) for p in operands]
        options = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        return cls(function, function.__name__, [p.name for p in operands], is_image, options)

    def plain(self, tensors: Tensors, options: Sequence[int]) -> tuple[Tensor, ...]:
        results = self.function(*tensors, **dict(zip(self.options, options, strict=True)))
        return results if isinstance(results, tuple) else (results,)

    def layout(self, specs: Specs) -> Layout:
        """What a program depends on: each image's channels and level, and each weight's axes without the batch."""
        first, _, home = cast(Spec, specs[0])
        layout: list[tuple[int, ...] | None] = []
        for name, is_image, spec in zip(self.operands, self.is_image, specs, strict=True):
            if spec is None:
                layout.append(None)
                continue
            shape, dtype, device = spec
            per_sample = is_image or is_per_sample(len(shape))
            if device != home or not dtype.is_floating_point:
                raise ValueError(f"{self.name} expected {name} as floats on {home}, got {dtype} on {device}")
            if len(shape) not in ((4,) if is_image else range(1, 6)) or (per_sample and shape[0] != first[0]):
                raise ValueError(f"{self.name} expected {name} to fit a batch {tuple(first)}, got {tuple(shape)}")
            if is_image:
                layout.append((int(shape[1]), self._level(name, shape, first)))
            else:
                layout.append((per_sample, *map(int, shape[per_sample:])))
        return tuple(layout)

    def _level(self, name: str, image: torch.Size, first: torch.Size) -> int:
        for level in (0, 1, -1, 2, -2):
            coarse, fine = (image, first) if level >= 0 else (first, image)
            if all(size_at(coarse[axis], -abs(level)) == fine[axis] for axis in (2, 3)):
                return level
        raise ValueError(f"{self.name} expected {name} to fit images {tuple(first)}, got {tuple(image)}")


DEFINITIONS: dict[str, Definition] = {}


@functools.cache
def trace(name: str, layout: Layout, options: tuple[int, ...], wanted: tuple[int, ...] = ()) -> Program:
    """The forward program, or the backward one for the gradients of the operands ``wanted``."""
    if wanted:
        return backward_of(trace(name, layout, options), wanted).program
    definition = DEFINITIONS[name]
    symbols: list[Any] = [None] * len(layout)
    for index, (is_image, axes) in enumerate(zip(definition.is_image, layout, strict=True)):
        if axes is not None and is_image:
            symbols[index] = Node("load", (), axes[0], axes[1], operand=index)
        elif axes is not None:
            symbols[index] = Operand(index, axes[1:], bool(axes[0]))
    return program_of(definition.name, len(layout), cast(Any, definition.plain(symbols, options)))


def _prepare(
    name: str, specs: Specs, options: tuple[int, ...], wanted: tuple[int, ...], dtype: torch.dtype
) -> tuple[Program, Results]:
    """The program for a call, and its results' shapes and dtypes."""
    definition = DEFINITIONS[name]
    program = trace(name, definition.layout(specs[: len(definition.operands)]), options, wanted)
    if wanted:
        dtypes = [cast(Spec, specs[index])[1] for index in wanted]
    else:
        dtypes = [torch.float32 if node.kind in REDUCTIONS else dtype for node in program.results]
    batch, _, height, width = cast(Spec, specs[0])[0]
    return program, list(zip(program.result_shapes(batch, height, width), dtypes, strict=True))


prepare_once = functools.lru_cache(4096)(_prepare)


def specs_of(tensors: Tensors) -> Specs:
    return tuple([None if tensor is None else (tensor.shape, tensor.dtype, tensor.device) for tensor in tensors])


def _empty_results(program: Program, results: Results, tensors: Tensors, backend: str) -> list[Tensor]:
    device = cast(Tensor, tensors[0]).device
    formats = [torch.contiguous_format if backend == "native" else _gpu_format(n, tensors) for n in program.results]
    return [
        torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format)
        for (shape, dtype), memory_format in zip(results, formats, strict=True)
    ]


def _gpu_format(result: Node, tensors: Tensors) -> torch.memory_format:
    """Channels-last, in which a stencil's shifted loads stay aligned. A residual keeps its format, as in PyTorch."""
    terms = result.inputs if result.kind == "add" else ()
    is_planar = any(cast(Tensor, tensors[term.operand]).is_contiguous() for term in terms if term.operand is not None)
    return torch.contiguous_format if is_planar or result.kind in REDUCTIONS else torch.channels_last


def _launch(
    name: str, tensors: Tensors, options: Sequence[int], wanted: Sequence[int], dtype: torch.dtype, backend: str
) -> list[Tensor]:
    program, shapes = prepare_once(name, specs_of(tensors), tuple(options), tuple(wanted), dtype)
    if backend == "native":
        results = [new_result(cast(Tensor, tensors[0]), *result) for result in shapes]
        native.run(program, tensors, results)
    else:
        results = _empty_results(program, shapes, tensors, backend)
        (programs if backend == "guarded" else backends.kernels("fused")).run(program, tensors, results, dtype)
    return results


def _fake(
    name: str, tensors: Tensors, options: Sequence[int], wanted: Sequence[int], dtype: torch.dtype, backend: str
) -> list[Tensor]:
    # Symbolic sizes cannot be cached.
    program, shapes = _prepare(name, specs_of(tensors), tuple(options), tuple(wanted), dtype)
    return _empty_results(program, shapes, tensors, backend)


backends.LIBRARY.define(
    "fused(str name, Tensor?[] tensors, int[] options, int[] wanted, ScalarType dtype, str backend) -> Tensor[]"
)
backends.LIBRARY.impl("fused", _launch, "CompositeExplicitAutograd")
torch.library.register_fake("cassi_fast::fused", _fake, lib=backends.LIBRARY)
_operator = torch.ops.cassi_fast.fused.default


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[str, list[int], torch.dtype, str], *tensors: Tensor | None) -> tuple[Tensor, ...]:
        name, options, dtype, backend = ctx.call = call
        ctx.save_for_backward(*tensors)
        return tuple(_operator(name, list(tensors), options, [], dtype, backend))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        name, options, dtype, backend = ctx.call
        tensors = ctx.saved_tensors
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        if torch.is_grad_enabled():  # a gradient that is itself to be differentiated
            found = _plain_gradients(DEFINITIONS[name], tensors, options, wanted, gradients)
        else:
            found = _operator(name, [*tensors, *gradients], options, wanted, dtype, backend)
        by_index = dict(zip(wanted, found, strict=True))
        return None, *(by_index.get(index) for index in range(len(tensors)))


def _plain_gradients(
    definition: Definition, tensors: Tensors, options: list[int], wanted: list[int], gradients: Sequence[Tensor]
) -> Sequence[Tensor]:
    # New nodes in autograd's graph, so that nothing flows from one operand into another that it was made from.
    operands: list[Any] = [None if tensor is None else tensor.float().view_as(tensor) for tensor in tensors]
    pairs = [pair for pair in zip(definition.plain(operands, options), gradients, strict=True) if pair[0].requires_grad]
    results, gradients = zip(*pairs, strict=True)
    return torch.autograd.grad(results, [operands[index] for index in wanted], gradients, create_graph=True)


def apply(name: str, tensors: Tensors, options: list[int], backend: str) -> Sequence[Tensor]:
    first = cast(Tensor, tensors[0])
    # The native kernels compute in float32, so a narrower result would only cost conversions.
    narrowed = backend != "native" and torch.is_autocast_enabled(first.device.type)
    dtype = torch.get_autocast_dtype(first.device.type) if narrowed else first.dtype
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        return _Differentiable.apply((name, options, dtype, backend), *tensors)
    return _operator(name, tensors, options, [], dtype, backend)


class _Deferral(threading.local):
    def __init__(self) -> None:
        self.to: Callable[..., Sequence[Any]] | None = None


_deferral = _Deferral()


@contextmanager
def deferring(to: Callable[..., Sequence[Any]]) -> Iterator[None]:
    """Hand this thread's fused calls ``to(name, operands, options)`` instead of running them."""
    _deferral.to = to
    try:
        yield
    finally:
        _deferral.to = None


def fused(function: Callable[P, R]) -> Callable[P, R]:
    """Run ``function`` as one kernel, forward and backward.

    Its positional parameters are `Image` (the first always is) or `Weight`, and may default to None. Its keyword-only
    parameters are integers or booleans. It returns one result or a tuple of several.
    """
    definition = DEFINITIONS[function.__name__] = Definition.of(function)
    name, operands, defaults = definition.name, definition.operands, definition.options

    @functools.wraps(function)
    def call(*given: Any, **named: Any) -> Any:
        first, defer = given[0], _deferral.to
        backend = "torch" if isinstance(first, Node) else "triton" if defer else backends.choose(first)
        if backend == "torch" or backends.is_transformed() or 0 in first.shape:
            return function(*given, **named)
        tensors = [*given, *(named.pop(operand, None) for operand in operands[len(given) :])]
        options = [int(named.pop(option, default)) for option, default in defaults.items()]
        if named:
            raise TypeError(f"{name} got unexpected arguments {list(named)}")
        results = defer(name, tensors, options) if defer else apply(name, tensors, options, backend)
        return results[0] if len(results) == 1 else tuple(results)

    return call
