"""Decides which values go through memory, and which are computed together in which launch."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from cassi_fast.ops.fused.graph import in_order

from .lowering import Lowered
from .tiling import HELD
from .values import ADD, COPY, MULTIPLY, Op, Value, upstream

REPEATED_STEPS = 2  # the most that a window computes again for each of its taps, rather than have them stored
MOST_WINDOWS = 2  # that one product computes for itself
MULTIPLY_ADDS_IN_A_LOAD = 24  # those of a window that take as long as one float does from memory


class Plan:
    """Attributes:
    launches: for each launch its tasks, and for each task the values that it stores or sums.
    turns: the launch of each such value.
    """

    def __init__(self, program: Lowered, scattered: frozenset[int]) -> None:
        """``scattered`` are the image operands that are not channels-last."""
        self._values, self._scattered = program.values, scattered
        self._stored = {*program.places, *program.sums}
        self._ends: set[Value] = set()  # stored values that even their own pixels' next steps read back
        self._users: dict[Value, set[Value]] = defaultdict(set)
        for value in self._values:
            for source in value.inputs:
                self._users[source].add(value)
        for value in self._values:
            self._store_for(value)
        while True:
            self.turns = self._turns()
            self.launches = [self._tasks(turn) for turn in range(max(self.turns.values()) + 1)]
            if (shared := self._most_shared()) is None:
                return
            self._stored.add(shared)

    def is_read(self, value: Value, turn: int) -> bool:
        """Whether that launch finds it in scratch memory or a result."""
        return self.turns.get(value, turn) < turn

    def computed(self, roots: Iterable[Value], turn: int) -> list[Value]:
        return upstream(roots, lambda value: self.is_read(value, turn))

    def _is_at_hand(self, value: Value) -> bool:
        return value in self._stored or not value.inputs or value.op is Op.VIEW

    def _behind(self, value: Value) -> list[Value]:
        """What has to be computed for it."""
        return [] if self._is_at_hand(value) else upstream([value], self._is_at_hand)

    def _store(self, value: Value) -> None:
        """A window needs whole vectors of channels, so it has other images copied first."""
        is_scattered = value.operand in self._scattered or value.part.step > 1
        if value.inputs or (is_scattered and value.channels > 1):
            self._stored.add(value)

    def _store_for(self, value: Value) -> None:
        """Store what ``value`` cannot, or should not, compute for itself."""
        for source in value.inputs:
            if source.channels == 1 < value.channels and self._is_windowed(source):
                self._store(source)  # its few lanes would be spread over other threads than those that need them
            if value.op is Op.VIEW or self._is_too_heavy_for(value, source):
                self._stored.add(source)
                self._ends.add(source)
            elif value.op is Op.PRODUCT and value.moves:
                self._store(source)
            elif value.op is Op.WEAVE:
                if source.op is not Op.WINDOW or source.stride > 1:
                    self._make_cheap(source, copies=False)
            elif value.op is Op.WINDOW and value.stride == 2 and value.taps.size == 4:
                # No two results share a pixel, so nothing is computed twice.
                for narrow in [
                    a for step in self._behind(source) for a in step.inputs if a.channels == 1 < step.channels
                ][::-1]:
                    if narrow in self._behind(source):
                        self._store(narrow)
                if not all(step.op in (Op.MAP, Op.WINDOW) and step.stride == 1 for step in self._behind(source)):
                    self._make_cheap(source)
            elif value.moves or value.op is Op.PRODUCT_SUM:
                self._make_cheap(source, copies=value.moves)

    def _is_too_heavy_for(self, value: Value, source: Value) -> bool:
        """Whether a task that went on from ``source`` to ``value`` would repeat much work, or run out of registers."""
        steps = self._mapped_from(source)
        if value.formula == ADD and source.op is Op.ACROSS:  # a sum over several parts would tie their tasks together
            return source in steps and self._is_windowed(source.inputs[0])
        if any(
            step.op is Op.PRODUCT and any(a.channels > HELD and self._is_windowed(a) for a in step.inputs)
            for step in steps
        ):
            others = [other for other in value.inputs if other is not source]
            return value.op in (Op.PRODUCT, Op.ACROSS) or (value.op is Op.MAP and any(map(self._is_windowed, others)))
        if value.op is not Op.PRODUCT or value.moves:
            return False
        if not self._is_windowed(source):
            return min(value.channels, source.channels) > HELD and any(step.op is Op.PRODUCT for step in steps)
        is_nested = any(step.stride > 1 and any(a.moves for a in self._behind(step.inputs[0])) for step in steps)
        return is_nested or value.channels > HELD or len(value.inputs) > MOST_WINDOWS

    def _mapped_from(self, value: Value) -> list[Value]:
        """The steps whose results become ``value``, element by element, within one task."""
        found = in_order([value], lambda step: step.inputs if step.op is Op.MAP and step not in self._ends else ())
        return [step for step in found if step.inputs and step not in self._ends and step.channels == value.channels]

    def _is_windowed(self, value: Value) -> bool:
        return any(step.op in (Op.WINDOW, Op.WEAVE) for step in self._mapped_from(value))

    def _make_cheap(self, value: Value, copies: bool = True) -> None:
        """Store ``value``, or else what it is only a scaled or sampled form of, if that has other uses too."""
        kept, step, asides, needed = value, value, list[Value](), list[Value]()
        for _ in range(REPEATED_STEPS):
            wide = [source for source in step.inputs if source.channels > 1 and source.op is not Op.WEIGHT]
            is_slight = step.formula in (ADD, MULTIPLY, COPY) or (step.op is Op.WINDOW and not step.packs)
            if self._is_at_hand(step) or not is_slight or len(wide) != 1:
                break
            asides += [source for source in step.inputs if source.channels == 1]
            (step,) = wide
            if self._is_at_hand(step) or len(self._users[step]) > 1:
                kept, needed = step, asides.copy()
        for stored in kept, *needed:
            if copies or not self._is_at_hand(stored):
                self._store(stored)

    def _turns(self) -> dict[Value, int]:
        # The first launch that can compute a value for its own pixels and channels, and the first that can get at any.
        here: dict[Value, int] = {}
        anywhere: dict[Value, int] = {}
        for value in self._values:
            is_local = not value.moves and value.op is not Op.PRODUCT_SUM
            here[value] = max(
                (
                    (here if is_local and a not in self._ends and not _loops_over(value, a) else anywhere)[a]
                    for a in value.inputs
                ),
                default=0,
            )
            is_stored = value in self._stored
            anywhere[value] = here[value] + 1 if is_stored else max((anywhere[a] for a in value.inputs), default=0)
        return {value: here[value] for value in self._values if value in self._stored}

    def _tasks(self, turn: int) -> list[list[Value]]:
        """Values of one level are computed together if they share work."""
        tasks: list[tuple[list[Value], set[Any]]] = []
        alone = []
        for root in (value for value, own in self.turns.items() if own == turn):
            if root.op in (Op.WINDOW_SUM, Op.PRODUCT_SUM):
                alone.append([root])
                continue
            roots, work = [root], {(root.level, item) for item in self._work(root, turn)}
            for other in [task for task in tasks if task[1] & work]:
                tasks.remove(other)
                roots, work = other[0] + roots, other[1] | work
            tasks.append((roots, work))
        return alone + [roots for roots, _ in tasks]  # the long-running sums start first

    def _work(self, root: Value, turn: int) -> Iterable[Any]:
        for value in self.computed([root], turn):
            if value.inputs or value is root:
                yield value
            for source in value.inputs:
                if source.op is not Op.WEIGHT and source.channels > 1:
                    yield source, value.level, value.moves

    def _most_shared(self) -> Value | None:
        """A value that several tasks or loops would each compute, at a higher cost than a trip to memory."""
        places: dict[Value, set[Any]] = defaultdict(set)
        for turn, tasks in enumerate(self.launches):
            for roots in tasks:
                loops: dict[Value, set[Any]] = defaultdict(set, {root: {None} for root in roots})
                for value in reversed(self.computed(roots, turn)):
                    own = loops[value] if value.channels > HELD else {None}
                    places[value] |= {(roots[0], loop) for loop in own}
                    for source in value.inputs:
                        loops[source] |= {value} if _loops_over(value, source) else own
        shared = [
            value
            for value in self._values
            if (uses := len(places[value])) > 1 and self._cost(value) * (uses - 1) > value.channels * uses
        ]
        # One channel costs least to store, and often leaves little else to repeat.
        return max(reversed(shared), key=lambda value: value.channels == 1, default=None)

    def _cost(self, value: Value) -> float:
        """Of computing it, in channels loaded from memory."""
        behind = self._behind(value)
        loads = {a for step in behind for a in step.inputs if a not in behind and a.op is not Op.WEIGHT}
        return sum(load.channels for load in loads) + sum(map(_work, behind))


def _work(step: Value) -> float:
    if step.op is Op.WINDOW:
        return step.channels * len(step.packs) * step.taps.size / MULTIPLY_ADDS_IN_A_LOAD
    if step.op in (Op.PRODUCT, Op.ACROSS):  # their tiles pass through shared memory
        return step.taps.size * sum(value.channels for value in (step, *step.inputs)) / 2
    return 0


def _loops_over(value: Value, source: Value) -> bool:
    return value.op in (Op.PRODUCT, Op.ACROSS) and source.channels > HELD
