"""A launch is several independent tasks side by side, each with its own range of the grid's programs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .nodes import ACROSS_CHANNELS, REDUCTIONS, Node, group_shape, is_dense, sibling_key, taps, upstream
from .plan import Plan
from .source import Source, Term, plus, times
from .tiles import Chunk, Pixels, Tiles, power_of_two, size_at
from .values import Values, share_of_pixel


@dataclass(frozen=True)
class Tiling:
    """The sizes of tiles, all powers of two. With larger ones the longer kernels spill registers."""

    warps: int = 4
    elements: int = 2048  # in a tile of an image
    window_elements: int = 4096  # the same where all stencils are dense: each program loads their many weights
    pixels: int = 128
    narrowest: int = 32  # channels, where no step gains from more
    widest: int = 128
    weight_tile: int = 4096
    gradient_side: int = 64  # a weight's gradient is summed in blocks of up to this many rows and columns
    gradient_programs: int = 256  # for each sample and weight
    gradient_tiles: int = 8  # the fewest that one program sums, which keeps the partial sums small


@dataclass(frozen=True)
class Context:
    """What the tasks of one program share.

    Attributes:
        layouts: each tensor's `ImageLayout`, or a weight's strides.
        homes: the tensors that each stored image or reduction is written to. It is read as the first, plus "_read".
    """

    plan: Plan
    layouts: dict[str, Any]
    homes: dict[Node, list[str]]
    tiling: Tiling
    precision: str


@dataclass(frozen=True)
class Tally:
    """Partial sums: each program of a task writes a row of ``size`` to the tensor ``name``."""

    name: str
    size: int
    per_sample: bool


class Task:
    """Computes ``roots``, which have one level. A program takes one of ``blocks`` for one part of one sample."""

    blocks = 1

    def __init__(self, name: str, context: Context, roots: Sequence[Node]) -> None:
        self.name, self.context, self.roots, self.level = name, context, roots, roots[0].level
        launch, turns = context.plan.turns[roots[0]][0], context.plan.turns
        self.readable = {node: f"{context.homes[node][0]}_read" for node in turns if turns[node][0] < launch}
        self.readable |= {node: f"operand{node.operand}" for node in context.plan.nodes if node.kind == "load"}
        self.computed = upstream(roots, self.readable.__contains__)
        self.tallies: list[Tally] = []
        self.precision = context.precision
        self.widest = self._widest()
        windows = [node for node in self.computed if taps(node) > 1]
        elements = (
            context.tiling.window_elements if windows and all(map(is_dense, windows)) else context.tiling.elements
        )
        self.pixels = max(16, min(context.tiling.pixels, elements // self.widest))

    @property
    def tile_shape(self) -> tuple[int, int]:
        rows = 1 << ((self.pixels.bit_length() - 1) // 2)
        return rows, self.pixels // rows

    def parts(self, height: int, width: int) -> int:
        """Into how many parts one sample is divided, given the size at level 0."""
        height, width = (size >> self.level if self.level >= 0 else size << -self.level for size in (height, width))
        return math.ceil(height / self.tile_shape[0]) * math.ceil(width / self.tile_shape[1])

    def write(self, source: Source) -> None:
        """The body of a function of ``program``, the number of a program within this task."""
        raise NotImplementedError

    def _widest(self) -> int:
        """Tiles hold all channels of the images that would otherwise be computed more than once."""
        tiling, users = self.context.tiling, defaultdict(set)
        wanted = [tiling.narrowest]
        for node in self.computed:
            for source in node.inputs:
                users[sibling_key(source)].add(node)
            if node.kind == "convolve" and is_dense(node):
                wanted.append(min(node.channels, node.inputs[0].channels))
            elif node.kind in ACROSS_CHANNELS:
                wanted.append(node.inputs[0].channels)
        shared = [node for node in self.computed if len(users[sibling_key(node)]) > 1]
        wanted += [node.channels for node in shared if node.channels <= tiling.widest and sibling_key(node) is not node]
        return min(power_of_two(max(wanted)), tiling.widest)

    def _begin(self, source: Source) -> tuple[Values, str, str]:
        """Also returns this program's part and block."""
        let, context = source.let, self.context
        sample = let(f"(program // {self.blocks} // {self.name}_parts).to(tl.int64)")
        values = Values(
            Tiles(source, context.layouts, self.pixels, context.tiling.narrowest, sample),
            self.readable,
            self.computed,
            widest=self.widest,
            weight_tile=context.tiling.weight_tile,
            precision=self.precision,
        )
        return values, let(f"program // {self.blocks} % {self.name}_parts"), let(f"program % {self.blocks}")

    def _tiles_along(self, axis: int) -> str:
        side = self.tile_shape[axis]
        return f"(({size_at(('height', 'width')[axis], self.level)} + {side - 1}) // {side})"

    def _pixels_of(self, source: Source, tile: Term) -> Pixels:
        (rows, columns), across = self.tile_shape, source.let(self._tiles_along(1))
        lane = source.let(f"tl.arange(0, {self.pixels})[:, None]")
        y = source.let(f"{tile} // {across} * {rows} + {lane} // {columns}")
        return Pixels(y, source.let(f"{tile} % {across} * {columns} + {lane} % {columns}"), self.level)

    def _join(self, values: Values, tally: Tally, part: str, block: str) -> tuple[str, str, str]:
        """The first row of the sums that this program adds to, its own row, and the condition that it finishes them."""
        let, sample, parts = values.let, values.tiles.sample, f"{self.name}_parts"
        if tally.per_sample:
            count, row, family = parts, part, f"({sample} * {self.blocks} + {block})"
        else:
            count, row, family = f"(batch * {parts})", let(f"program // {self.blocks}"), f"{block}.to(tl.int64)"
        first = let(f"{family} * {count}")
        rows = let(f"{tally.name} + {first} * {tally.size}")
        finishes = f"add_up({rows}, arrivals + {tally.name}_arrivals + {first}, {row}, {count}, {tally.size})"
        return rows, let(f"{rows} + {row}.to(tl.int64) * {tally.size}"), finishes

    def _result(self, values: Values, node: Node, home: str) -> Term:
        return plus(home, times(values.tiles.sample, math.prod(node.shape) if node.per_sample else 0))


