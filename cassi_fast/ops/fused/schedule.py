"""Schedules a program for the CPU, which streams image rows through all of its steps.

Time advances by one finest row a tick. Each step lags its inputs just enough to find the rows that it reads, and each
image keeps only the rows that are still to be read, in a ring.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .graph import REDUCTIONS, Node, Operand, Program

_IN_PLACE = {"add", "multiply", "times", "scale_border", "normalize", "softmax", "gelu", "sigmoid", "gated_gelu"}
_IN_PLACE |= {f"{kind}_backward" for kind in _IN_PLACE}

_BLOCK_ROWS = 4
_FEWEST_BLOCK_CHANNELS = 12  # with fewer, Winograd's transforms cost more than they save


class Ring(NamedTuple):
    level: int = 0
    channels: int = 0
    offset: int = 0
    depth: int = 1
    slot: int = 0
    mover: int = -1
    first: int = 0


class WeightShape(NamedTuple):
    tensor: int
    outputs: int
    inputs: int
    rows: int
    columns: int


@dataclass(eq=False)
class Buffer:
    level: int
    channels: int
    writers: list["Step"] = field(default_factory=list)
    offset: int = 0
    depth: int = 1
    mover: int = -1


@dataclass(frozen=True)
class View:
    """Some channels of a buffer."""

    buffer: Buffer
    start: int
    channels: int

    @property
    def ring(self) -> Ring:
        buffer = self.buffer
        return Ring(
            buffer.level,
            self.channels,
            buffer.offset + self.start,
            buffer.depth,
            buffer.channels,
            buffer.mover,
            self.start,
        )

    def part(self, start: int, channels: int) -> "View":
        return View(self.buffer, self.start + start, channels)

    def writers(self) -> list["Step"]:
        return [step for step in self.buffer.writers if step.out is not None and self.overlaps(step.out)]

    def overlaps(self, other: "View") -> bool:
        return other.start < self.start + self.channels and self.start < other.start + other.channels


@dataclass(eq=False)
class Step:
    """As ``Step`` in csrc/common/plan.h. A convolution's second input is added to its result."""

    kind: str
    level: int
    inputs: list[View]
    out: View | None = None
    image: int = -1
    weight: WeightShape | None = None
    bias: WeightShape | None = None
    groups: int = 1
    factor: float = 1.0
    transposed: bool = False
    mean: bool = False
    per_sample: bool = False
    padded: bool = False
    lag: int = 0
    margin: int = 0
    halo: int = 0

    @property
    def ring(self) -> Ring:
        return Ring() if self.out is None else self.out.ring

    @property
    def ahead(self) -> int:
        """The finest rows below its own that this step may do at once."""
        return (_BLOCK_ROWS - 1) * 2**self.level if self.kind.endswith("_blocks") else 0

    def reach(self, position: int) -> tuple[int, int]:
        """The finest rows and columns that this step reads of an input, beyond those under its own pixel."""
        if self.weight is None or self.kind in ("spread", "pixel_sum"):
            return 0, 0
        pixel = 2 ** min(self.level, self.inputs[position].buffer.level)
        rows, columns = (self.weight.rows - 1) // 2 * pixel, (self.weight.columns - 1) // 2 * pixel
        if self.kind in ("correlate", "correlate_blocks"):  # the window's columns may move either input
            return rows * position, columns
        return (rows, columns) if position == (self.kind == "correlate_strided") else (0, 0)

    def reads(self) -> Iterator[tuple[View, int, int]]:
        """For each input: the view, and the first and last row read, in finest rows from this step's own."""
        for position, view in enumerate(self.inputs):
            own, theirs, reach = 2**self.level, 2**view.buffer.level, self.reach(position)[0]
            tops = range(0, max(own, theirs), own)
            first = min((top - reach) // theirs * theirs - top for top in tops)
            last = max((top + own - 1 + reach) // theirs * theirs - top for top in tops)
            yield view, first, last + self.ahead


def _shape(operand: Operand | None) -> WeightShape | None:
    return None if operand is None else WeightShape(operand.index, operand.outputs, operand.inputs, *operand.window)


def _runs_in_blocks(node: Node) -> bool:
    """Whether it is a dense 3 × 3 convolution, or its weight's gradient, that Winograd's method pays for."""
    is_dense_3x3 = node.kind in ("convolve", "correlate") and node.window == (3, 3) and node.groups == 1
    return is_dense_3x3 and min(node.channels, node.inputs[-1].channels) >= _FEWEST_BLOCK_CHANNELS


class _Lowering:
    """Turns nodes into steps. Slices become views, and parts write their own sums and concatenations."""

    def __init__(self, program: Program) -> None:
        self.finest = program.finest
        self.uses = Counter([*program.results, *(source for node in program.nodes for source in node.inputs)])
        self.views: dict[Node, View] = {}
        self.steps: list[Step] = []
        for index, result in enumerate(program.results, program.operands):
            self._result(index, result)
        self._hoist_results()

    def _result(self, index: int, node: Node) -> None:
        if node.kind not in REDUCTIONS:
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
        return Step(
            f"{node.kind}_blocks" if _runs_in_blocks(node) else node.kind,
            node.level - self.finest,
            inputs,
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
        if node.kind == "add":
            for term, other in (node.inputs[::-1], node.inputs):
                if term.kind == "convolve" and self.uses[term] == 1 and not _runs_in_blocks(term):
                    node, sources = term, (term.inputs[0], other)
                    break
        self._write(self._step(node, [self._view(source) for source in sources]), out)

    def _write(self, step: Step, out: View) -> None:
        step.out = out
        out.buffer.writers.append(step)
        self.steps.append(step)


def _set_lags(steps: list[Step]) -> None:
    """Results come as early as they can, and all else as late as they allow, which keeps the rings short."""
    for step in steps:
        step.lag = max((writer.lag + last for view, _, last in step.reads() for writer in view.writers()), default=0)
    latest: dict[Step, int] = {}
    for step in reversed(steps):
        step.lag = latest.get(step, step.lag)
        for view, _, last in step.reads():
            for writer in view.writers():
                latest[writer] = min(latest.get(writer, step.lag - last), step.lag - last)


def _set_margins(steps: list[Step]) -> None:
    for step in reversed(steps):
        pixel = 2**step.level
        step.margin, step.halo = step.margin + -step.margin % pixel, step.halo + -step.halo % pixel
        for position, view in enumerate(step.inputs):
            rows, columns = step.reach(position)
            for writer in view.writers():
                writer.margin, writer.halo = (
                    max(writer.margin, step.margin + rows),
                    max(writer.halo, step.halo + columns),
                )
                writer.padded |= columns > 0


def _place_buffers(steps: list[Step]) -> None:
    """A buffer that is written and read within one tick shares its memory with others like it."""
    last_read: dict[Buffer, Step] = {}
    lasting = set()
    for step in steps:
        for view, first, _ in step.reads():
            last_read[view.buffer] = step
            for writer in view.writers():
                age = step.lag - first - writer.lag + writer.ahead
                view.buffer.depth = max(view.buffer.depth, age // 2**writer.level + 1)
                if age:
                    lasting.add(view.buffer)

    live: list[Buffer] = []

    def place(buffer: Buffer) -> None:
        buffer.offset = 0
        for other in sorted((other for other in live if other.level == buffer.level), key=lambda other: other.offset):
            if other.offset >= buffer.offset + buffer.depth * buffer.channels:
                break
            buffer.offset = other.offset + other.depth * other.channels
        live.append(buffer)

    for buffer in last_read:
        if buffer in lasting:
            place(buffer)
    for step in steps:
        ending = [buffer for buffer in live if last_read[buffer] is step and buffer not in lasting]
        if step.out is not None and step.out.buffer not in live:
            if (source := _overwritable(step, ending)) is None:
                place(step.out.buffer)
            else:
                step.out.buffer.offset = source.offset
                live.append(step.out.buffer)
        live[:] = [buffer for buffer in live if buffer not in ending]


def _overwritable(step: Step, ending: list[Buffer]) -> Buffer | None:
    """An input that ``step`` is the last to read, and can write its result over."""
    assert step.out is not None
    candidates = step.inputs if step.kind in _IN_PLACE else step.inputs[1:] if step.kind == "convolve" else []
    for view in candidates:
        alone = sum(other.buffer is view.buffer for other in step.inputs) == 1
        fits = view.start == 0 and view.channels >= step.out.channels == step.out.buffer.channels
        if view.buffer in ending and alone and fits:
            return view.buffer
    return None


def _find_movers(steps: list[Step]) -> None:
    """A tensor can stand in for its buffer unless that needs zeros around it, or holds pixels that others store."""
    for index, step in enumerate(steps):
        if step.kind in ("load", "store"):
            view = step.out or step.inputs[0]
            buffer = view.buffer
            padded = any(writer.padded for writer in buffer.writers)
            shared = step.kind == "store" and any(writer.margin or writer.halo for writer in buffer.writers)
            if view.channels == buffer.channels and buffer.mover < 0 and not padded and not shared:
                buffer.mover = index


def schedule(program: Program) -> list[Step]:
    steps = _Lowering(program).steps
    _set_lags(steps)
    _set_margins(steps)
    _place_buffers(steps)
    _find_movers(steps)
    return steps
