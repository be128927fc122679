"""The guard's view of a fused operation's program, forward or backward."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self, cast

import torch
from torch import Tensor

from .. import backends
from ..fused.graph import Program, size_at
from ..fused.plain import evaluate
from . import guard
from .operation import DEFAULT, Form, Operation, described, weight_scale

BATCH, HEIGHT, WIDTH = 2, 37, 139  # of a check: several tiles each way, with a ragged last one


@dataclass(frozen=True)
class ProgramCall(Operation):
    """The arguments are the program's tensors, and then those for its results."""

    program: Program = field(repr=False, compare=False)
    key: str
    dtype: torch.dtype
    products: str

    def _split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        return arguments[: -len(self.program.results)], arguments[-len(self.program.results) :]

    def run(self, arguments: Sequence[Any], tiling: str) -> Sequence[Tensor]:
        kernels, (tensors, results) = backends.kernels("fused"), self._split(arguments)
        kernels.run(self.program, tensors, results, self.dtype, None if tiling == DEFAULT else kernels.TILINGS[tiling])
        return results

    def plain(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        return _evaluate_into(self.program, *self._split(arguments))

    @property
    def precision(self) -> str:
        return self.products

    @property
    def tilings(self) -> list[str]:
        return list(backends.kernels("fused").TILINGS)

    def _levels(self) -> dict[int, int]:
        """Those of the arguments that are images."""
        levels = {node.operand: node.level for node in self.program.nodes if node.operand is not None}
        results = enumerate(self.program.results, len(self.arguments) - len(self.program.results))
        return {0: 0} | levels | {index: node.level for index, node in results if not node.is_sum}

    def reduced(self) -> Self:
        coarsest, levels = self.program.coarsest, self._levels()
        height, width = ((size >> coarsest | 1) << coarsest for size in (HEIGHT, WIDTH))
        first_result = len(self.arguments) - len(self.program.results)
        shapes = dict(enumerate(self.program.result_shapes(BATCH, height, width), first_result))
        weights = {weight.index: weight for node in self.program.nodes for weight in node.weights}

        def reduced(index: int, form: Form) -> Form:
            if index in levels:
                return _image_like(form, (BATCH, form.shape[1], *(size_at(n, levels[index]) for n in (height, width))))
            if index in weights:
                shape = (BATCH, *form.shape[1:]) if weights[index].per_sample else form.shape
            else:  # a sum over pixels, or an operand that no step reads
                shape = shapes.get(index, (1,) * len(form.shape))
            return form.resized(shape, reversed(range(len(shape))))

        return self.with_forms({index: reduced(index, form) for index, form in self.forms.items()})

    def scale(self, index: int) -> float | None:
        weights = [weight for node in self.program.nodes for weight in node.weights if weight.index == index]
        return weight_scale(weights[0].shape) if weights else 1.0


def _image_like(form: Form, shape: tuple[int, ...]) -> Form:
    """An image of another size, for which the generator writes the same kernels."""
    image = torch.empty_strided(form.shape, form.strides, device="meta")
    if image.is_contiguous(memory_format=torch.channels_last):
        return form.resized(shape, (1, 3, 2, 0))
    if form.strides[3] == 1:
        return form.resized(shape, (3, 2, 1, 0), gap=0 if image.is_contiguous() else 1)
    return form.resized(shape, (1, 3, 2, 0), gap=1)


def _evaluate_into(program: Program, tensors: Sequence[Tensor | None], results: Sequence[Tensor]) -> Sequence[Tensor]:
    for result, value in zip(results, evaluate(program, tensors), strict=True):
        result.copy_(value)
    return results


def run(program: Program, tensors: Sequence[Tensor | None], results: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Fill ``results``, as the kernels' own ``run`` does."""
    if not guard.has_triton():
        _evaluate_into(program, tensors, results)
        return
    arguments, device = [*tensors, *results], cast(Tensor, tensors[0]).device
    precision = backends.kernels("fused").precision_of(dtype, device)
    guard.run(
        ProgramCall(program.name, described(arguments), program, program.key, dtype, precision), arguments, device
    )
