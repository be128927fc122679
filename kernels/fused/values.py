"""The few kinds of value that the kernels compute. Each is one part of an image's channels, or a sum over pixels."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from cassi_fast.ops.fused.graph import Operand, in_order


class Op(Enum):
    LOAD = auto()  # the channels `part` of the image `operand`
    VIEW = auto()  # the channels `part` of the input, read from memory
    WEIGHT = auto()  # the vector in `packs`, at every pixel
    BORDER = auto()  # one channel: `factor` to the power of the borders that a pixel lies on
    SHARE = auto()  # one channel: 1 / the number of pixels
    MAP = auto()  # `formula` in the inputs, of which those with one channel broadcast
    ACROSS = auto()  # one channel: the "sum" or the "max", as `formula` says, of the input's channels
    WINDOW = auto()  # Σ over inputs and taps of a pixel times a vector; without `packs`, that pixel alone
    PRODUCT = auto()  # the same with matrices
    WEAVE = auto()  # four images of half the size give the four pixels of each 2 × 2 block
    # Sums over all pixels. Their one pack says where in which result each belongs.
    SUM = auto()  # of the input
    WINDOW_SUM = auto()  # for each tap, of the first input times the second at that tap
    PRODUCT_SUM = auto()  # the same for each pair of their channels


SUMS = Op.SUM, Op.WINDOW_SUM, Op.PRODUCT_SUM


class Taps(NamedTuple):
    """A rectangle of pixels, placed from the first pixel of an input that lies under a result's."""

    rows: int = 1
    columns: int = 1
    top: int = 0
    left: int = 0

    @property
    def size(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True, eq=False)
class Pack:
    """Elements of a weight in the order that a kernel wants: (taps, channels), or (taps, outputs, inputs).

    ``index`` holds their places in the flattened weight, and -1 for a zero.
    """

    operand: Operand
    index: np.ndarray

    @property
    def is_matrix(self) -> bool:
        return self.index.ndim == 3


@dataclass(frozen=True, eq=False)
class Value:
    op: Op
    inputs: tuple["Value", ...]
    channels: int
    level: int
    formula: str = ""
    keeps_zero: bool = False  # whether the formula gives 0 where all of its inputs are 0
    taps: Taps = Taps()  # noqa: RUF009 (a tuple)
    packs: tuple[Pack, ...] = ()
    operand: int = -1
    part: range = range(0)
    factor: float = 1.0
    mean: bool = False

    @property
    def stride(self) -> int:
        """Of the taps in the last input."""
        return 1 if self.op is Op.MAP else 2 ** max(0, self.level - self.inputs[-1].level)

    @property
    def tap_level(self) -> int:
        return self.level - self.stride.bit_length() + 1

    @property
    def moves(self) -> bool:
        """Whether it needs other pixels than its own."""
        return bool(self.inputs) and (self.op is Op.WEAVE or self.taps != Taps() or self.stride > 1)


ADD, MULTIPLY, COPY = "{0} + {1}", "{0} * {1}", "{0}"


def upstream(roots: Iterable[Value], stop: Callable[[Value], bool] = lambda value: False) -> list[Value]:
    """``roots`` and all that they depend on, inputs first. Values that ``stop`` the search are left out."""
    return in_order(roots, lambda value: [source for source in value.inputs if not stop(source)])
