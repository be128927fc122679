"""The graph of steps that the kernels run, and the record that describes each kind of step."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol, TypeVar

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Kind:
    """All that is known about a kind of step. No field has a default, so none can be forgotten.

    A step's *arguments* are its inputs, then its weight and its bias if it has them. Pixels outside an image are zero.

    Attributes:
        plain: the definition, ``plain(node, *arguments)``. A step without inputs first gets an image of its size.
        shape: checks a draft of the node, and returns the fields that follow from the others.
        reach: the rows and columns read of the last input around a pixel, at the finer of their two levels.
        gradient: ``gradient(node, result's gradient)`` gives each argument's. None where only derived graphs hold it.
        cost: the multiply-adds for a pixel of the result, or as many as take the same time.
        in_place: whether the result may be written over an input.
        row: the name of its function in csrc/cpu/fused/kinds.cpp, if it has one.
        formula: if it is elementwise, its Triton expression. Any input may then have just one channel.
        expansion: if it is composite, ``expansion(node, *inputs)`` spells it out in simpler steps.
    """

    plain: Callable[..., Tensor]
    shape: Callable[["Node"], dict[str, Any]]
    reach: Callable[["Node"], tuple[int, int]]
    gradient: Callable[["Node", Any], Sequence["Node"]] | None
    cost: Callable[["Node"], float]
    in_place: bool
    row: str | None
    formula: str | None
    expansion: Callable[..., "Node"] | None


KINDS: dict[str, Kind] = {}  # filled by the modules of `kinds`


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


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One step and its result: an image of ``channels``, halved in size ``level`` times, or a sum over pixels."""

    kind: str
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
    shape: tuple[int, ...] = ()  # of a sum over pixels, without the batch

    @property
    def is_sum(self) -> bool:
        return bool(self.shape)

    @property
    def weights(self) -> list[Operand]:
        return [operand for operand in (self.weight, self.bias) if operand is not None]

    @property
    def operands(self) -> list[int]:
        """The places of the program's tensors that this step reads."""
        return [weight.index for weight in self.weights] if self.operand is None else [self.operand]

    @property
    def settings(self) -> tuple[Any, ...]:
        """All fields but the inputs."""
        return tuple([getattr(self, name) for name in _SETTINGS])

    def __repr__(self) -> str:
        return f"<{self.kind} of {self.channels} channels at level {self.level}>"

    def __add__(self, other: "Node | float") -> "Node":
        return _commuting("add", self, other) if isinstance(other, Node) else step("plus", self, factor=other)

    def __sub__(self, other: "Node") -> "Node":
        return self + other * -1.0

    def __mul__(self, other: "Node | float") -> "Node":
        return _commuting("multiply", self, other) if isinstance(other, Node) else step("times", self, factor=other)

    def __truediv__(self, other: "Node") -> "Node":
        return step("divide", self, other)

    def slice(self, start: int, channels: int) -> "Node":
        """Some of the channels. Those of a slice or a concatenation are taken from what that was made of."""
        if (start, channels) == (0, self.channels):
            return self
        if self.kind == "slice":
            return self.inputs[0].slice(self.start + start, channels)
        if self.kind == "zeros":
            return replace(self, channels=channels)
        if self.kind != "concat":
            return step("slice", self, start=start, channels=channels)
        spans = [(part, max(start - at, 0), min(start + channels - at, part.channels)) for at, part in self.parts()]
        return concat(*(part.slice(low, high - low) for part, low, high in spans if low < high))

    def parts(self) -> list[tuple[int, "Node"]]:
        """The inputs of a concatenation, each after its first channel there."""
        starts = itertools.accumulate((part.channels for part in self.inputs), initial=0)
        return list(zip(starts, self.inputs, strict=False))

    def on(self, *inputs: "Node") -> "Node":
        """The same step on other inputs."""
        if inputs == self.inputs:
            return self
        return inputs[0].slice(self.start, self.channels) if self.kind == "slice" else replace(self, inputs=inputs)


_SETTINGS = [field.name for field in fields(Node) if field.name != "inputs"]


def step(kind: str, *inputs: Node, channels: int = 0, level: int = 0, **settings: Any) -> Node:
    """A node that its kind's shape rule has checked and completed."""
    draft = Node(kind, inputs, channels, level, **settings)
    return replace(draft, **KINDS[kind].shape(draft))


def _commuting(kind: str, a: Node, b: Node) -> Node:
    return step(kind, a, b) if a.channels >= b.channels else step(kind, b, a)


def concat(*parts: Node) -> Node:
    return parts[0] if len(parts) == 1 else step("concat", *parts)


class _HasInputs(Protocol):
    @property
    def inputs(self) -> Sequence[Any]: ...


N = TypeVar("N", bound=_HasInputs)


def in_order(results: Iterable[N], inputs: Callable[[N], Sequence[N]] = lambda node: node.inputs) -> list[N]:
    """All that ``results`` depend on, each node after its inputs."""
    seen: dict[N, None] = {}
    stack = [(result, False) for result in results][::-1]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            seen[node] = None
        elif node not in seen:
            stack += [(node, True), *((source, False) for source in reversed(inputs(node)))]
    return list(seen)


def rewritten(results: Iterable[Node], change: Callable[[Node], Node] = lambda node: node) -> list[Node]:
    """``results``, with ``change`` applied to each node from the inputs up, and with equal nodes made one."""
    results, changed, shared, known = list(results), {}, {}, {}  # type: ignore[var-annotated]
    for node in in_order(results):
        changed[node] = change(node.on(*(changed[source] for source in node.inputs)))
    for node in in_order(changed[result] for result in results):
        same = node.on(*(shared[source] for source in node.inputs))
        shared[node] = known.setdefault((same.inputs, repr(same.settings)), same)  # repr tells -0.0 from 0.0
    return [shared[changed[result]] for result in results]


class Program:
    """A graph for any batch and image size. Level 0 is the size of operand 0, which is always an image.

    A sum over pixels is only ever a result. Programs that do the same have the same ``key``, in any process.
    """

    def __init__(self, name: str, operands: int, results: Iterable[Node]) -> None:
        results = tuple(results)
        self.name = name
        self.operands = operands
        self.nodes = in_order(results)  # before the results, so that pickle need not recurse deeply
        self.results = results
        self.finest = min([0, *(node.level for node in self.nodes)])
        self.coarsest = max([0, *(node.level for node in self.nodes)])
        number = {node: index for index, node in enumerate(self.nodes)}
        steps = [(node.settings, [number[source] for source in node.inputs]) for node in self.nodes]
        text = repr((operands, steps, [number[result] for result in results]))
        self.key = hashlib.sha256(text.encode()).hexdigest()[:32]

    def result_shapes(self, batch: int, height: int, width: int) -> list[tuple[int, ...]]:
        if height % 2**self.coarsest or width % 2**self.coarsest:
            raise ValueError(f"{self.name} expected sizes divisible by {2**self.coarsest}, got {height} × {width}")
        return [
            ((batch, *node.shape) if node.per_sample else node.shape)
            if node.is_sum
            else (batch, node.channels, size_at(height, node.level), size_at(width, node.level))
            for node in self.results
        ]


PROGRAMS: dict[str, Program] = {}


def program_of(name: str, operands: int, results: Iterable[Node]) -> Program:
    """The one `Program` for this graph, so that equal layers share their kernels."""
    program = Program(name, operands, rewritten(results))
    return PROGRAMS.setdefault(program.key, program)


def size_at(size: int, level: int) -> int:
    return size // 2**level if level >= 0 else size * 2**-level
