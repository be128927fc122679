"""Turns a program's nodes into values, part by part. Equal values become one."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from cassi_fast.ops.fused.graph import Node, Operand, Program, in_order
from cassi_fast.ops.fused.kinds import KINDS, expanded

from .parts import dense_input, divided, group_shape, is_dense
from .tiling import padded, round_up
from .values import ADD, COPY, MULTIPLY, Op, Pack, Taps, Value, upstream


@dataclass(frozen=True, eq=False)
class Lowered:
    """A program's values, inputs first; where its images go, as (result, channels); and the weights that it reads."""

    values: list[Value]
    places: dict[Value, list[tuple[int, range]]]
    sums: list[Value]
    packs: list[Pack]


@functools.cache
def lowered(program: Program) -> Lowered:
    results = expanded(program)
    lowering = _Lowering(results)
    places: dict[Value, list[tuple[int, range]]] = {}
    sums: list[Value] = []
    for number, node in enumerate(results):
        if node.is_sum:
            sums += lowering.sums(node, Operand(number, node.shape, node.per_sample))
            continue
        for part in lowering.parts[node]:
            value = lowering.select(node, part)
            value = value if value.inputs else lowering.map(COPY, node.level, value)
            places.setdefault(value, []).append((number, part))
    values = upstream([*places, *sums])
    packs = dict.fromkeys(pack for value in values if value not in sums for pack in value.packs)
    return Lowered(values, places, sums, list(packs))


def _within(whole: range, part: range) -> range:
    """The elements ``part`` of ``whole``."""
    return whole[part.start : part.stop : part.step]


def _numbered(operand: Operand) -> np.ndarray:
    """Each element's place in the weight, as (outputs, inputs of a group, rows, columns)."""
    return np.arange(math.prod(operand.shape), dtype=np.int32).reshape(operand.outputs, operand.inputs, *operand.window)


