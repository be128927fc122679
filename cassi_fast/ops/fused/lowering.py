"""Turns a program's nodes into row steps. Slices become views, and parts write their own sums and concatenations."""

from collections import Counter

from .graph import Node, Operand, Program
from .kinds import KINDS
from .rows import Buffer, Step, View, WeightShape

_BLOCK_ROWS = 4  # of Winograd's method
_FEWEST_BLOCK_CHANNELS = 12  # with fewer, Winograd's transforms cost more than they save


def lower(program: Program) -> list[Step]:
    return _Lowering(program).steps


def _shape(operand: Operand | None) -> WeightShape | None:
    return None if operand is None else WeightShape(operand.index, operand.outputs, operand.inputs, *operand.window)


def _runs_in_blocks(node: Node) -> bool:
    """Whether it is a dense 3 × 3 convolution, or its weight's gradient, that Winograd's method pays for."""
    is_dense_3x3 = node.kind in ("convolve", "correlate") and node.window == (3, 3) and node.groups == 1
    return is_dense_3x3 and min(node.channels, node.inputs[-1].channels) >= _FEWEST_BLOCK_CHANNELS


def _reaches(node: Node) -> list[tuple[int, int]]:
    rows, columns = KINDS[node.kind].reach(node)
    # A window's columns may move either input of a sum, unless they differ in size.
    others = [(0, columns if source.level == node.inputs[-1].level else 0) for source in node.inputs[:-1]]
    return [*others, (rows, columns)]


class _Lowering:
    def __init__(self, program: Program) -> None:
        self.finest = program.finest
        self.uses = Counter([*program.results, *(source for node in program.nodes for source in node.inputs)])
        self.views: dict[Node, View] = {}
        self.steps: list[Step] = []
        for index, result in enumerate(program.results, program.operands):
            self._result(index, result)
        self._hoist_results()

    def _result(self, index: int, node: Node) -> None:
        if not node.is_sum:
            self.steps.append(Step("store", node.level - self.finest, [self._view(node)], image=index))
            return
        step = self._step(node, [self._view(source) for source in node.inputs])
        step.weight = _shape(Operand(index, node.shape, node.per_sample))
        self.steps.append(step)

    def _hoist_results(self) -> None:
        """Results are taken as soon as their inputs exist, while those are in the cache."""
        position = {step: index for index, step in enumerate(self.steps)}
        self.steps.sort(
            key=lambda step: (
                position[step] if step.out else max(position[w] for view in step.inputs for w in view.writers()) + 0.5
            )
        )

    def _step(self, node: Node, inputs: list[View]) -> Step:
        kind = KINDS[node.kind]
        assert kind.row is not None, f"{node.kind} has no row function"
        return Step(
            f"{kind.row}_blocks" if _runs_in_blocks(node) else kind.row,
            node.level - self.finest,
            inputs,
            reaches=_reaches(node),
            ahead=(_BLOCK_ROWS - 1) * 2 ** (node.level - self.finest) if _runs_in_blocks(node) else 0,
            overwrites=inputs if kind.in_place else inputs[len(node.inputs) :],
            image=-1 if node.operand is None else node.operand,
            weight=_shape(node.weight),
            bias=_shape(node.bias),
            groups=node.groups,
            factor=node.factor,
            transposed=node.transposed,
            mean=node.mean,
            per_sample=node.per_sample,
        )

    def _view(self, node: Node) -> View:
        if node not in self.views:
            if node.kind == "slice":
                self.views[node] = self._view(node.inputs[0]).part(node.start, node.channels)
            else:
                self.views[node] = View(Buffer(node.level - self.finest, node.channels), 0, node.channels)
                self._compute(node, self.views[node])
        return self.views[node]

    def _compute(self, node: Node, out: View) -> None:
        if node.kind == "concat":
            start = 0
            for part in node.inputs:
                place, start = out.part(start, part.channels), start + part.channels
                if self.uses[part] == 1 and part.kind != "slice":
                    self._compute(part, place)
                else:
                    self._write(Step("copy", out.buffer.level, [self._view(part)]), place)
            return
        sources = node.inputs
        if node.kind == "add" and sources[0].channels == sources[1].channels:
            for term, other in (node.inputs[::-1], node.inputs):
                if term.kind == "convolve" and self.uses[term] == 1 and not _runs_in_blocks(term):
                    node, sources = term, (term.inputs[0], other)
                    break
        self._write(self._step(node, [self._view(source) for source in sources]), out)

    def _write(self, step: Step, out: View) -> None:
        step.out = out
        out.buffer.writers.append(step)
        self.steps.append(step)
