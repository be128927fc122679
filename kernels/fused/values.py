"""Writes the code that computes a tile of any image, by asking its inputs for the tiles that it needs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from .nodes import SHUFFLES, Node, group_shape, is_dense, mixes_channels, seams, sibling_key, taps
from .source import Term, plus, times
from .tiles import ONLY_CHANNEL, Chunk, Pixels, Tiles, size_at

ELEMENTWISE = {
    "add": "{0} + {1}",
    "multiply": "{0} * {1}",
    "times": "{0} * {node.factor}",
    "gelu": "gelu({0})",
    "gelu_backward": "gelu_slope({0}) * {1}",
    "sigmoid": "tl.sigmoid({0})",
    "sigmoid_backward": "{0} * (1 - {0}) * {1}",
    "hard_sigmoid": "hard_sigmoid({0})",
    "hard_sigmoid_backward": "tl.where(tl.abs({0}) <= 3, {1} * (1 / 6), 0.0)",
}


class Values:
    """The tiles of one task. A step of kind K that is not elementwise is written by the method ``_K``.

    Args:
        readable: the tensor that holds each image that is in memory by now.
        computed: the other images that the task needs.
        widest: the most channels in a tile.
        weight_tile: the most elements in a tile of weights.
    """

    def __init__(
        self,
        tiles: Tiles,
        readable: dict[Node, str],
        computed: Sequence[Node],
        *,
        widest: int,
        weight_tile: int,
        precision: str,
    ) -> None:
        self.tiles, self.source, self.let = tiles, tiles.source, tiles.let
        self.readable, self.computed = readable, computed
        self.widest, self.weight_tile, self.precision = widest, weight_tile, precision

    def of(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        """The name of a (pixels, chunk.width) tile of ``node``."""
        return self.source.once((node, at, chunk), f"{at} {chunk}", lambda: self._write(node, at, chunk))

    def padded(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        """The same, but zero outside the image."""
        value = self.of(node, at, chunk)
        if value in self.tiles.loaded:
            return value
        return self.let(f"tl.where({self.tiles.inside(at)}, {value}, 0.0)")

    def seams(self, *nodes: Node) -> set[int]:
        held = self.readable.__contains__
        return set().union(*(seams(node, held) for node in nodes if not held(node)))

    def taps(self, node: Node, at: Pixels) -> Iterator[tuple[Pixels, Term, Term]]:
        """Iterate over this while writing a loop over a window: the input's pixels, and the tap's row and column."""
        (rows, columns), source = node.window, node.inputs[-1]
        y, x = self.tiles.place(at)
        if source.level < at.level:
            y, x = self.let(f"{y} * 2"), self.let(f"{x} * 2")
        sign = -1 if node.transposed else 1
        is_light = not is_dense(node) and not any(taps(step) > 1 or is_dense(step) for step in self._behind(source))
        for row in self.source.loop(rows):
            for column in self.source.loop(columns, unrolled=is_light):
                dy, dx = (times(plus(tap, -((size - 1) // 2)), sign) for tap, size in ((row, rows), (column, columns)))
                yield (at if taps(node) == 1 else Pixels(y, x, source.level, dy, dx)), row, column

    def members(self, tile: str, chunk: Chunk, size: int) -> list[str]:
        """For groups of one or two channels: the tile of each group's first channel, and that of its second."""
        if size == 1:
            return [tile]
        pair = self.let(f"tl.split(tl.reshape({tile}, ({self.tiles.pixels}, {chunk.width // 2}, 2)))")
        return [f"{pair}[0]", f"{pair}[1]"]

    def _behind(self, node: Node) -> Iterator[Node]:
        if node not in self.readable:
            yield node
            for source in node.inputs:
                yield from self._behind(source)

    def _write(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        tiles = self.tiles
        if node in self.readable:
            return tiles.load(self.readable[node], at, tiles.channels(chunk), tiles.mask(at, chunk))
        if node.kind in ELEMENTWISE:
            inputs = [self.of(a, at, chunk if a.channels == node.channels else ONLY_CHANNEL) for a in node.inputs]
            return self.let(ELEMENTWISE[node.kind].format(*inputs, node=node))
        if node.kind in SHUFFLES:
            return self._shuffled(node, at, chunk)
        value: str = getattr(self, f"_{node.kind}")(node, at, chunk)
        if node.bias is None:
            return value
        return self.let(f"{value} + {tiles.weight(node.bias, tiles.valid(chunk), tiles.channels(chunk))}")

    def _zeros(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        return self.let(self.tiles.zeros(chunk.width))

    def _spread(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        value = self.tiles.weight(node.weight, self.tiles.valid(chunk), self.tiles.channels(chunk))
        return self.let(f"{self.tiles.zeros(chunk.width)} + {value} * {share_of_pixel(node)}")

    def _slice(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        return self.of(node.inputs[0], at, chunk.shifted(node.start))

    def _concat(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        for part in node.inputs:
            if chunk.offset < part.channels:
                break
            chunk = chunk.shifted(-part.channels)
        assert chunk.offset + chunk.span <= part.channels, "a chunk crosses a seam"
        return self.of(part, at, chunk)

    def _scale_border(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        rows, columns = (
            f"tl.where(({place} == 0) | ({place} == {size_at(size, at.level)} - 1), {node.factor}, 1.0)"
            for place, size in zip(self.tiles.place(at), ("height", "width"), strict=True)
        )
        return self.let(f"{self.of(node.inputs[0], at, chunk)} * {self.let(f'{rows} * {columns}')}")

    def _shuffled(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        (source,), (y, x), channel = node.inputs, self.tiles.place(at), self.tiles.channels(chunk)
        halvings = abs(node.level - source.level)
        factor = 2**halvings
        if node.kind == "shuffle":
            moved = Pixels(self.let(f"{y} >> {halvings}"), self.let(f"{x} >> {halvings}"), source.level)
            channel = self.let(f"{channel} * {factor**2} + (({y} & {factor - 1}) * {factor} + ({x} & {factor - 1}))")
        else:
            dy, dx = self.let(f"{channel} // {factor} % {factor}"), self.let(f"{channel} % {factor}")
            moved = Pixels(self.let(f"{y} * {factor}"), self.let(f"{x} * {factor}"), source.level, dy, dx)
            channel = self.let(f"{channel} // {factor**2}")
        return self.tiles.load(self.readable[source], moved, channel, self.tiles.mask(at, chunk))

    # Convolutions

    def _convolve(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        if is_dense(node) or (mixes_channels(node) and not chunk.holds_groups_of(group_shape(node)[1])):
            return self._dense(node, at, chunk)
        key = sibling_key(node)
        family = [node, *(other for other in self.computed if other is not node and sibling_key(other) == key)]
        return self.source.once((key, at, chunk, "all"), f"{at} {chunk}", lambda: self._small(family, at, chunk))[node]

    _shrink = _convolve

    def _tap_weight(self, node: Node, mask: str, group: Term, output: Term, given: Term, *tap: Term) -> str:
        """The weight that joins a group's ``given`` input channel to its ``output`` channel."""
        inputs, outputs = group_shape(node)
        size, first, second = (inputs, given, output) if node.transposed else (outputs, output, given)
        return self.tiles.weight(node.weight, mask, plus(times(group, size), first), second, *tap)

    def _small(self, family: list[Node], at: Pixels, chunk: Chunk) -> dict[Node, str]:
        """Convolutions of one image in groups of one or two channels."""
        tiles, (source,), (inputs, outputs) = self.tiles, family[0].inputs, group_shape(family[0])
        groups, given = tiles.regrouped(chunk, outputs, 1), tiles.regrouped(chunk, outputs, inputs)
        totals = {node: [self.source.variable(tiles.zeros(groups.width)) for _ in range(outputs)] for node in family}
        for tap, row, column in self.taps(family[0], at):
            tile = self.of(source, tap, given) if tap is at else self.padded(source, tap, given)
            for i, member in enumerate(self.members(tile, given, inputs)):
                for node in family:
                    for o, total in enumerate(totals[node]):
                        weight = self._tap_weight(node, tiles.valid(groups), tiles.channels(groups), o, i, row, column)
                        self.source.add(f"{total} += {member} * {weight}")
        return {
            node: total[0] if outputs == 1 else self.let(f"tl.interleave({total[0]}, {total[1]})")
            for node, total in totals.items()
        }

    def _dense(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        """A matrix product for each tap. Groups make the matrix block-diagonal."""
        tiles, (source,), (inputs, outputs) = self.tiles, node.inputs, group_shape(node)
        total = self.source.variable(tiles.zeros(chunk.width))
        widest = max(16, min(self.widest, self.weight_tile // chunk.width))
        for given in tiles.chunks(source.channels, self.seams(source), widest):
            output, wanted = tiles.channels(chunk), tiles.valid(chunk)
            channel, valid = tiles.channels(given), tiles.valid(given)
            if chunk.width > 1:  # the weights' rows are input channels
                channel, valid = self.let(f"tl.trans({channel})"), self.let(f"tl.trans({valid})")
            group: Term = 0
            mask = f"{valid} & {wanted}"
            if node.groups > 1:
                group, mask = f"({output} // {outputs})", f"{mask} & ({channel} // {inputs} == {output} // {outputs})"
                output, channel = f"({output} % {outputs})", f"({channel} % {inputs})"
            for tap, row, column in self.taps(node, at):
                tile = self.of(source, tap, given) if tap is at else self.padded(source, tap, given)
                weight = self._tap_weight(node, self.let(mask), group, output, channel, row, column)
                if given.width == 1:
                    self.source.add(f"{total} += {tile} * {weight}")
                elif chunk.width == 1:
                    self.source.add(f"{total} += tl.sum({tile} * {weight}, 1, keep_dims=True)")
                else:
                    self.source.add(f"{total} = product({tile}, {weight}, {total}, {self.precision!r})")
        return total

    def _grow(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        """Each pixel meets every second tap of the window; which ones depends on whether its place is odd."""
        tiles, (source,), size = self.tiles, node.inputs, node.window[0]
        y, x = (self.let(f"{place} + {size // 2 - 1}") for place in tiles.place(at))
        odd_row, odd_column = self.let(f"({y} & 1) == 1"), self.let(f"({x} & 1) == 1")
        nearest = Pixels(self.let(f"{y} >> 1"), self.let(f"{x} >> 1"), source.level)
        total = self.source.variable(tiles.zeros(chunk.width))
        for up in self.source.loop(size // 2):
            for left in self.source.loop(size // 2, unrolled=source in self.readable):
                a, b, c, d = (
                    tiles.weight(node.weight, tiles.valid(chunk), tiles.channels(chunk), 0, row, column)
                    for row in (plus(times(up, 2), 1), times(up, 2))
                    for column in (plus(times(left, 2), 1), times(left, 2))
                )
                weight = f"tl.where({odd_row}, tl.where({odd_column}, {a}, {b}), tl.where({odd_column}, {c}, {d}))"
                tile = self.padded(source, replace(nearest, dy=times(up, -1), dx=times(left, -1)), chunk)
                self.source.add(f"{total} += {tile} * {weight}")
        return total

    # Steps across channels

    def _across(
        self, formula: str, nodes: Sequence[Node], at: Pixels, *, largest: bool = False, within: range | None = None
    ) -> str:
        """For each pixel, the sum or the ``largest`` of a ``formula`` in the nodes' values over the channels."""
        neutral, reduction, update = (
            ("float('-inf')", "max", "{0} = tl.maximum({0}, {1})") if largest else ("0.0", "sum", "{0} += {1}")
        )

        def write() -> str:
            total = self.source.variable(f"tl.full(({self.tiles.pixels}, 1), {neutral}, tl.float32)")
            for chunk in self.tiles.chunks(nodes[0].channels, self.seams(*nodes), self.widest):
                mask = self.tiles.valid(chunk)
                if within is not None:
                    mask = f"{mask} & {self._among(chunk, within)}"
                term = f"tl.where({mask}, {formula.format(*(self.of(node, at, chunk) for node in nodes))}, {neutral})"
                self.source.add(update.format(total, f"tl.{reduction}({term}, 1, keep_dims=True)"))
            return total

        return self.source.once((formula, *nodes, at, largest, within), f"{at} {formula}", write)

    def _among(self, chunk: Chunk, channels: range) -> str:
        channel = self.tiles.channels(chunk)
        return self.let(f"({channel} >= {channels.start}) & ({channel} < {channels.stop})")

    def _by_group(self, node: Node, chunk: Chunk, value: Callable[[range], str]) -> str:
        """A tile whose channels hold the ``value`` of their group, and zero beyond the chunk's limit."""
        size, result = node.channels // node.groups, "0.0"
        for start in range(0, node.channels, size):
            group = range(start, start + size)
            result = self.let(f"tl.where({self._among(chunk, group)}, {value(group)}, {result})")
        return result

    def _channel_dot(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        total = self._across("{0} * {1}", node.inputs, at)
        return total if chunk.width == 1 else self.let(f"{total} + {self.tiles.zeros(chunk.width)}")

    def _moments(self, image: Node, at: Pixels) -> tuple[str, str]:
        """Each pixel's mean, and 1 / √(variance + 1e-5)."""
        mean = self.let(f"{self._across('{0}', [image], at)} * {1 / image.channels}")
        squares = self._across(f"({{0}} - {mean}) * ({{0}} - {mean})", [image], at)
        return mean, self.let(f"tl.rsqrt({squares} * {1 / image.channels} + 1e-5)")

    def _normalize(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        return self.let(f"{self._moments(node.inputs[0], at)[1]} * {self.of(node.inputs[0], at, chunk)}")

    def _normalize_backward(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        mean, scale = self._moments(node.inputs[0], at)
        pull = self.let(f"{self._across('{0} * {1}', node.inputs, at)} * {scale} * {scale} * {1 / node.channels}")
        image, gradient = (self.of(source, at, chunk) for source in node.inputs)
        return self.let(f"({gradient} - ({image} - {mean}) * {pull}) * {scale}")

    def _softmax(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        def largest(group: range) -> str:
            return self._across("{0}", node.inputs, at, largest=True, within=group)

        def share(group: range) -> str:
            return f"1 / {self._across(f'tl.exp({{0}} - {largest(group)})', node.inputs, at, within=group)}"

        tops, shares = self._by_group(node, chunk, largest), self._by_group(node, chunk, share)
        logits = self.of(node.inputs[0], at, chunk)
        return self.let(f"tl.where({self.tiles.valid(chunk)}, tl.exp({logits} - {tops}) * {shares}, 0.0)")

    def _softmax_backward(self, node: Node, at: Pixels, chunk: Chunk) -> str:
        mean = self._by_group(node, chunk, lambda group: self._across("{0} * {1}", node.inputs, at, within=group))
        result, gradient = (self.of(source, at, chunk) for source in node.inputs)
        return self.let(f"{result} * ({gradient} - {mean})")


def share_of_pixel(node: Node) -> str:
    """What a pixel counts for in a sum or a mean over ``node``'s image."""
    if not node.mean:
        return "1.0"
    return f"(1 / ({size_at('height', node.level)}.to(tl.float32) * {size_at('width', node.level)}))"