def _centred(rows: int, columns: int) -> Taps:
    return Taps(rows, columns, -((rows - 1) // 2), -((columns - 1) // 2))


def _grouped(node: Node, weight: Operand) -> np.ndarray:
    """A convolution's weight as (groups, outputs, inputs, rows, columns)."""
    index = _numbered(weight).reshape(node.groups, -1, weight.inputs, *weight.window)
    return index.swapaxes(1, 2)[..., ::-1, ::-1] if node.transposed else index


def _dense(node: Node, weight: Operand, stride: int) -> tuple[np.ndarray, Taps]:
    """The same as a block-diagonal (taps, outputs, inputs), for an input that is yet to be unshuffled by ``stride``."""
    groups, outputs, inputs, rows, columns = (blocks := _grouped(node, weight)).shape
    index = np.full((groups, outputs, groups, inputs, rows, columns), -1, np.int32)
    index[range(groups), :, range(groups)] = blocks
    index = index.reshape(groups * outputs, -1, stride, stride, rows, columns).transpose(4, 2, 5, 3, 0, 1)
    return index.reshape(-1, *index.shape[4:]), Taps(*(stride * size for size in _centred(rows, columns)))


class _Lowering:
    def __init__(self, results: list[Node]) -> None:
        self.parts = divided(in_order(results))
        self._selected: dict[tuple[Node, range], Value] = {}
        self._values: dict[Any, Value] = {}
        self._packs: dict[Any, Pack] = {}

    def _value(self, op: Op, inputs: Iterable[Value], channels: int, level: int, **attributes: Any) -> Value:
        value = Value(op, tuple(inputs), channels, level, **attributes)
        return self._values.setdefault(tuple(vars(value).values()), value)

    def _pack(self, operand: Operand, index: np.ndarray) -> Pack:
        index = np.pad(index, [(0, 0), *((0, padded(size) - size) for size in index.shape[1:])], constant_values=-1)
        return self._packs.setdefault((operand, index.shape, index.tobytes()), Pack(operand, index))

    def map(self, formula: str, level: int, *inputs: Value, keeps_zero: bool = True) -> Value:
        channels = max(source.channels for source in inputs)
        return self._value(Op.MAP, inputs, channels, level, formula=formula, keeps_zero=keeps_zero)

    def _total(self, terms: Iterable[Value], level: int, formula: str = ADD) -> Value:
        return functools.reduce(functools.partial(self.map, formula, level), terms)

    def _weight(self, operand: Operand, index: Any) -> Value:
        return self._value(Op.WEIGHT, (), len(index), 0, packs=(self._pack(operand, np.array([index], np.int32)),))

    def _across(self, how: str, value: Value, level: int) -> Value:
        return value if value.channels == 1 else self._value(Op.ACROSS, [value], 1, level, formula=how)

    def _window(self, terms: list[tuple[Value, np.ndarray]], weight: Operand, taps: Taps, level: int) -> Value:
        """Each term is an input and its weights (taps, channels)."""
        if taps == Taps():
            scaled = (self.map(MULTIPLY, level, source, self._weight(weight, index[0])) for source, index in terms)
            return self._total(scaled, level)
        packs = tuple(self._pack(weight, index) for _, index in terms)
        return self._value(
            Op.WINDOW, (source for source, _ in terms), terms[0][1].shape[1], level, taps=taps, packs=packs
        )

    def select(self, node: Node, part: range) -> Value:
        """Those channels of ``node``. It may be asked for any that lie within one of its parts."""
        if (node, part) not in self._selected:
            write = self._elementwise if KINDS[node.kind].formula else getattr(self, f"_{node.kind}")
            value = write(node, part if len(part) > 1 else range(part.start, part.start + 1))
            if node.bias is not None:
                value = self.map(ADD, node.level, value, self._weight(node.bias, part))
            self._selected[node, part] = value
        return self._selected[node, part]

    def _load(self, node: Node, part: range) -> Value:
        return self._value(Op.LOAD, (), len(part), node.level, operand=node.operand, part=part)

    def _zeros(self, node: Node, part: range) -> Value:
        return self._value(Op.MAP, (), len(part), node.level, formula="tl.zeros((1, 1), tl.float32)", keeps_zero=True)

    def _spread(self, node: Node, part: range) -> Value:
        weight = self._weight(cast(Operand, node.weight), part)
        if node.mean:
            return self.map(MULTIPLY, node.level, weight, self._value(Op.SHARE, (), 1, node.level))
        return self.map(COPY, node.level, weight)

    def _slice(self, node: Node, part: range) -> Value:
        return self.select(node.inputs[0], _within(range(node.start, node.start + node.channels), part))

    def _concat(self, node: Node, part: range) -> Value:
        start, source = next(entry for entry in reversed(node.parts()) if entry[0] <= part.start)
        return self.select(source, _within(range(-start, source.channels), part))

    def _elementwise(self, node: Node, part: range) -> Value:
        kind = KINDS[node.kind]
        inputs = [self.select(a, part if a.channels == node.channels else range(1)) for a in node.inputs]
        formula = cast(str, kind.formula).format(
            *(f"{{{n}}}" for n in range(len(inputs))), factor=_literal(node.factor)
        )
        return self.map(formula, node.level, *inputs, keeps_zero=_keeps_zero(node))

    def _scale_border(self, node: Node, part: range) -> Value:
        factor = self._value(Op.BORDER, (), 1, node.level, factor=node.factor)
        return self.map(MULTIPLY, node.level, self.select(node.inputs[0], part), factor)

    def _each_part(self, node: Node) -> Iterator[tuple[range, Value]]:
        return ((part, self.select(node, part)) for part in self.parts[node])

    def _channel_sum(self, node: Node, _: range) -> Value:
        return self._total((self._across("sum", a, node.level) for _, a in self._each_part(node.inputs[0])), node.level)

    def _channel_max(self, node: Node, _: range) -> Value:
        largest = (self._across("max", a, node.level) for _, a in self._each_part(node.inputs[0]))
        return self._total(largest, node.level, "tl.maximum({0}, {1})")

    def _members(self, node: Node, weight: Operand, part: range) -> list[tuple[Value, np.ndarray]]:
        """For groups of one or two: each input of the outputs ``part``, and its weights."""
        (inputs, outputs), source = group_shape(node), node.inputs[-1]
        groups = range(part[0] // outputs, part[-1] // outputs + 1, max(1, part.step // outputs))
        index = _grouped(node, weight)[groups, part[0] % outputs].reshape(len(part), inputs, -1)
        given = (_within(range(member, source.channels, inputs), groups) for member in range(inputs))
        return [(self.select(source, channels), index[:, member].T) for member, channels in enumerate(given)]

    def _blocks(self, node: Node, weight: Operand, part: range) -> tuple[list[tuple[Value, np.ndarray]], Taps]:
        """For a dense step: each part of the input that the outputs ``part`` depend on, and its weights."""
        source, stride = dense_input(node)
        index, taps = _dense(node, weight, stride)
        blocks = ((given, index[:, part][:, :, given]) for given in self.parts[source])
        return [(self.select(source, given), block) for given, block in blocks if block.max() >= 0], taps

    def _convolve(self, node: Node, part: range) -> Value:
        weight, level = cast(Operand, node.weight), node.level
        if not is_dense(node):
            return self._window(self._members(node, weight, part), weight, _centred(*node.window), level)
        blocks, taps = self._blocks(node, weight, part)
        terms = []
        if matrices := [(source, index) for source, index in blocks if 1 not in index.shape[1:]]:
            sources, packs = zip(*((source, self._pack(weight, index)) for source, index in matrices), strict=True)
            terms.append(self._value(Op.PRODUCT, sources, len(part), level, taps=taps, packs=packs))
        for source, index in blocks:
            if 1 in index.shape[1:]:
                scaled = self._window([(source, index.reshape(len(index), -1))], weight, taps, level)
                terms.append(self._across("sum", scaled, level) if len(part) == 1 else scaled)
        return self._total(terms, level)

    def _shrink(self, node: Node, part: range) -> Value:
        weight = cast(Operand, node.weight)
        return self._window(self._members(node, weight, part), weight, _centred(*node.window), node.level)

    def _grow(self, node: Node, part: range) -> Value:
        """Each pixel of a 2 × 2 block meets every second tap of the window."""
        weight, half = cast(Operand, node.weight), node.window[0] // 2
        source, index, phases = self.select(node.inputs[0], part), _numbered(weight)[part, 0, ::-1, ::-1], []
        for y, x in itertools.product(range(2), repeat=2):
            met = index[:, (y + half) % 2 :: 2, (x + half) % 2 :: 2].reshape(len(part), -1).T
            taps = Taps(half, half, (y - half + 1) // 2, (x - half + 1) // 2)
            phases.append(self._window([(source, met)], weight, taps, node.level + 1))
        return self._value(Op.WEAVE, phases, len(part), node.level)

    def _unshuffle(self, node: Node, part: range) -> Value:
        factor = 2 ** (node.level - node.inputs[0].level)
        channels = range(part[0] // factor**2, part[-1] // factor**2 + 1, max(1, part.step // factor**2))
        taps = Taps(1, 1, *divmod(part[0] % factor**2, factor))
        return self._value(Op.WINDOW, [self.select(node.inputs[0], channels)], len(part), node.level, taps=taps)

    def _view(self, node: Node, channels: range) -> Value:
        """Some channels of one part, without computing them apart from its others."""
        whole = next(part for part in self.parts[node] if channels[0] in part)
        if not node.inputs or whole == channels:
            return self.select(node, channels)
        within = range(whole.index(channels[0]), whole.index(channels[-1]) + 1, max(1, channels.step // whole.step))
        return self._value(Op.VIEW, [self.select(node, whole)], len(channels), node.level, part=within)

    def _shuffle(self, node: Node, part: range) -> Value:
        (source,) = node.inputs
        factor = 2 ** (source.level - node.level)

        def woven(row: int, column: int, level: int) -> Value:
            """The pixels from (row, column) on, as far apart as those of that level."""
            if level == source.level:
                return self._view(source, _within(range(row * factor + column, source.channels, factor**2), part))
            apart = 2 ** (level - node.level)
            phases = (woven(row + y, column + x, level + 1) for y, x in itertools.product((0, apart), repeat=2))
            return self._value(Op.WEAVE, phases, len(part), level)

        return woven(0, 0, node.level)

    def sums(self, node: Node, result: Operand) -> Iterator[Value]:
        def summed(op: Op, index: np.ndarray, *inputs: Value, taps: Taps = Taps()) -> Value:  # noqa: B008
            spare = [(0, 0)] * (index.ndim - 1) + [(0, round_up(index.shape[-1], 4) - index.shape[-1])]
            target = Pack(result, np.pad(index, spare, constant_values=-1))
            channels = max(source.channels for source in inputs)
            return Value(op, inputs, channels, node.level, taps=taps, packs=(target,), mean=node.mean)

        for part in self.parts[node.inputs[0] if is_dense(node) else node]:
            a = self.select(node.inputs[0], part)
            if node.kind == "pixel_sum":
                yield summed(Op.SUM, np.array([part], np.int32), a)
                continue
            small = self._members(node, result, part) if not is_dense(node) else []
            terms, taps = (small, _centred(*node.window)) if small else self._blocks(node, result, part)
            for b, index in terms:
                if index.ndim == 3 and 1 not in index.shape[1:]:
                    yield summed(Op.PRODUCT_SUM, index, a, b, taps=taps)
                elif taps == Taps():
                    yield summed(Op.SUM, index.reshape(1, -1), self.map(MULTIPLY, node.level, a, b))
                else:
                    yield summed(Op.WINDOW_SUM, index.reshape(len(index), -1), a, b, taps=taps)


def _literal(number: float) -> str:
    return repr(float(number)) if math.isfinite(number) else f"float('{number}')"


def _keeps_zero(node: Node) -> bool:
    with torch.utils._python_dispatch._disable_current_modes():
        return bool(KINDS[node.kind].plain(node, *(torch.zeros(1, 1, 1, 1, device="cpu") for _ in node.inputs)) == 0)
