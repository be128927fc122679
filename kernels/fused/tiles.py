"""A tile's pixels and channels, and the loads and stores that they address."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .source import Source, Term, plus, times


class ImageLayout(NamedTuple):
    """As much of an image's strides as a kernel is compiled for; none of it depends on the image's size."""

    pitch: int | None  # the elements from one pixel to the next, if the image is dense and channels-last
    planar: bool = False  # whether columns are adjacent


@dataclass(frozen=True)
class Pixels:
    """A tile's rows: the pixels (y + dy, x + dx) of an image at ``level``. They may lie outside it."""

    y: str
    x: str
    level: int
    dy: Term = 0
    dx: Term = 0


@dataclass(frozen=True)
class Chunk:
    """A tile's ``width`` columns: the channels ``offset + base + i``, as far as ``base + i < limit``.

    Wherever a loop moves ``base``, they stay within the ``span`` channels from ``offset``.
    """

    base: Term
    limit: Term
    width: int
    offset: int
    span: int

    def shifted(self, channels: int) -> "Chunk":
        return replace(self, offset=self.offset + channels)

    def holds_groups_of(self, size: int) -> bool:
        return math.gcd(self.offset, self.span) % size == 0 and self.width >= 16


ONLY_CHANNEL = Chunk(0, 1, 1, 0, 1)


def size_at(size: str, level: int) -> str:
    return size if level == 0 else f"({size} >> {level})" if level > 0 else f"({size} << {-level})"


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Tiles:
    """Writes index arithmetic for tiles of ``pixels`` rows. Offsets into images are 64 bits wide.

    Outside the image and beyond a chunk's limit a load gives zero, and any other tile some finite value.
    """

    def __init__(self, source: Source, layouts: dict[str, Any], pixels: int, narrowest: int, sample: str) -> None:
        self.source, self.let = source, source.let
        self.layouts, self.pixels, self.narrowest, self.sample = layouts, pixels, narrowest, sample
        self.loaded: set[str] = set()

    def zeros(self, width: int) -> str:
        return f"tl.full(({self.pixels}, {width}), 0.0, tl.float32)"

    def place(self, at: Pixels) -> tuple[str, str]:
        y, x = (base if shift == 0 else self.let(f"{base} + {shift}") for base, shift in ((at.y, at.dy), (at.x, at.dx)))
        return y, x

    def inside(self, at: Pixels) -> str:
        rows, columns = (
            self.let(f"({place} >= 0) & ({place} < {size_at(size, at.level)})")
            for place, size in zip(self.place(at), ("height", "width"), strict=True)
        )
        return self.let(f"{rows} & {columns}")

    def _lanes(self, chunk: Chunk) -> str:
        return self.let(str(plus(chunk.base, f"tl.arange(0, {chunk.width})[None, :]")))

    def channels(self, chunk: Chunk) -> str:
        return self._lanes(chunk) if chunk.offset == 0 else self.let(f"{self._lanes(chunk)} + {chunk.offset}")

    def valid(self, chunk: Chunk) -> str:
        return self.let(f"{self._lanes(chunk)} < {chunk.limit}")

    def regrouped(self, chunk: Chunk, size: int, new_size: int) -> Chunk:
        """The same groups, in an image where each has ``new_size`` channels instead of ``size``."""

        def scaled(term: Any) -> Any:
            return term * new_size // size if isinstance(term, int) else self.let(f"{term} * {new_size} // {size}")

        return chunk if size == new_size else Chunk(*map(scaled, vars(chunk).values()))

    def chunks(self, channels: int, seams: set[int], widest: int) -> Iterator[Chunk]:
        """Iterate over this while writing a loop over an image's channels."""
        cuts = sorted({0, channels, *seams})
        for low, high in itertools.pairwise(cuts):
            width = 1 if high - low == 1 else min(max(power_of_two(high - low), 16), widest)
            if high - low > width and (high - low) % 4:  # without vector loads, each element takes an address
                width = min(width, self.narrowest)
            for base in self.source.loop(high - low, width):
                yield Chunk(base, high - low, width, low, high - low)

    def address(self, tensor: str, at: Pixels, channels: str) -> str:
        layout = self.layouts[tensor]
        strides: list[Term]
        if layout.pitch is None:
            strides = [self.let(f"{tensor}_{axis}.to(tl.int64)") for axis in ("sample", "channel", "row")]
            strides.append(1 if layout.planar else self.let(f"{tensor}_column.to(tl.int64)"))
        else:
            row = self.let(f"{size_at('width', at.level)}.to(tl.int64) * {layout.pitch}")
            strides = [times(row, size_at("height", at.level)), 1, row, layout.pitch]
        sample, channel, row_stride, column = strides
        y, x = (self.let(f"{place}.to(tl.int64)") for place in (at.y, at.x))
        pixel = self.let(f"{tensor} + {plus(times(self.sample, sample), times(y, row_stride), times(x, column))}")
        centre = self.let(f"{pixel} + {times(channels, channel)}")
        return str(plus(centre, plus(times(at.dy, row_stride), times(at.dx, column))))

    def mask(self, at: Pixels, chunk: Chunk) -> str:
        return self.let(f"{self.inside(at)} & {self.valid(chunk)}")

    def load(self, tensor: str, at: Pixels, channels: str, mask: str) -> str:
        tile = self.let(f"tl.load({self.address(tensor, at, channels)}, {mask}, 0.0).to(tl.float32)")
        self.loaded.add(tile)
        return tile

    def store(self, tensor: str, at: Pixels, chunk: Chunk, value: str) -> None:
        self.source.add(f"tl.store({self.address(tensor, at, self.channels(chunk))}, {value}, {self.mask(at, chunk)})")

    def weight(self, operand: Any, mask: str, *index: Term) -> str:
        """A weight's elements at (output, input, row, column). Its strides are compiled in."""
        tensor = f"operand{operand.index}"
        index = (self.sample, *index) if operand.per_sample else index
        terms = [times(place, stride) for place, stride in zip(index, self.layouts[tensor], strict=False)]
        address = plus(tensor, *terms)
        if self.layouts[tensor][operand.per_sample] == 0:  # the address has to be a tile even so
            address = plus(address, f"{mask}.to(tl.int32) * 0")
        return self.let(f"tl.load({address}, {mask}, 0.0).to(tl.float32)")
