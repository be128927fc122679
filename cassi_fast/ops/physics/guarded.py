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
    for job in ("measure", "spread", "project", "solve", "roll", "project_shots", "scatter", "gather")
}
SCENE = (16, 144)  # of a check, roughly
CONSTANT = 0.25  # the penalty of a check


@dataclass(frozen=True)
class _Job(Operation):
    job: str
    module: str

    @property
    def _names(self) -> list[str]:
        """Of the arguments. A list of masks is spread out among them, so that each has its own form."""
        names, shots = PARAMETERS[self.job], len(self.arguments) - len(PARAMETERS[self.job]) + 1
        return [*names[:-3], *["mask"] * shots, *names[-2:]] if "masks" in names else names

    def _call(self, module: Any, arguments: Sequence[Any], *stream: int) -> Sequence[Tensor]:
        if "masks" in PARAMETERS[self.job]:
            first = PARAMETERS[self.job].index("masks")
            arguments = [*arguments[:first], list(arguments[first:-2]), *arguments[-2:]]
        getattr(module, self.job)(*arguments, *stream)
        return arguments[: 2 if self.job.startswith("project") else 1]

    def run(self, arguments: Sequence[Any], tiling: str) -> Sequence[Tensor]:
        stream = torch._C._cuda_getCurrentRawStream(arguments[0].get_device()) if arguments[0].is_cuda else 0
        return self._call(backends.kernels(self.module), arguments, stream)

    def plain(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        return self._call(plain_jobs, arguments)

    @property
    def needs_triton(self) -> bool:
        return self.module == "physics"

    def scale(self, index: int) -> float | None:
        return None if self._names[index] in ("mask", "gram", "penalty") else 1.0

    def reduced(self) -> Self:
        names, (offsets, vertical) = self._names, self.arguments[-2:]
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


class _StencilJob(_Job):
    def made_up(self, device: torch.device, *, positive: bool = False) -> list[Any]:
        arguments = super().made_up(device, positive=positive)
        # Origins of a few pixels, so far from whole numbers that the check's noise moves no band.
        arguments[self._names.index("table")][:, :2].mul_(3).floor_().add_(0.5)
        return arguments

    def reduced(self) -> Self:
        forms = {
            index: form.resized([min(form.shape[0], 2), *form.shape[1:-2], *map(similar_size, form.shape[-2:], SCENE)])
            for index, form in self.forms.items()
            if self._names[index] != "table"
        }
        return self.with_forms(forms)


def _launch(job: str, module: str, *given: Any) -> None:
    if not given[0].numel():
        return
    arguments: list[Any] = []
    for name, argument in zip(PARAMETERS[job], given[:-1], strict=True):
        arguments += argument if name == "masks" else [tuple(argument) if name == "offsets" else argument]
    # The value of a penalty changes from call to call, and not the kernel with it.
    alike = described([CONSTANT if isinstance(argument, float) else argument for argument in arguments])
    kind = _StencilJob if "table" in PARAMETERS[job] else _Job
    guard.run(kind(f"the camera's {job}", alike, job, module), arguments, given[0].device)


@functools.cache
def module(name: str) -> SimpleNamespace:
    return SimpleNamespace(**{job: functools.partial(_launch, job, name) for job in PARAMETERS})
