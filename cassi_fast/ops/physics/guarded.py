"""The camera's CUDA or Triton kernels behind the guard, as a module with the same functions."""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor

from cassi_fast.ops import backends
from cassi_fast.ops.gpu import guard
from cassi_fast.ops.gpu.operation import Form, Operation, described, similar_size
from cassi_fast.ops.physics import plain_jobs
from cassi_fast.ops.physics.definitions import extent

PARAMETERS = {
    job: list(inspect.signature(getattr(plain_jobs, job)).parameters)
    for job in ("measure", "spread", "project", "solve", "roll")
}
SCENE = (16, 144)  # of a check, roughly
CONSTANT = 0.25  # the penalty of a check


@dataclass(frozen=True)
class _Job(Operation):
    job: str
    module: str

    def _results(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        return arguments[: 2 if self.job == "project" else 1]

    def run(self, arguments: Sequence[Any], tiling: str) -> Sequence[Tensor]:
        stream = torch._C._cuda_getCurrentRawStream(arguments[0].get_device()) if arguments[0].is_cuda else 0
        getattr(backends.kernels(self.module), self.job)(*arguments, stream)
        return self._results(arguments)

    def plain(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        getattr(plain_jobs, self.job)(*arguments)
        return self._results(arguments)

    @property
    def needs_triton(self) -> bool:
        return self.module == "physics"

    def scale(self, index: int) -> float | None:
        return None if PARAMETERS[self.job][index] in ("mask", "gram", "penalty") else 1.0

    def reduced(self) -> Self:
        names, (offsets, vertical) = PARAMETERS[self.job], self.arguments[-2:]
        planes = [form.shape for index, form in self.forms.items() if names[index] not in ("penalty", "scratch")]
        changes = []
        for axis, least in zip((-2, -1), SCENE, strict=True):
            is_along = axis == (-2 if vertical else -1)
            scene = max(shape[axis] for shape in planes) - extent(offsets) * is_along
            # A roll's offsets have been wrapped at its present length.
            changes.append(0 if is_along and self.job == "roll" else similar_size(scene, least) - scene)
        forms: dict[int, Form] = {}
        for index, form in self.forms.items():
            if names[index] == "scratch":
                (samples, rows, columns), masks = forms[0].shape, forms[1].shape[0]
                shape = [4 * (samples + masks) * rows * columns]
            else:
                shape = [min(form.shape[0], 2), *form.shape[1:]]
            if names[index] not in ("penalty", "scratch"):
                shape[-2:] = [size + change for size, change in zip(shape[-2:], changes, strict=True)]
            forms[index] = form.resized(shape)
        return self.with_forms(forms)


def _launch(job: str, module: str, *given: Any) -> None:
    *operands, offsets, vertical, _ = given
    if operands[0].numel():
        # The value of a penalty changes from call to call, and not the kernel with it.
        alike = [CONSTANT if isinstance(operand, float) else operand for operand in operands]
        operation = _Job(f"the camera's {job}", (*described(alike), tuple(offsets), vertical), job, module)
        guard.run(operation, given[:-1], operands[0].device)


@functools.cache
def module(name: str) -> SimpleNamespace:
    return SimpleNamespace(**{job: functools.partial(_launch, job, name) for job in PARAMETERS})
