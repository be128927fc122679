"""A tile's pixels and channels, and the loads and stores that they address."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from .arguments import Count, Given, Layout, Scratch, Stride
from .source import Source, Term


class Shape(NamedTuple):
    """A task's tile: ``rows`` × ``columns`` pixels or, with no rows, that many that follow each other in memory.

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
    """For each pixel of the task's tile, or each of its ``blocks``: the one (dy, dx) from there, at ``level``.

    With more ``rows`` or ``columns`` it is a patch: several such sets after each other, ``spacing`` apart. Triton's
    compile time grows with a kernel's loads times the square of its length, so windows load whole patches.
    """

    tile: Term
    level: int
    blocks: bool = False
    dy: Term = 0
    dx: Term = 0
    rows: int = 1
    columns: int = 1
    spacing: int = 1

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.tile, self.dy, self.dx

    @property
    def first(self) -> "Pixels":
        return replace(self, rows=1, columns=1, spacing=1)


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
        return self.shape.pixels // (4 if at.blocks else 1) * at.rows * at.columns

    def whole(self, tile: Term) -> Pixels:
        return self.by_phase(tile) if self.shape.by_phase else Pixels(tile, self.level)

    def by_phase(self, tile: Term) -> Pixels:
        return Pixels(tile, self.level, blocks=True, rows=2, columns=2)

    def moved(self, at: Pixels, level: int, dy: Term, dx: Term) -> Pixels:
        """The pixels (dy, dx) from the first ones of an image at ``level`` that lie under ``at``."""
        scale = 2 ** (at.level - level)
        dy, dx = self.plus(self.times(at.dy, scale), dy), self.plus(self.times(at.dx, scale), dx)
        return replace(at, level=level, dy=dy, dx=dx, spacing=1 if at == at.first else at.spacing * scale)

    def joined(self, phases: list[str], at: Pixels, width: int) -> str:
        """The tile ``at``, from the four that hold one pixel of each of its 2 × 2 blocks."""
        lanes = self.lanes(at)
        a, b, c, d = (self.let("tl.broadcast_to({}, ({}, {}))", phase, lanes // 4, width) for phase in phases)
        both = self.let("tl.join(tl.join({}, {}), tl.join({}, {}))", a, b, c, d)  # (block, channel, x, y)
        if at.rows == 2:
            return self.let("{}.permute(3, 2, 0, 1).reshape({}, {})", both, lanes, width)
        spread = self.let("{}.reshape({}, {}, {}, 2, 2)", both, self.shape.rows // 2, self.shape.columns // 2, width)
        return self.let("{}.permute(0, 4, 1, 3, 2).reshape({}, {})", spread, lanes, width)

    def member(self, patch: str, number: int, count: int, lanes: int, width: int) -> str:
        """One of the ``count`` tiles that ``patch`` holds after each other. They stay in the same registers."""
        if count == 1:
            return patch
        bits = count.bit_length() - 1
        shape, order = (*[2] * bits, lanes, width), (bits, bits + 1, *reversed(range(bits)))
        tile = self.let(f"tl.broadcast_to({{}}, {(count * lanes, width)}).reshape{shape}.permute{order}", patch)
        for bit in reversed(range(bits)):
            tile = self.let("{}[{}]", self.let("{}.split()", tile), number >> bit & 1)
        return tile

    def down(self, lanes: int) -> str:
        return self.let("tl.arange(0, {})[:, None]", lanes)

    def across(self, width: int) -> str:
        return self.let("tl.arange(0, {})[None, :]", width)

    def _origin(self, at: Pixels, axis: int) -> Term:
        """The tile's first row or column."""
        index = self.source.divided(at.tile, self.count("across"))[axis]
        return self.times(index, int(self.shape[axis] * 2.0 ** (self.level - at.level)))

    def _lane(self, at: Pixels, axis: int) -> Term:
        """Each lane's row or column from there, before it is moved."""
        columns, own = self.shape.columns // (2 if at.blocks else 1), self.lanes(at.first)
        place = self.source.digits(self.down(self.lanes(at)), columns, own // columns, at.rows * at.columns)[1 - axis]
        return self.times(place, 2 ** (self.level + at.blocks - at.level))

    def _move(self, at: Pixels, axis: int) -> Term:
        """Each lane's place in a patch. For each of a thread's registers, the compiler knows this number."""
        place = self.source.digits(self.down(self.lanes(at)), self.lanes(at.first), at.columns, at.rows)[2 - axis]
        return self.times(place, at.spacing)

    def place(self, at: Pixels, axis: int) -> Term:
        return self.plus(self._origin(at, axis), self._lane(at, axis), self._move(at, axis), (at.dy, at.dx)[axis])

    def _flat(self, at: Pixels) -> tuple[Term, Term, Term]:
        """A tile's first pixel, its lanes, and the pixels of a sample."""
        count = self.let("{}.to(tl.int64) * {}", self.size(0, at.level), self.size(1, at.level))
        return self.let("{}.to(tl.int64) * {}", at.tile, self.shape.pixels), self.down(self.shape.pixels), count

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

    def valid(self, chunk: Chunk, channels: int) -> str | None:
        """Which columns lie within that many channels, unless all do."""
        if channels % chunk.width == 0:
            return None
        return self.let("{} < {}", self.plus(self.across(chunk.width), chunk.start), channels)

    def _address(self, home: Home, at: Pixels, chunk: Chunk) -> Term:
        plus, times, parameter = self.plus, self.times, self.source.parameter
        tensor, pitch = parameter(home.tensor), home.layout.pitch
        columns: Term = self.across(chunk.width)
        if at != at.first and home.layout.dtype.itemsize < 4 and chunk.width > 1:
            # A thread takes as many channels as it does of the weights.
            columns = self.let("tl.multiple_of(tl.max_contiguous({}, (1, 4)), (1, 4))", columns)
        columns, start = times(columns, home.part.step), times(chunk.start, home.part.step)
        if pitch is None:
            assert isinstance(home.tensor, Given)
            strides = [parameter(Stride(home.tensor, axis)) for axis in range(3 if home.layout.planar else 4)]
            sample, channel, down, column, *_ = *(self.let("{}.to(tl.int64)", stride) for stride in strides), 1
            pixels = plus(times(self.sample, sample), times(self.place(at, 0), down), times(self.place(at, 1), column))
            return plus(tensor, pixels, times(plus(columns, start, home.part.start), channel))
        if not self.shape.rows:
            first, lane, count = self._flat(at)
            corner, offset, sideways = plus(times(self.sample, count), first), lane, list[Term]()
        else:
            height, width = self.size(0, at.level), self.size(1, at.level)
            corner = plus(times(plus(times(self.sample, height), self._origin(at, 0)), width), self._origin(at, 1))
            offset = plus(times(plus(self._lane(at, 0), self._move(at, 0)), width), self._lane(at, 1))
            sideways = [times(self._move(at, 1), pitch), times(plus(times(at.dy, width), at.dx), pitch)]
            if isinstance(at.dy, int):  # what no loop moves is added to the tile's address, once for all lanes
                corner, sideways[1] = plus(corner, times(at.dy, width)), times(at.dx, pitch)
        row = plus(plus(tensor, times(corner, pitch)), plus(times(offset, pitch), columns))
        return plus(row, start, *sideways, home.part.start)

    def _mask(self, home: Home, at: Pixels, chunk: Chunk) -> str:
        valid = self.valid(chunk, len(home.part))
        return self.inside(at) if valid is None else self.let("{} & {}", self.inside(at), valid)

    def load(self, home: Home, at: Pixels, chunk: Chunk) -> str:
        """In the tensor's own type, and zero outside the image and beyond its channels."""
        return self.let("tl.load({}, {}, 0.0)", self._address(home, at, chunk), self._mask(home, at, chunk))

    def store(self, home: Home, at: Pixels, chunk: Chunk, tile: str) -> None:
        self.source.add(f"tl.store({self._address(home, at, chunk)}, {tile}, {self._mask(home, at, chunk)})")
