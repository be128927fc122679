"""A call of GPU kernels, described well enough to repeat it on made-up values or in another process."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

PLAIN, DEFAULT = "plain", "default"  # what an operation can run as, besides its named tilings
ALIGNMENT = 16  # compilers and kernels tell apart addresses and sizes that are multiples of this


class Form(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int  # in bytes

    def resized(self, shape: Sequence[int], order: Iterable[int] | None = None, gap: int = 0) -> "Form":
        """Another shape, with the axes in ``order`` from the innermost; by default in their present order.

        ``gap`` unused elements follow each run of the innermost axis.
        """
        if order is None:
            moving = [axis for axis, stride in enumerate(self.strides) if stride]
            order = sorted(moving, key=lambda axis: (self.strides[axis], -axis))
        strides, stride = [0] * len(shape), 1
        for axis in order:
            strides[axis], stride, gap = stride, stride * shape[axis] + gap, 0
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def filled(self, scale: float | None, generator: torch.Generator) -> Tensor:
        """Normal values of that ``scale``, or without one, values between 0.5 and 1.5."""
        start = self.misalignment // self.dtype.itemsize
        count = start + 1 + sum(max(size - 1, 0) * step for size, step in zip(self.shape, self.strides, strict=True))
        values = torch.empty(count, dtype=self.dtype, device=generator.device)
        if scale is None:
            values.uniform_(0.5, 1.5, generator=generator)
        else:
            values.normal_(0, scale, generator=generator)
        return values.as_strided(self.shape, self.strides, start)


def described(arguments: Iterable[Any]) -> tuple[Any, ...]:
    """The arguments, with a `Form` in place of each tensor."""
    return tuple(
        [
            Form(a.shape, a.stride(), a.dtype, a.data_ptr() % ALIGNMENT) if isinstance(a, Tensor) else a
            for a in arguments
        ]
    )


def similar_size(size: int, least: int) -> int:
    """A size near ``least``, itself a multiple of `ALIGNMENT`, that takes the same paths through a kernel."""
    return size if size == 1 else least + size % ALIGNMENT


def weight_scale(shape: Sequence[int]) -> float | None:
    """The scale at which a matrix or filter keeps that of its input. A single value for each channel is positive."""
    inputs = math.prod(shape[1:])
    return None if inputs == 1 else inputs**-0.5


@dataclass(frozen=True)
class Operation(ABC):
    """Its ``repr`` identifies it on disk, so it is the same in every process."""

    name: str
    arguments: tuple[Any, ...]

    @abstractmethod
    def run(self, arguments: Sequence[Any], tiling: str) -> Sequence[Tensor]:
        """The results of the kernels."""

    @abstractmethod
    def plain(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        """The results of the definition."""

    def run_as(self, choice: str, arguments: Sequence[Any]) -> Sequence[Tensor]:
        return self.plain(arguments) if choice == PLAIN else self.run(arguments, choice)

    @property
    def needs_triton(self) -> bool:
        return True

    @property
    def precision(self) -> str:
        """That of its matrix products: "ieee", "tf32", or the name of a dtype."""
        return "ieee"

    @property
    def tilings(self) -> list[str]:
        return [DEFAULT]

    def reduced(self) -> Self:
        """A small call of the same kernels, which stands for all that reduce to it."""
        return self

    def scale(self, index: int) -> float | None:
        """That of made-up values for an argument, as `Form.filled` takes it."""
        return None

    def with_forms(self, forms: dict[int, Form]) -> Self:
        return replace(self, arguments=tuple(forms.get(index, old) for index, old in enumerate(self.arguments)))

    @property
    def forms(self) -> dict[int, Form]:
        return {index: form for index, form in enumerate(self.arguments) if isinstance(form, Form)}

    def made_up(self, device: torch.device, *, positive: bool = False) -> list[Any]:
        """Arguments that are the same every time, drawn without touching torch's own generators."""
        generator = torch.Generator(device).manual_seed(0)
        return [
            form.filled(None if positive else self.scale(index), generator) if isinstance(form, Form) else form
            for index, form in enumerate(self.arguments)
        ]
