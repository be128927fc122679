"""Schedules a program for the CPU, which streams image rows through all of its steps.

Time advances by one finest row a tick. Each step lags its inputs just enough to find the rows that it reads, and each
image keeps only the rows that are still to be read, in a ring.
"""

from .graph import Program
from .lowering import lower
from .rows import Buffer, Step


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
    for view in step.overwrites:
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
    steps = lower(program)
    _set_lags(steps)
    _set_margins(steps)
    _place_buffers(steps)
    _find_movers(steps)
    return steps
