"""A tile's pixels and channels, and the loads and stores that they address."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from .arguments import Count, Given, Layout, Scratch, Stride
from .source import Source, Term


class Shape(NamedTuple):
    """A tile: ``rows`` × ``columns`` pixels or, with no rows, that many that follow each other in memory.

    With ``by_phase`` it lists the first pixel of every 2 × 2 block, then the second, and so on. A thread then holds
    whole blocks, which is how windows compute them.
    """

    rows: int
    columns: int
    by_phase: bool = False

    @property
    def pixels(self) -> int:
        return max(self.rows, 1) * self.columns


@dataclass(frozen=True)
class Pixels:
    """One pixel for each of a tile's ``lanes``: (y · scale + dy, x · scale + dx) in an image at ``level``.

    A tile's own pixels are its lanes at the task's level. Its ``blocks`` are lanes one level coarser.
    """

    tile: Term
    level: int
    blocks: bool = False
    dy: Term = 0
    dx: Term = 0

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.tile, self.dy, self.dx


class Chunk(NamedTuple):
    """A tile's columns: ``width`` channels from ``start``."""

    start: Term
    width: int


ONLY_CHANNEL = Chunk(0, 1)


class Home(NamedTuple):
    """Where a value lies: the channels ``part`` of a tensor."""

    tensor: Given | Scratch
    layout: Layout
    part: range


