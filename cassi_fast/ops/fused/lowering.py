"""Turns a program's nodes into row steps. Slices become views, and parts write their own sums and concatenations."""

from collections import Counter
from dataclasses import replace

from .graph import Node, Operand, Program, in_order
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


def _is_depthwise_3x3(node: Node) -> bool:
    return node.kind == "convolve" and node.window == (3, 3) and node.groups == node.channels == node.inputs[0].channels


def _scales_a_norm(node: Node) -> bool:
    is_scaling = node.kind == "convolve" and len(node.weights[0].shape) == 1
    return is_scaling and node.inputs[0].kind in ("normalize", "layer_norm")


def _sums_a_product(node: Node) -> bool:
    if node.kind != "pixel_sum" or node.inputs[0].kind != "multiply":
        return False
    return all(factor.channels == node.channels for factor in node.inputs[0].inputs)


def _takes_as_bias(node: Node, term: Node) -> bool:
    return node.kind == "convolve" and node.bias is None and term.kind == "spread" and not term.mean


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
        nodes = in_order(program.results, lambda node: self._joined(node)[1])
        for node in reversed(nodes):
            self._place(node)
        for node in nodes:
            self._compute(node)
        for index, result in enumerate(program.results, program.operands):
            self._result(index, result)
        self._hoist_results()

    def _result(self, index: int, node: Node) -> None:
        if not node.is_sum:
            self.steps.append(Step("store", node.level - self.finest, [self.views[node]], image=index))
            return
        maker, sources = self._joined(node)
        step = self._step(maker, [self.views[source] for source in sources])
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
            overwrites=inputs if kind.in_place or _is_depthwise_3x3(node) else inputs[len(node.inputs) :],
            image=-1 if node.operand is None else node.operand,
            weight=_shape(node.weight),
            bias=_shape(node.bias),
            groups=node.groups,
            factor=node.factor,
            transposed=node.transposed,
            mean=node.mean,
            per_sample=node.per_sample,
        )

    def _joined(self, node: Node) -> tuple[Node, tuple[Node, ...]]:
        """The step that makes ``node``, and its inputs.

        A norm applies the weight and bias that follow it, and a sum over pixels multiplies its own factors.
        A convolution adds the other term of a sum to its result. A value for each channel is added unspread.
        """
        if _scales_a_norm(node) and self.uses[norm := node.inputs[0]] == 1:
            return replace(norm, weight=node.weight, bias=node.bias), norm.inputs
        if _sums_a_product(node) and self.uses[product := node.inputs[0]] == 1:
            return replace(node, kind="correlate", inputs=product.inputs, groups=node.channels), product.inputs
        if node.kind == "add" and node.inputs[0].channels == node.inputs[1].channels:
            for term, other in (node.inputs[::-1], node.inputs):
                if _takes_as_bias(other, term) and self.uses[other] == 1:
                    return replace(other, bias=term.weight), other.inputs
                if term.kind == "convolve" and self.uses[term] == 1 and not _runs_in_blocks(term):
                    return term, (term.inputs[0], other)
                if term.kind == "spread":
                    return replace(term, kind="offset", inputs=(other,)), (other,)
        return node, node.inputs

    def _place(self, node: Node) -> None:
        if node.kind == "slice" or node.is_sum:
            return
        view = self.views.setdefault(node, View(Buffer(node.level - self.finest, node.channels), 0, node.channels))
        for start, part in node.parts() if node.kind == "concat" else ():
            if self.uses[part] == 1 and part.kind != "slice":
                self.views[part] = view.part(start, part.channels)

    def _compute(self, node: Node) -> None:
        if node.kind == "slice":
            self.views[node] = self.views[node.inputs[0]].part(node.start, node.channels)
        elif node.kind == "concat":
            for start, part in node.parts():
                if (place := self.views[node].part(start, part.channels)) != self.views[part]:
                    self._write(Step("copy", place.buffer.level, [self.views[part]]), place)
        elif not node.is_sum:
            maker, sources = self._joined(node)
            self._write(self._step(maker, [self.views[source] for source in sources]), self.views[node])

    def _write(self, step: Step, out: View) -> None:
        step.out = out
        out.buffer.writers.append(step)
        self.steps.append(step)
