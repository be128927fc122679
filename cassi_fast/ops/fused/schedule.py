"""Schedules a program for the CPU, which streams image rows through all of its steps.

Time advances by one finest row a tick. Each step lags its inputs just enough to find the rows that it reads, and each
image keeps only the rows that are still to be read, in a ring.
"""

from collections import defaultdict

from .graph import Program
from .lowering import lower
from .rows import Buffer, Step, View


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
    readers: dict[Buffer, list[tuple[int, Step]]] = defaultdict(list)  # each with the lag at which it leaves a row
    lasting = set()
    for step in steps:
        for view, first, _ in step.reads():
            readers[view.buffer].append((step.lag - first, step))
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
            buffer.offset = max(buffer.offset, other.offset + other.depth * other.channels)

    def is_last_reader(step: Step, buffer: Buffer) -> bool:
        """Whether it is the last to read any row. Within a tick, the steps go in their order."""
        order = sorted(readers[buffer], key=lambda reader: reader[0]) if buffer in lasting else readers[buffer]
        return order[-1][1] is step

    for buffer in readers:
        if buffer in lasting:
            place(buffer)
            live.append(buffer)
    for step in steps:
        if step.out is not None and (out := step.out.buffer) not in live:
            sources = [(view, first) for view, first, _ in step.reads() if _can_overwrite(step, view)]
            if sources := [(view, first) for view, first in sources if is_last_reader(step, view.buffer)]:
                out.lie_on(sources[0][0].buffer, -sources[0][1] // 2**step.level)
            else:
                place(out)
            live.append(out)
        live[:] = [buffer for buffer in live if buffer in lasting or not is_last_reader(step, buffer)]


def _can_overwrite(step: Step, view: View) -> bool:
    assert step.out is not None
    alone = sum(other.buffer is view.buffer for other in step.inputs) == 1
    fits = view.start == 0 and view.channels >= step.out.channels == step.out.buffer.channels
    return view in step.overwrites and alone and fits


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
    steps = lower(program)
    _set_lags(steps)
    _set_margins(steps)
    _place_buffers(steps)
    _find_movers(steps)
    return steps
