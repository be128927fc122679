"""The row steps of a program on the CPU, and the buffers between them. csrc/common/plan.h reads these."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Ring(NamedTuple):
    level: int = 0
    channels: int = 0
    offset: int = 0
    depth: int = 1
    slot: int = 0
    mover: int = -1
    first: int = 0
    turn: int = 0


class WeightShape(NamedTuple):
    tensor: int
    outputs: int
    inputs: int
    rows: int
    columns: int


@dataclass(eq=False)
class Buffer:
    level: int
    channels: int
    writers: list["Step"] = field(default_factory=list)
    offset: int = 0
    depth: int = 1
    slot: int = 0  # if it lies in another buffer's ring, that one's channels
    turn: int = 0
    mover: int = -1

    def lie_on(self, other: "Buffer", rows_up: int) -> None:
        self.offset, self.depth, self.slot = other.offset, other.depth, other.slot or other.channels
        self.turn = (other.turn - rows_up) % other.depth


@dataclass(frozen=True)
class View:
    """Some channels of a buffer."""

    buffer: Buffer
    start: int
    channels: int

    @property
    def ring(self) -> Ring:
        buffer = self.buffer
        return Ring(
            buffer.level,
            self.channels,
            buffer.offset + self.start,
            buffer.depth,
            buffer.slot or buffer.channels,
            buffer.mover,
            self.start,
            buffer.turn,
        )

    def part(self, start: int, channels: int) -> "View":
        return View(self.buffer, self.start + start, channels)

    def writers(self) -> list["Step"]:
        return [step for step in self.buffer.writers if step.out is not None and self.overlaps(step.out)]

    def overlaps(self, other: "View") -> bool:
        return other.start < self.start + self.channels and self.start < other.start + other.channels


@dataclass(eq=False)
class Step:
    """As ``Step`` in csrc/common/plan.h. A convolution's second input is added to its result.

    Attributes:
        reaches: the rows and columns read of each input around a pixel, at the finer of the two levels.
        ahead: the finest rows below its own that it may do at once.
        overwrites: the inputs that its result may be written over, at the first row that it reads.
    """

    kind: str
    level: int
    inputs: list[View]
    out: View | None = None
    reaches: Sequence[tuple[int, int]] = ()
    ahead: int = 0
    overwrites: Sequence[View] = ()
    image: int = -1
    weight: WeightShape | None = None
    bias: WeightShape | None = None
    groups: int = 1
    factor: float = 1.0
    transposed: bool = False
    mean: bool = False
    per_sample: bool = False
    padded: bool = False
    lag: int = 0
    margin: int = 0
    halo: int = 0

    @property
    def ring(self) -> Ring:
        return Ring() if self.out is None else self.out.ring

    def reach(self, position: int) -> tuple[int, int]:
        """The finest rows and columns that this step reads of an input, beyond those under its own pixel."""
        rows, columns = self.reaches[position] if position < len(self.reaches) else (0, 0)
        pixel = 2 ** min(self.level, self.inputs[position].buffer.level)
        return rows * pixel, columns * pixel

    def reads(self) -> Iterator[tuple[View, int, int]]:
        """For each input: the view, and the first and last row read, in finest rows from this step's own."""
        for position, view in enumerate(self.inputs):
            own, theirs, reach = 2**self.level, 2**view.buffer.level, self.reach(position)[0]
            tops = range(0, max(own, theirs), own)
            first = min((top - reach) // theirs * theirs - top for top in tops)
            last = max((top + own - 1 + reach) // theirs * theirs - top for top in tops)
            yield view, first, last + self.ahead
