"""A launch is several independent tasks side by side, each with its own range of the grid's programs."""

import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence

from .arguments import Division, Partial, Scratch
from .context import Context
from .expressions import PHASES, UNROLLED_TAPS, Expressions
from .source import Source, Term
from .tiles import Chunk, Pixels, Shape, Tiles
from .tiling import HELD, NARROWEST, chunk_width, padded
from .values import Op, Taps, Value


class Task(ABC):
    """Computes ``roots``, which have one level. A program takes one of ``blocks`` for one part of one sample.

    Attributes:
        source: the body of a function of ``program``, the number of a program within this task.
    """

    blocks = 1
    shape: Shape

    def __init__(self, context: Context, turn: int, roots: Sequence[Value]) -> None:
        self.context, self.tiling, self.turn, self.roots, self.level = (
            context,
            context.tiling,
            turn,
            roots,
            roots[0].level,
        )
        needed = context.plan.computed(roots, turn)
        self.computed = [value for value in needed if value.inputs]
        homes = [context.home(source, turn) for value in needed for source in (value, *value.inputs)]
        homes += [home for root in roots for home in context.homes[root]]
        self._is_scattered = any(home and home.layout.pitch is None for home in homes)
        self._needs_places = self._is_scattered or any(value.moves or value.op is Op.BORDER for value in needed)
        self._choose_tiles()

        self.source = source = Source()
        self.tiles = tiles = Tiles(source, self.shape, self.level, "sample")
        self.expressions = Expressions(tiles, context, turn, self.width, self._siblings)
        source.add(f"row = program // {self.blocks}")
        sample, part = source.divided("row", tiles.count("parts"))
        source.add(f"sample = {sample}.to(tl.int64)")
        self._write(part, source.let("program % {}", self.blocks))

    @abstractmethod
    def _choose_tiles(self) -> None: ...

    @abstractmethod
    def width(self, value: Value) -> int:
        """Of the chunks in a loop over its channels."""

    @abstractmethod
    def _write(self, part: str, block: str) -> None: ...

    def _siblings(self, product: Value) -> list[Value]:
        """Two at most, since each fills registers and its weights fill shared memory."""

        def form(value: Value) -> tuple[object, ...]:
            is_wanted_together = value.channels <= HELD or value in self.roots or value
            return value.op, value.inputs, value.taps, value.channels, is_wanted_together

        alike = [value for value in self.computed if form(value) == form(product)]
        first = alike.index(product) // 2 * 2
        return alike[first : first + 2]

    def _shape(self, pixels: int, *, in_blocks: bool) -> Shape:
        """Nearly square, so that windows share their taps; but rows are what is adjacent in a planar tensor."""
        if not self._needs_places:
            return Shape(0, pixels)
        rows = max(2, 1 << (pixels.bit_length() - 1) // 2 - self._is_scattered)
        return Shape(rows, pixels // rows, by_phase=in_blocks and not self._is_scattered)

    def divide(self, height: int, width: int) -> Division:
        """Given the size at level 0."""
        height, width = (size >> self.level if self.level >= 0 else size << -self.level for size in (height, width))
        rows, columns, _ = self.shape
        across = math.ceil(width / columns)
        tiles = math.ceil(height / rows) * across if rows else math.ceil(height * width / columns)
        run = self._run(tiles)
        return Division(height, width, across, run, math.ceil(tiles / run))

    def _run(self, tiles: int) -> int:
        return 1

    def _partial(self, value: Value) -> Term:
        """This program's row of partial sums."""
        return self.source.let(
            "{} + row.to(tl.int64) * {}", self.source.parameter(Partial(value)), value.packs[0].index.size
        )

    def _store_sum(self, value: Value, tap: Term, chunk: Chunk, tile: str) -> None:
        tiles, size = self.tiles, value.packs[0].index.shape[1]
        place = tiles.plus(self._partial(value), tiles.across(chunk.width), chunk.start, tiles.times(tap, size))
        self.source.add(f"tl.store({place}, tl.sum({tile}, 0, keep_dims=True), {tiles.valid(chunk, size)})")


class PixelTask(Task):
    """Images, and their plain sums over pixels. A program takes one tile."""

    def _choose_tiles(self) -> None:
        tiling, computed = self.tiling, self.computed
        windows = [value for value in computed if value.moves and value.op is not Op.PRODUCT]
        products = [value for value in computed if value.op is Op.PRODUCT]
        self._windowed = {value.channels for value in windows}
        # A thread has to hold all taps of a vector of channels, so the narrowest window decides the tile's size.
        self._narrowest = NARROWEST if all(not NARROWEST < count <= HELD for count in self._windowed) else 32
        self._outputs = {value.channels for value in products}
        # A value that fits in a tile is computed in one piece if several loops would need it.
        looped = [source for value in computed if value.op in (Op.PRODUCT, Op.ACROSS) for source in value.inputs]
        counts = {root.channels for root in self.roots}
        self._loops = Counter(
            [*counts, *(source.channels for source in looped if not self.context.home(source, self.turn))]
        )

        (channels, *others) = counts
        if not others and not any(
            value.channels != channels and (value.moves or value.op is Op.PRODUCT) for value in computed
        ):
            self.blocks = math.ceil(channels / self.width(self.roots[0]))

        widest = max(self.width(value) for value in (*self.roots, *computed, *looped))
        wide = [window for window in windows if window.channels > 1]
        in_blocks = [window for window in wide if window.stride == 1 and window.level <= self.level]
        # Each thread gets one 2 × 2 block of a vector of channels.
        fitting = [tiling.window_elements // self.width(w) >> 2 * (self.level - w.level) for w in in_blocks or wide]
        pixels = min(max(fitting, default=tiling.elements // widest), tiling.most_pixels)
        pixels = max(pixels, tiling.product_pixels if products else 4)
        self.shape = self._shape(
            pixels, in_blocks=any(value.stride == 1 and value.level == self.level for value in windows)
        )

    def width(self, value: Value) -> int:
        channels = value.channels
        if channels <= HELD and (channels in self._outputs or self._loops[channels] > 1):
            return padded(channels)
        if channels in self._windowed:
            return chunk_width(channels, self.tiling.window_channels, self._narrowest)
        return chunk_width(channels, self.tiling.product_channels, 32)

    def _chunks(self, value: Value, block: str) -> Iterator[Chunk]:
        if self.blocks == 1:
            return self.expressions.chunks(value)
        return iter([Chunk(self.tiles.times(block, self.width(value)), self.width(value))])

    def _write(self, part: str, block: str) -> None:
        expressions, at = self.expressions, self.tiles.whole(part)
        for channels in dict.fromkeys(root.channels for root in self.roots):
            roots = [root for root in self.roots if root.channels == channels]
            for chunk in self._chunks(roots[0], block):
                for root in roots:
                    if root.op is Op.SUM:
                        tile = expressions.zero_outside(root.inputs[0], at, chunk)
                        self._store_sum(root, 0, chunk, expressions.full(tile, at, chunk))
                    for home in self.context.homes[root]:
                        is_padded = isinstance(home.tensor, Scratch) and len(home.part) > channels
                        tile = (expressions.zero_beyond if is_padded else expressions.of)(root, at, chunk)
                        if self.context.is_narrowed(root, home):
                            tile = expressions.narrowed(tile)
                        self.tiles.store(home, at, chunk, tile)


class _SumTask(Task):
    """A program adds up a run of tiles in its registers, and only then across its threads."""

    def _run(self, tiles: int) -> int:
        return max(min(self.tiling.sum_tiles, tiles), math.ceil(tiles * self.blocks / self.tiling.sum_programs))

    def _run_of_tiles(self, part: str, stages: int = 1) -> Iterator[Pixels]:
        """Those beyond the last lie outside the image."""
        run = self.tiles.count("run")
        for step in self.source.loop(run, stages=stages):
            yield Pixels(self.tiles.plus(self.tiles.times(part, run), step), self.level)

    def _tap(self, at: Pixels, row: Term, column: Term) -> Pixels:
        (value,), plus = self.roots, self.tiles.plus
        return self.tiles.moved(at, value.tap_level, plus(row, value.taps.top), plus(column, value.taps.left))


class WindowSumTask(_SumTask):
    """A depthwise weight's gradient. A block is a chunk of channels and, in a large window, one row of taps."""

    def _choose_tiles(self) -> None:
        (value,), tiling = self.roots, self.tiling
        self._rows = value.taps.rows if value.taps.size > UNROLLED_TAPS else 1
        self._chunks = math.ceil(value.channels / self.width(value))
        self.blocks = self._rows * self._chunks
        pixels = min(tiling.most_pixels, tiling.window_elements // self.width(value))
        self.shape = self._shape(max(4, pixels if value.stride == 1 else pixels // 4), in_blocks=False)

    def width(self, value: Value) -> int:
        return chunk_width(value.channels, self.tiling.window_channels, NARROWEST)

    def _write(self, part: str, block: str) -> None:
        (value,), tiles, expressions = self.roots, self.tiles, self.expressions
        (a, b), taps, in_blocks = value.inputs, value.taps, value.stride == 1
        start, first_row = self.source.digits(block, self._chunks, self._rows)
        chunk = Chunk(tiles.times(start, self.width(value)), self.width(value))
        zeros = f"tl.zeros(({self.shape.pixels // (4 if in_blocks else 1)}, {chunk.width}), tl.float32)"
        rows = taps.rows // self._rows
        totals = {tap: self.source.variable(zeros) for tap in itertools.product(range(rows), range(taps.columns))}
        for at in self._run_of_tiles(part):
            first = tiles.by_phase(at.tile).first if in_blocks else at
            own = expressions.taps_of(a, first, Taps(1 + in_blocks, 1 + in_blocks), chunk)
            around = Taps(rows + in_blocks, taps.columns + in_blocks)
            other = expressions.taps_of(b, self._tap(first, first_row, 0), around, chunk)
            for y, x in PHASES if in_blocks else PHASES[:1]:
                for (row, column), total in totals.items():
                    self.source.add(f"{total} += {own(y, x)} * {other(row + y, column + x)}")
        for number, total in enumerate(totals.values()):
            self._store_sum(value, tiles.plus(tiles.times(first_row, taps.columns), number), chunk, total)


class ProductSumTask(_SumTask):
    """A dense weight's gradient, or a Gram matrix. A block is one tap of a chunk of each input's channels."""

    def _choose_tiles(self) -> None:
        (value,), tiling = self.roots, self.tiling
        self._counts = [math.ceil(source.channels / self.width(source)) for source in value.inputs]
        self.blocks = math.prod(self._counts) * value.taps.size
        pixels = min(tiling.most_pixels, tiling.window_elements // max(map(self.width, value.inputs)))
        self.shape = self._shape(max(pixels, NARROWEST), in_blocks=False)

    def width(self, value: Value) -> int:
        return min(padded(value.channels), HELD)

    def _write(self, part: str, block: str) -> None:
        (value,), tiles, expressions, let = self.roots, self.tiles, self.expressions, self.source.let
        (a, b), taps = value.inputs, value.taps
        *starts, column, row = self.source.digits(block, *self._counts, taps.columns, taps.rows)
        down, across = (
            Chunk(tiles.times(start, self.width(source)), self.width(source))
            for start, source in zip(starts, value.inputs, strict=True)
        )
        total = self.source.variable(f"tl.zeros(({down.width}, {across.width}), tl.float32)")
        for at in self._run_of_tiles(part, expressions.stages(a, b)):
            left = let("tl.trans({})", expressions.operand(a, at, down, summed=True))
            right = expressions.operand(b, self._tap(at, row, column), across, summed=True)
            expressions.multiply_into(total, left, right)

        _, height, width = value.packs[0].index.shape
        y = tiles.plus(tiles.down(down.width), down.start)
        x = tiles.plus(tiles.across(across.width), across.start)
        first = tiles.times(tiles.plus(tiles.times(row, taps.columns), column), height * width)
        place = tiles.plus(self._partial(value), first, tiles.plus(tiles.times(y, width), x))
        self.source.add(f"tl.store({place}, {total}, ({y} < {height}) & ({x} < {width}))")


def tasks_of(context: Context, turn: int) -> list[Task]:
    kinds: dict[Op, type[Task]] = {Op.WINDOW_SUM: WindowSumTask, Op.PRODUCT_SUM: ProductSumTask}
    return [kinds.get(roots[0].op, PixelTask)(context, turn, roots) for roots in context.plan.launches[turn]]
