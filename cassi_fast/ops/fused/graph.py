"""The graph of steps that a fused operation is traced into, and that the kernels run."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# a, b are a node's inputs and w its weight. Pixels outside an image are zero.
Kind = Literal[
    "load",  # the image `operand`
    "zeros",
    "spread",  # w[channel] at every pixel, divided by the number of pixels if `mean`
    "slice",  # a's channels from `start`
    "concat",
    "add",
    "multiply",  # a · b; b may have one channel
    "times",  # a · factor
    "channel_dot",  # Σ over channels of a · b
    "convolve",  # with `groups` and `window`, keeping the size, plus `bias`; `transposed` is the adjoint
    "shrink",  # depthwise, stride 2, `window` 2 × 2 or (with padding 1) 4 × 4, plus `bias`
    "grow",  # the adjoint of shrink
    "unshuffle",  # by 2 ** (the change of level)
    "shuffle",
    "scale_border",  # the first and last row are multiplied by `factor`, and so are those columns
    "normalize",  # a / √(variance over channels + 1e-5)
    "softmax",  # over the channels of each of `groups`
    "gelu",
    "gated_gelu",  # gelu(first half of a) · second half
    "sigmoid",
    "hard_sigmoid",
    # The gradient of that step's input, from its input a and its result's gradient b ...
    "normalize_backward",
    "gelu_backward",
    "gated_gelu_backward",
    "hard_sigmoid_backward",
    # ... or from its result a.
    "softmax_backward",
    "sigmoid_backward",
    # Sums over all pixels, and over the batch unless `per_sample`. They can only be results.
    "pixel_sum",  # of a, divided by the number of pixels if `mean`
    "correlate",  # the gradient of convolve's weight: a is its result's gradient, b its input
    "correlate_strided",  # the same for shrink: a is the coarse image, b the fine one
]
REDUCTIONS = ("pixel_sum", "correlate", "correlate_strided")


@dataclass(frozen=True)
class Operand:
    """A weight: its place among a program's tensors, and its shape without the batch.

    A weight's axes follow from their number: (O), (B, O), (B, O, I), (O, I, KH, KW) or (B, O, I, KH, KW).
    """

    index: int
    shape: tuple[int, ...]
    per_sample: bool

    @property
    def outputs(self) -> int:
        return self.shape[0]

    @property
    def inputs(self) -> int:
        """Input channels per group."""
        return self.shape[1] if len(self.shape) > 1 else 1

    @property
    def window(self) -> tuple[int, int]:
        return (self.shape[2], self.shape[3]) if len(self.shape) == 4 else (1, 1)


def is_per_sample(dims: int) -> bool:
    return dims not in (1, 4)


@dataclass(frozen=True, eq=False)
class Node:
    """One step and its result: an image of ``channels``, halved in size ``level`` times, or a reduction."""

    kind: Kind
    inputs: tuple["Node", ...]
    channels: int
    level: int
    operand: int | None = None
    weight: Operand | None = None
    bias: Operand | None = None
    groups: int = 1
    window: tuple[int, int] = (1, 1)
    transposed: bool = False
    start: int = 0
    factor: float = 1.0
    mean: bool = False
    per_sample: bool = False
    shape: tuple[int, ...] = ()  # of a reduction's result, without the batch

    def __add__(self, other: "Node") -> "Node":
        require_alike(self, other)
        return Node("add", (self, other), self.channels, self.level)

    def __sub__(self, other: "Node") -> "Node":
        return self + other * -1.0

    def __mul__(self, other: "Node | float") -> "Node":
        if not isinstance(other, Node):
            return Node("times", (self,), self.channels, self.level, factor=other)
        wide, narrow = (self, other) if self.channels >= other.channels else (other, self)
        require_alike(wide, narrow, channels=narrow.channels > 1)
        return Node("multiply", (wide, narrow), wide.channels, wide.level)

    def slice(self, start: int, channels: int) -> "Node":
        if channels == self.channels:
            return self
        return Node("slice", (self,), channels, self.level, start=start)


def require_alike(a: Node, b: Node, *, channels: bool = True) -> None:
    if a.level != b.level:
        raise ValueError(f"expected images of one size, got sizes {2 ** abs(a.level - b.level)} times apart")
    if channels and a.channels != b.channels:
        raise ValueError(f"expected images with equally many channels, got {a.channels} and {b.channels}")


def in_order(results: Iterable[Node]) -> list[Node]:
    """All that ``results`` depend on, each node after its inputs."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            for source in node.inputs:
                visit(source)
            seen[node] = None

    for result in results:
        visit(result)
    return list(seen)


class Program:
    """A graph for any batch and image size. Level 0 is the size of operand 0, which is always an image."""

    def __init__(self, name: str, operands: int, results: Iterable[Node]) -> None:
        self.name = name
        self.operands = operands
        self.results = tuple(results)
        self.nodes = in_order(self.results)
        self.finest = min(0, *(node.level for node in self.nodes))
        self.coarsest = max(0, *(node.level for node in self.nodes))

    def result_shapes(self, batch: int, height: int, width: int) -> list[tuple[int, ...]]:
        if height % 2**self.coarsest or width % 2**self.coarsest:
            raise ValueError(f"{self.name} expected sizes divisible by {2**self.coarsest}, got {height} × {width}")
        return [
            ((batch, *node.shape) if node.per_sample else node.shape)
            if node.kind in REDUCTIONS
            else (batch, node.channels, size_at(height, node.level), size_at(width, node.level))
            for node in self.results
        ]


def size_at(size: int, level: int) -> int:
    return size // 2**level if level >= 0 else size * 2**-level