class PixelTask(Task):
    """Images, and sums over pixels that are not matrix products. A program takes one tile of pixels."""

    def write(self, source: Source) -> None:
        values, part, block = self._begin(source)
        at = self._pixels_of(source, part)
        places: dict[Node, Term] = {}
        endings = []
        for per_sample in (False, True):
            sums = [node for node in self.roots if node.kind in REDUCTIONS and node.per_sample == per_sample]
            if sums:
                starts = [sum(math.prod(node.shape) for node in sums[:index]) for index in range(len(sums) + 1)]
                self.tallies.append(Tally(f"{self.name}_sums{per_sample:d}", starts[-1], per_sample))
                rows, own, finishes = self._join(values, self.tallies[-1], part, block)
                places |= {node: plus(own, start) for node, start in zip(sums, starts, strict=False)}
                endings.append((finishes, {node: plus(rows, start) for node, start in zip(sums, starts, strict=False)}))

        phases: dict[int, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
        for node in self.roots:
            phases[self.context.plan.turns[node][1]][node.channels].append(node)
        for number, (_, loops) in enumerate(sorted(phases.items())):
            if number:
                source.add("tl.debug_barrier()")
            for channels, nodes in loops.items():
                for chunk in values.tiles.chunks(channels, values.seams(*nodes), self.widest):
                    for node in nodes:
                        if node.kind in REDUCTIONS:
                            self._write_sums(values, node, at, chunk, places[node])
                            continue
                        for home in self.context.homes[node]:
                            values.tiles.store(home, at, chunk, values.of(node, at, chunk))
            stored = [node for nodes in loops.values() for node in nodes if node.kind != "load"]
            self.readable |= {node: f"{self.context.homes[node][0]}_read" for node in stored}

        for finishes, totals in endings:
            with source.block(f"if {finishes}"):
                for node, total in totals.items():
                    for home in self.context.homes[node]:
                        result, size = self._result(values, node, home), math.prod(node.shape)
                        source.add(f"copy_total({result}, {total}, {share_of_pixel(node)}, {size})")

    def _write_sums(self, values: Values, node: Node, at: Pixels, chunk: Chunk, place: Term) -> None:
        tiles = values.tiles

        def store(index: Term, tile: str, of: Chunk) -> None:
            tiles.source.add(f"tl.store({plus(place, index)}, tl.sum({tile}, 0, keep_dims=True), {tiles.valid(of)})")

        a = values.padded(node.inputs[0], at, chunk)
        if node.kind == "pixel_sum":
            store(tiles.channels(chunk), a, chunk)
            return
        inputs, outputs = group_shape(node)
        groups, given = tiles.regrouped(chunk, outputs, 1), tiles.regrouped(chunk, outputs, inputs)
        for tap, row, column in values.taps(node, at):
            b = values.padded(node.inputs[1], tap, given)
            for o, of_a in enumerate(values.members(a, chunk, outputs)):
                for i, of_b in enumerate(values.members(b, given, inputs)):
                    pair = plus(times(tiles.channels(groups), outputs * inputs), o * inputs + i)
                    store(plus(times(pair, taps(node)), times(row, node.window[1]), column), f"{of_a} * {of_b}", groups)


class ProductTask(Task):
    """A dense weight's gradient, or a Gram matrix. A program sums one block of one tap over a run of tiles."""

    def __init__(self, name: str, context: Context, roots: Sequence[Node]) -> None:
        super().__init__(name, context, roots)
        (node,), tiling = roots, context.tiling
        self.sides = [min(max(power_of_two(size), 16), tiling.gradient_side) for size in group_shape(node)]
        self.counts = [math.ceil(size / side) for size, side in zip(group_shape(node), self.sides, strict=True)]
        self.blocks = node.groups * math.prod(self.counts) * taps(node)
        self.widest = max(self.widest, *self.sides)
        if node.per_sample and self.precision == "tf32":
            self.precision = "ieee"  # a Gram matrix is no convolution, so cuDNN's flag does not cover it
        self.pixels = max(16, min(tiling.pixels, tiling.elements // self.widest))

    def parts(self, height: int, width: int) -> int:
        tiling = self.context.tiling
        most = math.ceil(tiling.gradient_programs / self.blocks)
        return min(math.ceil(super().parts(height, width) / tiling.gradient_tiles), most)

    def write(self, source: Source) -> None:
        values, part, block = self._begin(source)
        (node,), let, tiles = self.roots, source.let, values.tiles
        (rows, columns), (inputs, outputs) = node.window, group_shape(node)

        digits: list[Term] = []
        counts = columns, rows, *self.counts, node.groups
        for position, count in enumerate(counts):
            digits.append(0 if count == 1 else let(f"{block} // {math.prod(counts[:position])} % {count}"))
        column, row, *places, group = digits
        given, wanted = (
            Chunk(
                plus(times(group, size), times(place, side)), times(plus(group, 1), size), side, 0, node.groups * size
            )
            for size, side, place in zip((inputs, outputs), self.sides, places, strict=True)
        )

        total = source.variable(f"tl.full(({wanted.width}, {given.width}), 0.0, tl.float32)")
        count = let(f"{self._tiles_along(0)} * {self._tiles_along(1)}")
        run = let(f"({count} + {self.name}_parts - 1) // {self.name}_parts")
        for tile in source.loop(f"tl.minimum({part} * {run} + {run}, {count})", start=f"{part} * {run}"):
            at = self._pixels_of(source, tile)
            tap = Pixels(at.y, at.x, at.level, plus(row, -(rows // 2)), plus(column, -(columns // 2)))
            a, b = values.padded(node.inputs[0], at, wanted), values.padded(node.inputs[1], tap, given)
            source.add(f"{total} = product(tl.trans({a}), {b}, {total}, {self.precision!r})")

        # A row of sums leaves out the padding of the block.
        height, width = min(wanted.width, outputs), min(given.width, inputs)
        self.tallies.append(Tally(f"{self.name}_sums", height * width, node.per_sample))
        first, own, finishes = self._join(values, self.tallies[-1], part, block)
        down, across = f"tl.arange(0, {wanted.width})[:, None]", f"tl.arange(0, {given.width})[None, :]"
        cell, kept = let(f"{down} * {width} + {across}"), let(f"({down} < {height}) & ({across} < {width})")
        source.add(f"tl.store({own} + {cell}, {total}, {kept})")
        pair = plus(f"tl.trans({tiles.channels(wanted)}) * {inputs}", tiles.channels(given), times(group, -inputs))
        index = plus(times(pair, taps(node)), times(row, columns), column)
        mask = f"tl.trans({tiles.valid(wanted)}) & {tiles.valid(given)}"
        with source.block(f"if {finishes}"):
            for home in self.context.homes[node]:
                found = f"tl.load({first} + {cell}, {kept}, cache_modifier='.cg')"
                source.add(f"tl.store({self._result(values, node, home)} + {index}, {found}, {mask})")


def tasks_of(context: Context, launch: int) -> list[Task]:
    levels: dict[int, list[Node]] = defaultdict(list)
    tasks: list[Task] = []
    for node, (turn, _) in context.plan.turns.items():
        if turn == launch and node.kind in REDUCTIONS and is_dense(node):
            tasks.append(ProductTask(f"task{launch}_{len(tasks)}", context, [node]))
        elif turn == launch:
            levels[node.level].append(node)
    # The long-running products start first.
    for roots in levels.values():
        tasks.append(PixelTask(f"task{launch}_{len(tasks)}", context, roots))
    return tasks