class Tiles:
    """Writes index arithmetic: a 64-bit address for each tile, and small offsets from it for the lanes."""

    def __init__(self, source: Source, shape: Shape, level: int, sample: str) -> None:
        self.source, self.shape, self.level, self.sample = source, shape, level, sample
        self.let, self.plus, self.times = source.let, source.plus, source.times

    def count(self, name: str) -> str:
        return self.source.parameter(Count(name))

    def size(self, axis: int, level: int) -> str:
        size, coarser = self.count(("height", "width")[axis]), level - self.level
        return size if coarser == 0 else self.let("{} >> {}" if coarser > 0 else "{} << {}", size, abs(coarser))

    def lanes(self, at: Pixels) -> int:
        return self.shape.pixels // (4 if at.blocks else 1)

    def is_whole(self, at: Pixels) -> bool:
        return at == Pixels(at.tile, self.level)

    def phases(self, at: Pixels) -> list[Pixels]:
        return [replace(at, blocks=True, dy=y, dx=x) for y in range(2) for x in range(2)]

    def joined(self, phases: list[str], width: int) -> str:
        """A whole tile from those of its `phases`."""
        (rows, columns, by_phase), pixels = self.shape, self.shape.pixels
        a, b, c, d = (self.let("tl.broadcast_to({}, ({}, {}))", phase, pixels // 4, width) for phase in phases)
        both = self.let("tl.join(tl.join({}, {}), tl.join({}, {}))", a, b, c, d)  # (block, channel, x, y)
        if by_phase:
            return self.let("{}.permute(3, 2, 0, 1).reshape({}, {})", both, pixels, width)
        spread = self.let("{}.reshape({}, {}, {}, 2, 2)", both, rows // 2, columns // 2, width)
        return self.let("{}.permute(0, 4, 1, 3, 2).reshape({}, {})", spread, pixels, width)

    def moved(self, at: Pixels, level: int, dy: Term, dx: Term) -> Pixels:
        """The pixels (dy, dx) from the first ones of an image at ``level`` that lie under ``at``."""
        scale = 2 ** (at.level - level)
        return Pixels(
            at.tile, level, at.blocks, self.plus(self.times(at.dy, scale), dy), self.plus(self.times(at.dx, scale), dx)
        )

    def _origin(self, at: Pixels, axis: int) -> Term:
        """The tile's first row or column."""
        index = self.let(("{} // {}", "{} % {}")[axis], at.tile, self.count("across"))
        return self.times(index, int(self.shape[axis] * 2.0 ** (self.level - at.level)))

    def _lane(self, at: Pixels, axis: int) -> Term:
        """Each lane's row or column from there, before it is moved."""
        (_, columns, by_phase), blocks = self.shape, self.shape.pixels // 4
        lane = self.let("tl.arange(0, {})[:, None]", self.lanes(at))
        if at.blocks or not by_phase:
            place = self.let(("{} // {}", "{} % {}")[axis], lane, columns // (2 if at.blocks else 1))
        else:
            template = ("{0} % {1} // {2} * 2 + {0} // {1} // 2", "{0} % {2} * 2 + {0} // {1} % 2")[axis]
            place = self.let(template, lane, blocks, columns // 2)
        return self.times(place, 2 ** (self.level + at.blocks - at.level))

    def place(self, at: Pixels, axis: int) -> Term:
        return self.plus(self._origin(at, axis), self._lane(at, axis), (at.dy, at.dx)[axis])

    def _flat(self, at: Pixels) -> tuple[Term, str, str]:
        """A tile's first pixel, its lanes, and the pixels of a sample."""
        lane = self.let("tl.arange(0, {})[:, None]", self.shape.pixels)
        count = self.let("{}.to(tl.int64) * {}", self.size(0, at.level), self.size(1, at.level))
        return self.let("tl.cast({}, tl.int64) * {}", at.tile, self.shape.pixels), lane, count

    def inside(self, at: Pixels) -> str:
        if not self.shape.rows:
            first, lane, count = self._flat(at)
            return self.let("{} < tl.minimum({} - {}, {}).to(tl.int32)", lane, count, first, self.shape.pixels)
        # Without a sign, one comparison finds both borders.
        rows, columns = (
            self.let("{}.to(tl.uint32) < {}.to(tl.uint32)", self.place(at, axis), self.size(axis, at.level))
            for axis in range(2)
        )
        return self.let("{} & {}", rows, columns)

    def columns(self, width: int) -> str:
        return self.let("tl.arange(0, {})[None, :]", width)

    def valid(self, chunk: Chunk, channels: int) -> str | None:
        """Which columns lie within that many channels, unless all do."""
        if channels % chunk.width == 0:
            return None
        return self.let("{} < {}", self.plus(self.columns(chunk.width), chunk.start), channels)

    def _address(self, home: Home, at: Pixels, chunk: Chunk) -> Term:
        let, plus, times = self.let, self.plus, self.times
        tensor, pitch, step = self.source.parameter(home.tensor), home.layout.pitch, home.part.step
        columns, start = times(self.columns(chunk.width), step), times(chunk.start, step)
        if isinstance(home.tensor, Given) and pitch is None:
            given = (
                let("{}.to(tl.int64)", self.source.parameter(Stride(home.tensor, axis)))
                for axis in range(4 - home.layout.planar)
            )
            sample, channel, row, column, *_ = *given, 1
            pixels = plus(
                tensor, times(self.sample, sample), times(self.place(at, 0), row), times(self.place(at, 1), column)
            )
            return plus(pixels, times(plus(columns, start, home.part.start), channel))
        assert pitch is not None
        if not self.shape.rows:
            first, lane, count = self._flat(at)
            corner = plus(times(self.sample, count), first)
        else:
            height, width = self.size(0, at.level), self.size(1, at.level)
            corner = plus(times(plus(times(self.sample, height), self._origin(at, 0)), width), self._origin(at, 1))
            lane = plus(times(plus(self._lane(at, 0), at.dy), width), self._lane(at, 1))
        row = plus(plus(tensor, times(corner, pitch)), plus(times(lane, pitch), columns))
        return plus(row, start, times(at.dx, pitch), home.part.start)

    def _mask(self, home: Home, at: Pixels, chunk: Chunk) -> str:
        valid = self.valid(chunk, len(home.part))
        return self.inside(at) if valid is None else self.let("{} & {}", self.inside(at), valid)

    def load(self, home: Home, at: Pixels, chunk: Chunk) -> str:
        """In the tensor's own type, and zero outside the image and beyond its channels."""
        return self.let("tl.load({}, {}, 0.0)", self._address(home, at, chunk), self._mask(home, at, chunk))

    def store(self, home: Home, at: Pixels, chunk: Chunk, tile: str) -> None:
        self.source.add(f"tl.store({self._address(home, at, chunk)}, {tile}, {self._mask(home, at, chunk)})")
