"""What a generated function may be given, and where each comes from when it is launched."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .values import Pack, Value


class Layout(NamedTuple):
    """As much of a tensor as a kernel is compiled for; none of it depends on the image's size."""

    dtype: torch.dtype
    pitch: int | None = None  # the elements from one pixel to the next, if it is a dense channels-last image
    planar: bool = False  # whether columns are adjacent


@dataclass(frozen=True)
class Given:
    """One of the call's tensors: the operands, and then the results."""

    number: int


@dataclass(frozen=True)
class Stride:
    tensor: Given
    axis: int


@dataclass(frozen=True)
class Scratch:
    """A channels-last image that one launch hands to a later one."""

    value: Value
    layout: Layout


@dataclass(frozen=True)
class Partial:
    """A sum's rows of partial sums, one for each part of each sample."""

    value: Value


@dataclass(frozen=True)
class Packed:
    pack: Pack


@dataclass(frozen=True)
class Places:
    """Where a pack's elements lie in one sample of its weight."""

    pack: Pack


@dataclass(frozen=True)
class Count:
    """A field of a task's `Division`."""

    name: str


class Division(NamedTuple):
    """A task divides a sample into ``parts``, each a ``run`` of tiles. A row of the image has ``across`` tiles."""

    height: int
    width: int
    across: int
    run: int
    parts: int


Argument = Given | Stride | Scratch | Partial | Packed | Places | Count
