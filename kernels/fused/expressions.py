"""Writes the code that computes a tile of any value, by asking its inputs for the tiles that it needs."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from .arguments import Given, Packed, Places, Stride
from .context import Context
from .source import Term
from .tiles import ONLY_CHANNEL, Chunk, Home, Pixels, Tiles
from .values import MULTIPLY, Op, Pack, Taps, Value

PHASES = (0, 0), (0, 1), (1, 0), (1, 1)
STAGED_BYTES = 128  # of each pixel, in one stage of a pipeline
UNROLLED_TAPS = 16  # a larger window is a loop over its rows


class Expressions:
    """The tiles of one task, in float32. Beyond a value's channels and outside the image they may hold anything.

    Args:
        turn: the task's launch.
        width: gives the chunks' width for a loop over a value's channels.
        siblings: gives the products to compute together with one, itself included.
    """

    def __init__(
        self,
        tiles: Tiles,
        context: Context,
        turn: int,
        width: Callable[[Value], int],
        siblings: Callable[[Value], list[Value]],
    ) -> None:
        self.tiles, self.context, self.turn, self.width, self.siblings = tiles, context, turn, width, siblings
        self.source, self.let, self.plus, self.times = tiles.source, tiles.let, tiles.plus, tiles.times
        self._around: Taps | None = None  # the taps that the four windows of a weave share

    def home(self, value: Value) -> Home | None:
        return self.context.home(value, self.turn)

    def of(self, value: Value, at: Pixels, chunk: Chunk) -> str:
        """The name of a tile that broadcasts to (lanes, chunk.width)."""
        chunk = ONLY_CHANNEL if value.channels == 1 else chunk
        if home := self.home(value):
            tile, dtype = self.tiles.load(home, at, chunk), home.layout.dtype
            in_pairs = dtype is torch.bfloat16 and at != at.first and chunk.width > 1
            return (
                tile
                if dtype is torch.float32
                else self.let("from_bfloat16({})" if in_pairs else "{}.to(tl.float32)", tile)
            )
        if value.op is Op.WEIGHT:
            return self._vector(value.packs[0], 0, chunk)
        write = getattr(self, f"_{value.op.name.lower()}")
        return self.source.once((value, at, chunk), (*at.terms, chunk.start), lambda: write(value, at, chunk))

    def full(self, tile: str, at: Pixels, chunk: Chunk) -> str:
        return self.let("tl.broadcast_to({}, ({}, {}))", tile, self.tiles.lanes(at), chunk.width)

    def zero_outside(self, value: Value, at: Pixels, chunk: Chunk) -> str:
        tile = self.of(value, at, chunk)
        return (
            tile
            if self._vanishes(value, outside=True)
            else self.let("tl.where({}, {}, 0.0)", self.tiles.inside(at), tile)
        )

    def zero_beyond(self, value: Value, at: Pixels, chunk: Chunk) -> str:
        tile = self.of(value, at, chunk)
        if self._vanishes(value, outside=False) or (valid := self.tiles.valid(chunk, value.channels)) is None:
            return tile
        return self.let("tl.where({}, {}, 0.0)", valid, tile)

    def _vanishes(self, value: Value, *, outside: bool) -> bool:
        """Whether it is zero by itself ``outside`` the image, or else beyond its channels."""
        if value.channels == 1 and not outside:
            return False
        if self.home(value):
            return True
        zeros = [self._vanishes(source, outside=outside) for source in value.inputs]
        if value.packs:  # their padding is zero, and so is the result's unless it met a NaN
            return not outside and (all(zeros) or value.op is Op.PRODUCT or not self._is_covered(value))
        if value.formula == MULTIPLY and any(zeros):
            other = value.inputs[zeros.index(True) - 1]
            return all(zeros) or (other.op is Op.WEIGHT if outside else other.channels == 1)
        is_sampled = value.op is Op.WINDOW or (value.op is Op.WEAVE and not outside)
        return all(zeros) and (value.keeps_zero or is_sampled)

    def chunks(self, value: Value, stages: int = 1) -> Iterator[Chunk]:
        """Iterate over this while writing a loop over a value's channels."""
        width = self.width(value)
        for step in self.source.loop(math.ceil(value.channels / width), stages=stages):
            yield Chunk(self.times(step, width), width)

    def _packed(self, pack: Pack, lanes: Term, *start: Term) -> str:
        """A weight that differs from sample to sample is made just before it is used, so it is gathered in place."""
        parameter = self.source.parameter
        if not pack.operand.per_sample:
            return self.let("tl.load({})", self.plus(self.plus(parameter(Packed(pack)), lanes), *start))
        places = self.let("tl.load({})", self.plus(self.plus(parameter(Places(pack)), lanes), *start))
        weight = Given(pack.operand.index)
        first = self.plus(parameter(weight), self.times(self.tiles.sample, parameter(Stride(weight, 0))))
        tile = self.let("tl.load({0} + {1}, {1} >= 0, 0.0).to(tl.float32)", first, places)
        return self.narrowed(tile) if pack.is_matrix else tile

    def _vector(self, pack: Pack, tap: Term, chunk: Chunk, offsets: Term = 0) -> str:
        start = self.plus(chunk.start, self.times(tap, pack.index.shape[1]))
        return self._packed(pack, self.tiles.across(chunk.width), start, offsets)

    def _matrix(self, pack: Pack, tap: Term, given: Chunk, wanted: Chunk) -> str:
        _, outputs, inputs = pack.index.shape
        lanes = self.let("tl.arange(0, {})[:, None] + {} * {}", given.width, self.tiles.across(wanted.width), inputs)
        start = self.plus(self.times(wanted.start, inputs), self.times(tap, outputs * inputs), given.start)
        return self._packed(pack, lanes, start)

    def narrowed(self, tile: str) -> str:
        precision = self.context.precision
        if precision == "ieee":
            return tile
        return self.let("for_tf32({})" if precision == "tf32" else f"{{}}.to(tl.{precision})", tile)

    def operand(self, value: Value, at: Pixels, chunk: Chunk, *, summed: bool = False) -> str:
        """A tile for the tensor cores, which sum over its channels or, if ``summed``, its pixels."""
        if (home := self.home(value)) and self.context.is_narrowed(value, home):
            return self.tiles.load(home, at, chunk)
        tile = self.full((self.zero_outside if summed else self.zero_beyond)(value, at, chunk), at, chunk)
        return self.narrowed(tile if self._is_light(value) else self.let("finished({})", tile))

    def multiply_into(self, total: str, a: str, b: str) -> None:
        precision = "ieee" if self.context.precision == "ieee" else "tf32"  # it counts for float32 alone
        self.source.add(f"{total} = tl.dot({a}, {b}, {total}, input_precision={precision!r})")

    def _is_light(self, *values: Value) -> bool:
        behind = self.context.plan.computed((value for value in values if not self.home(value)), self.turn)
        return not any(step.moves or step.op is Op.PRODUCT for step in behind)

    def stages(self, *sources: Value) -> int:
        """A pipeline would keep every tap of a window in shared memory."""
        return self.context.tiling.stages if self._is_light(*sources) else 1

    # One method for each kind of value

    def _map(self, value: Value, at: Pixels, chunk: Chunk) -> str:
        return self.let(value.formula, *(self.of(source, at, chunk) for source in value.inputs))

    def _share(self, value: Value, at: Pixels, chunk: Chunk) -> str:
        return self.let("1 / ({}.to(tl.float32) * {})", self.tiles.size(0, at.level), self.tiles.size(1, at.level))

    def _border(self, value: Value, at: Pixels, chunk: Chunk) -> str:
        template = f"tl.where(({{0}} == 0) | ({{0}} == {{1}} - 1), {float(value.factor)}, 1.0)"
        rows, columns = (self.let(template, self.tiles.place(at, n), self.tiles.size(n, at.level)) for n in range(2))
        return self.let("{} * {}", rows, columns)

    def _across(self, value: Value, at: Pixels, _: Chunk) -> str:
        (source,), is_sum = value.inputs, value.formula == "sum"
        neutral, update = ("0.0", "{0} += {1}") if is_sum else ("float('-inf')", "{0} = tl.maximum({0}, {1})")
        width = self.width(source)
        total = (
            self.source.variable(f"tl.full(({self.tiles.lanes(at)}, {width}), {neutral}, tl.float32)")
            if width < source.channels
            else None
        )
        for chunk in self.chunks(source):
            tile = (self.zero_beyond if is_sum else self.of)(source, at, chunk)
            if not is_sum and (valid := self.tiles.valid(chunk, source.channels)):
                tile = self.let(f"tl.where({{}}, {{}}, {neutral})", valid, tile)
            if total:
                self.source.add(update.format(total, tile))
        return self.let(f"tl.{value.formula}({{}}, 1, keep_dims=True)", total or self.full(tile, at, chunk))

    def _weave(self, value: Value, at: Pixels, chunk: Chunk) -> str:
        blocks = Pixels(at.tile, at.level + 1, blocks=True)
        windows = [phase.taps for phase in value.inputs if phase.op is Op.WINDOW and not self.home(phase)]
        self._around = _enclosing(windows) if windows and max(taps.size for taps in windows) <= UNROLLED_TAPS else None
        phases = [self.of(phase, blocks, chunk) for phase in value.inputs]
        self._around = None
        return self.tiles.joined(phases, at, chunk.width)

    def _window(self, value: Value, at: Pixels, chunk: Chunk) -> str:
        """Neighbouring pixels share most of their taps, so a thread computes 2 × 2 of them from one set of loads."""
        tiles, taps = self.tiles, value.taps
        if not value.packs:
            return self.of(value.inputs[0], tiles.moved(at, value.tap_level, taps.top, taps.left), chunk)
        in_blocks = at.rows == 2 or (value.stride == 1 and at == tiles.whole(at.tile))
        first = tiles.by_phase(at.tile).first if in_blocks and at.rows == 1 else at.first
        phases = [(y * value.stride, x * value.stride) for y, x in PHASES[: 4 if in_blocks else 1]]
        lanes, (beyond, _) = tiles.lanes(first), phases[-1]
        rows = 1 if taps.size > UNROLLED_TAPS else taps.rows
        around = Taps(rows + beyond, taps.columns + beyond, taps.top, taps.left)
        around = self._around or around
        zeros = f"tl.zeros(({lanes}, {chunk.width}), tl.float32)"
        totals = [self.source.variable(zeros) for _ in phases] if rows < taps.rows else []
        for step in self.source.loop(taps.rows // rows):
            corner = tiles.moved(first, value.tap_level, self.plus(step, around.top), around.left)
            for source, pack in zip(value.inputs, value.packs, strict=True):
                tap = self.taps_of(source, corner, around, chunk, covered=self._is_covered(value))
                weights = self._vectors(pack, self.times(step, taps.columns), rows * taps.columns, lanes, chunk)
                places = itertools.product(range(rows), range(taps.columns))
                for (row, column), weight in zip(places, weights, strict=True):
                    for number, (y, x) in enumerate(phases):
                        term = (
                            f"{tap(row + y + taps.top - around.top, column + x + taps.left - around.left)} * {weight}"
                        )
                        if number == len(totals):
                            totals.append(self.source.variable(term))
                        else:
                            self.source.add(f"{totals[number]} += {term}")
        return tiles.joined(totals, at, chunk.width) if in_blocks else totals[0]

    def taps_of(
        self, value: Value, corner: Pixels, size: Taps, chunk: Chunk, *, covered: bool = False
    ) -> Callable[[int, int], str]:
        """Gives the tile at each (row, column) from ``corner``, within ``size``, out of patches of up to 4 × 4."""
        tiles, width = self.tiles, 1 if value.channels == 1 else chunk.width
        most = 2 if covered else 4  # a covered image may be a window itself, which computes 2 × 2

        @functools.cache
        def patch(top: int, rows: int, left: int, columns: int) -> str:
            at = replace(tiles.moved(corner, corner.level, top, left), rows=rows, columns=columns)
            return (self.of if covered else self.zero_outside)(value, at, chunk)

        @functools.cache
        def tap(row: int, column: int) -> str:
            (top, rows), (left, columns) = _piece(row, size.rows, most), _piece(column, size.columns, most)
            number = (row - top) * columns + column - left
            return tiles.member(patch(top, rows, left, columns), number, rows * columns, tiles.lanes(corner), width)

        return tap

    def _vectors(self, pack: Pack, first: Term, count: int, lanes: int, chunk: Chunk) -> Iterator[str]:
        """The weights of ``count`` taps, loaded as patches too."""
        for tap in range(count):
            start, size = _piece(tap, count, 16 if count > 12 else 8)
            offsets: Term = 0
            if size > 1:
                taps = self.let("{} // {} % {}", self.tiles.down(size * lanes), lanes, min(size, count - start))
                offsets = self.times(taps, pack.index.shape[1])
            patch = self._vector(pack, self.plus(first, start), chunk, offsets)
            yield self.tiles.member(patch, tap - start, size, lanes, chunk.width)

    @staticmethod
    def _is_covered(value: Value) -> bool:
        """Whether all taps lie under the result's own pixel, and so inside the image if that does."""
        taps = value.taps
        return min(taps.top, taps.left) >= 0 and max(taps.top + taps.rows, taps.left + taps.columns) <= value.stride

    def _product(self, value: Value, at: Pixels, chunk: Chunk) -> str:
        """The parts of one convolution's result share a loop, and so the tiles of its input."""
        siblings = tuple(self.siblings(value))
        write = functools.partial(self._products, siblings, at, chunk)
        return self.source.once((siblings, at, chunk), (*at.terms, chunk.start), write)[siblings.index(value)]

    def _products(self, values: Sequence[Value], at: Pixels, chunk: Chunk) -> list[str]:
        tiles, taps = self.tiles, values[0].taps
        totals = [self.source.variable(f"tl.zeros(({tiles.lanes(at)}, {chunk.width}), tl.float32)") for _ in values]
        for number, source in enumerate(values[0].inputs):
            width = self.width(source)
            if self.home(source) and (taps.size > 1 or source.channels > width):  # these tiles wait in shared memory
                width = min(width, STAGED_BYTES // self.context.dtype.itemsize)
            chunks = math.ceil(source.channels / width)
            for step in self.source.loop(taps.size * chunks, stages=self.stages(source)):
                start, column, row = self.source.digits(step, chunks, taps.columns, taps.rows)
                given, tap = Chunk(self.times(start, width), width), self.plus(self.times(row, taps.columns), column)
                moved = tiles.moved(at, values[0].tap_level, self.plus(row, taps.top), self.plus(column, taps.left))
                tile = self.operand(source, moved, given)
                for value, total in zip(values, totals, strict=True):
                    self.multiply_into(total, tile, self._matrix(value.packs[number], tap, given, chunk))
        return totals


def _piece(index: int, count: int, most: int) -> tuple[int, int]:
    """The start and the size, a power of two, of the piece of ``count`` that holds ``index``."""
    start = index // most * most
    return start, min(most, 1 << (count - start - 1).bit_length())


def _enclosing(windows: list[Taps]) -> Taps:
    top, left = min(taps.top for taps in windows), min(taps.left for taps in windows)
    bottom, right = max(taps.top + taps.rows for taps in windows), max(taps.left + taps.columns for taps in windows)
    return Taps(bottom - top, right - left, top, left)
