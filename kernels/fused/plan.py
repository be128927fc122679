"""Decides which images go through memory, and in which launch each is computed."""

from collections import defaultdict
from enum import IntEnum

from .nodes import (
    ACROSS_CHANNELS,
    CONVOLUTIONS,
    REDUCTIONS,
    SHUFFLES,
    Node,
    Program,
    group_shape,
    is_dense,
    is_stencil,
    keeps_channels,
    lowered_results,
    mixes_channels,
    seams,
    sibling_key,
    taps,
    upstream,
)

# Costs for one element, in loads from the L1 cache. They follow from an H100's data sheet.
HANDOVER_COST = 24  # a write to memory and a read from it
FUNCTION_COST = 4  # a GELU, or a sum across channels
PRODUCT_COST = 1 / 32  # a multiply-add on the tensor cores
FEW_CHANNELS = 16  # one step of the tensor cores


class Reach(IntEnum):
    """How far from its own element a step looks into an image."""

    CHANNEL = 0
    PIXEL = 1
    BLOCK = 2  # at other pixels, which no other pixel of the result needs
    NEIGHBOURS = 3


def reach(node: Node, source: Node) -> Reach:
    if node.kind in SHUFFLES or (is_stencil(node) and source is node.inputs[-1]):
        return Reach.NEIGHBOURS
    if source.level != node.level or (node.kind in REDUCTIONS and is_dense(node)):
        return Reach.BLOCK
    return Reach.CHANNEL if keeps_channels(node, source) else Reach.PIXEL


class Plan:
    """When each result, and each image that is handed over, is computed.

    Attributes:
        results: the program's, in order.
        turns: for each stored image and each reduction, its launch and its phase within that launch. A later phase
            may read back what the same program has stored for its own pixels.
    """

    def __init__(self, program: Program) -> None:
        self.results = lowered_results(program)
        self.nodes = upstream(self.results)
        self._stored = {node for node in self.results if node.kind != "load"}
        self._repeated: set[Node] = set()  # for each tap of a stencil
        for node in self.nodes:
            self._store_for(node)
        self._store_shared()

        self.turns: dict[Node, tuple[int, int]] = {}
        for node in self.nodes:
            if node in self._stored or node in self.results:
                # Reductions count their programs' arrivals, and the first launch clears those counts.
                self.turns[node] = max(self._earliest(node, Reach.CHANNEL), (node.kind in REDUCTIONS, 0))
        self.launches = 1 + max(launch for launch, _ in self.turns.values())

    def _in_memory(self, node: Node) -> bool:
        return node.kind == "load" or node in self._stored

    def _store(self, node: Node) -> None:
        if node.kind != "load":
            self._stored.add(node)

    def _store_for(self, node: Node) -> None:
        """Store what ``node`` cannot, or should not, compute for itself."""
        if node.kind in SHUFFLES:
            self._store(node.inputs[0])
        elif is_stencil(node) and not self._grows_from_few_channels(node):
            self._make_cheap(node.inputs[-1])
        if mixes_channels(node) and not (node.kind == "convolve" and is_dense(node)):  # only that one follows seams
            for source in node.inputs:
                if not self._in_memory(source) and seams(source, self._in_memory):
                    self._store(source)

    def _grows_from_few_channels(self, node: Node) -> bool:
        source = node.inputs[-1]
        if node.kind != "grow" or source.kind != "convolve" or taps(source) > 1:
            return False
        return self._in_memory(source.inputs[0]) and source.inputs[0].channels <= FEW_CHANNELS

    def _make_cheap(self, node: Node) -> None:
        """Store ``node``, or less where it is only a scaled or rearranged form of something else."""
        if self._in_memory(node):
            return
        scales = node.kind == "convolve" and taps(node) == 1 and group_shape(node)[0] == 1 and not is_dense(node)
        weighs = node.kind == "multiply" and node.inputs[1].channels == 1 and self._in_memory(node.inputs[0])
        if weighs and self._is_slight(node.inputs[1]):
            self._repeated.update(upstream(node.inputs[1:], self._in_memory))
        elif (
            scales or weighs or node.kind in ("zeros", "spread", "slice", "concat", "times", "scale_border", *SHUFFLES)
        ):
            for source in node.inputs:
                self._make_cheap(source)
        else:
            self._store(node)

    def _is_slight(self, node: Node) -> bool:
        """Whether it takes only a few numbers for each pixel, once its inputs are loaded."""
        steps = upstream([node], self._in_memory)
        return all(step.channels <= 4 and step.level == node.level and taps(step) == 1 for step in steps)

    def _store_shared(self) -> None:
        """Store each image that would cost more to compute again for its other uses."""
        uses: dict[Node, float] = defaultdict(float)
        for node in reversed({sibling_key(node): node for node in self.nodes}.values()):
            for source in dict.fromkeys(node.inputs):
                if node.kind == "slice":
                    uses[source] += max(uses[node], 1) * node.channels / source.channels
                else:
                    uses[source] += _passes(node, source)
        cost: dict[Node, float] = {}
        for node in self.nodes:
            cost[node] = _cost(node, [cost[source] for source in node.inputs])
            may_store = node.kind not in REDUCTIONS and node not in self._repeated
            if may_store and (uses[node] - 1) * (cost[node] - 1) > HANDOVER_COST:
                self._store(node)
            if self._in_memory(node):
                cost[node] = 1

    def _earliest(self, node: Node, so_far: Reach) -> tuple[int, int]:
        """The first turn at which ``node`` can be computed for a step that has reached it ``so_far``."""
        turns = [(0, 0)]
        for source in node.inputs:
            distance = max(so_far, reach(node, source))
            if source.kind == "load" or source not in self.turns:
                turns.append(self._earliest(source, distance))
                continue
            launch, phase = self.turns[source]
            if distance <= Reach.PIXEL:
                turns.append((launch, phase + (distance == Reach.PIXEL)))
            elif distance == Reach.BLOCK and source.kind == "normalize" and not seams(source, self._in_memory):
                # It is cheaper to repeat than to wait for.
                turns.append(min((launch + 1, 0), self._earliest(source, distance)))
            else:
                turns.append((launch + 1, 0))
        return max(turns)


def _passes(node: Node, source: Node) -> int:
    """About how often ``node`` asks for each element of ``source``."""
    if node.kind == "correlate" and is_dense(node):
        inputs, outputs = group_shape(node)
        return taps(node) * -(-(inputs if source is node.inputs[0] else outputs) // 64)
    return -(-node.channels // 128) if is_dense(node) else 1


def _cost(node: Node, inputs: list[float]) -> float:
    """Of one element, given those of the inputs."""
    if node.kind in CONVOLUTIONS:
        count, per_group = 4 if node.kind == "grow" else taps(node), group_shape(node)[0]
        gathering = inputs[0] * node.inputs[0].channels / node.channels
        return count * (gathering + (2 * per_group * PRODUCT_COST + 1 if is_dense(node) else 0))
    if node.kind == "concat":
        return max(inputs)
    if node.kind == "channel_dot":
        return sum(inputs) * node.inputs[0].channels
    if node.kind == "multiply":
        return inputs[0] + inputs[1] * node.inputs[1].channels / node.channels
    is_function = node.kind in ACROSS_CHANNELS or node.kind in ("gelu", "gelu_backward", "sigmoid")
    return sum(inputs) + is_function * FUNCTION_COST
