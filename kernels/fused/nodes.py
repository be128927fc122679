"""What the planner and the generator need to know about the nodes of ``cassi_fast.ops.fused.graph``."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

Node = Any
Program = Any

REDUCTIONS = ("pixel_sum", "correlate", "correlate_strided")
CONVOLUTIONS = ("convolve", "shrink", "grow")
SHUFFLES = ("shuffle", "unshuffle")
ACROSS_CHANNELS = ("normalize", "normalize_backward", "softmax", "softmax_backward", "channel_dot")


def lowered_results(program: Program) -> list[Node]:
    """The program's results, with the gated GELU spelled out in simpler steps."""
    lowered: dict[Node, Node] = {}
    for node in program.nodes:
        inputs = tuple(lowered[source] for source in node.inputs)
        lowered[node] = _gated(*inputs) if node.kind.startswith("gated_gelu") else replace(node, inputs=inputs)
    return [lowered[node] for node in program.results]


def _gated(both: Node, gradient: Node | None = None) -> Node:
    half = both.channels // 2
    gate, value = both.slice(0, half), both.slice(half, half)

    def step(kind: str, *inputs: Node, channels: int = half) -> Node:
        return type(both)(kind, inputs, channels, both.level)

    if gradient is None:
        return step("gelu", gate) * value
    of_gate, of_value = step("gelu_backward", gate, gradient * value), gradient * step("gelu", gate)
    return step("concat", of_gate, of_value, channels=both.channels)


def upstream(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """``roots`` and all that they depend on, inputs first. Nodes that ``stop`` the search are left out."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            for source in node.inputs:
                if not stop(source):
                    visit(source)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


def group_shape(node: Node) -> tuple[int, int]:
    """The input and output channels in each group of a convolution, or of the one whose weight ``node`` belongs to."""
    outputs = node.inputs[0].channels if node.kind in REDUCTIONS else node.channels
    return node.inputs[-1].channels // node.groups, outputs // node.groups


def mixes_channels(node: Node) -> bool:
    return node.kind in ("convolve", "correlate") and group_shape(node) != (1, 1)


def is_dense(node: Node) -> bool:
    """Whether the step is a matrix product. Groups of one or two channels are cheaper element by element."""
    return mixes_channels(node) and max(group_shape(node)) > 2


def taps(node: Node) -> int:
    return node.window[0] * node.window[1]


def is_stencil(node: Node) -> bool:
    """Whether several pixels of the result need the same pixel of the last input."""
    if node.kind in ("shrink", "correlate_strided"):
        return node.window != (2, 2)
    return node.kind == "grow" or taps(node) > 1


def keeps_channels(node: Node, source: Node) -> bool:
    """Whether a range of the result's channels needs just the same range of ``source``'s."""
    mixes = node.kind in (*ACROSS_CHANNELS, *SHUFFLES) or mixes_channels(node)
    return source.channels == node.channels and not mixes


def sibling_key(node: Node) -> Any:
    """Convolutions that agree in this read the same taps, and are computed together."""
    if node.kind in CONVOLUTIONS and taps(node) > 1 and not is_dense(node):
        return node.kind, node.inputs, node.window, node.groups, node.channels, node.transposed
    return node


def seams(node: Node, in_memory: Callable[[Node], bool]) -> set[int]:
    """The channels at which concatenated parts meet. No chunk of channels crosses one."""

    def of(source: Node) -> set[int]:
        return set() if in_memory(source) else seams(source, in_memory)

    if node.kind == "slice":
        return {seam - node.start for seam in of(node.inputs[0]) if 0 < seam - node.start < node.channels}
    found, start = set[int](), 0
    if node.kind == "concat":
        for part in node.inputs:
            found |= {start + seam for seam in {0, *of(part)}}
            start += part.channels
        return found - {0}
    alike = [] if mixes_channels(node) else [source for source in node.inputs if source.channels == node.channels]
    return found.union(*map(of, alike))
