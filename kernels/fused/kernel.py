"""Joins each launch's tasks into one Triton kernel. Equal tasks share a function, and equal launches a kernel."""

import functools
import hashlib
import linecache
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton

from cassi_fast.ops.fused.graph import Program

from . import functions
from .arguments import Argument, Count, Given, Layout, Scratch, Stride
from .context import Context
from .lowering import lowered
from .tasks import Task, tasks_of
from .tiling import Tiling
from .values import Op

MOST_LINES = 800  # a longer kernel is slow to compile, and gives all its tasks the registers of the largest


@dataclass(frozen=True)
class Launch:
    """The kernel takes the end of each family's programs, and then ``arguments``, each for the task beside it.

    No later launch needs the images ``last_used``.
    """

    kernel: Any
    families: list[list[Task]]
    arguments: list[tuple[Argument, Task]]
    last_used: list[Scratch] = field(default_factory=list)


@functools.cache
def generate(
    program: Program, layouts: tuple[Layout | None, ...], dtype: torch.dtype, precision: str, tiling: Tiling
) -> list[Launch]:
    context = Context(lowered(program), program.operands, layouts, dtype, precision, tiling)
    turns = (_families(tasks_of(context, turn), layouts) for turn in range(len(context.plan.launches)))
    launches = [_launch(group) for families in turns for group in _grouped(families)]
    last_users = {a: launch for launch in launches for a, _ in launch.arguments if isinstance(a, Scratch)}
    for scratch, launch in last_users.items():
        launch.last_used.append(scratch)
    return launches


def _families(tasks: list[Task], layouts: tuple[Layout | None, ...]) -> list[list[Task]]:
    families: dict[Any, list[Task]] = {}
    for task in tasks:
        types = [layouts[a.number] if isinstance(a, Given) else type(a) for a in task.source.parameters]
        families.setdefault((task.level, *task.source.lines, *types), []).append(task)
    return list(families.values())


def _grouped(families: list[list[Task]]) -> list[list[list[Task]]]:
    """As few kernels as stay short."""
    groups: list[list[list[Task]]] = []
    for family in families:
        fitting = (
            group for group in groups if sum(len(task.source.lines) for task, *_ in (*group, family)) <= MOST_LINES
        )
        if (group := next(fitting, None)) is None:
            groups.append(group := [])
        group.append(family)
    return groups


def _launch(families: list[list[Task]]) -> Launch:
    names: dict[Any, str] = {}
    arguments: list[tuple[Argument, Task]] = []

    def name(argument: Argument, task: Task) -> str:
        key = (argument, task) if isinstance(argument, Count) else argument
        if key not in names:
            names[key] = f"a{len(names)}"
            arguments.append((argument, task))
        return names[key]

    text, dispatch, start = "", ["program = tl.program_id(0)"], "0"
    ends = [f"task{number}_end" for number in range(len(families))]
    for number, (end, family) in enumerate(zip(ends, families, strict=True)):
        first, lines = family[0], [f"own = program - {start}"]
        if family[1:]:  # they take turns, so that those which read the same pixels run at the same time
            lines += [f"member = own % {len(family)}", f"own = own // {len(family)}"]
        given = zip(*([name(argument, first) for argument in task.source.parameters] for task in family), strict=True)
        lines.append(f"task{number}(own, {', '.join(chosen('member', options) for options in given)})")
        text += define(f"task{number}", ["program", *first.source.parameters.values()], first.source.lines)
        # A kernel of one task needs no branch.
        dispatch += (
            [f"{'el' * bool(number)}if program < {end}:", *(f"    {line}" for line in lines)] if ends[1:] else lines
        )
        start = end

    sizes = [names[key] for key, (a, _) in zip(names, arguments, strict=True) if isinstance(a, Count | Stride)]
    ops = {value.op for task, *_ in families for value in task.computed} - {Op.MAP} or {Op.MAP}
    title = "_".join(op.name.lower() for op in Op if op in ops)
    kernel = loaded(title, text + define(title, [*ends, *names.values()], dispatch, [*ends, *sizes]))
    return Launch(kernel, families, arguments)


def chosen(index: str, options: Sequence[str], first: int = 0) -> str:
    """An expression for ``options[index]``."""
    if len(set(options)) == 1:
        return options[0]
    half = len(options) // 2
    low, high = chosen(index, options[:half], first), chosen(index, options[half:], first + half)
    return f"tl.where({index} < {first + half}, {low}, {high})"


def define(name: str, parameters: Iterable[str], lines: Iterable[str], varying: Sequence[str] = ()) -> str:
    """Triton compiles again for values of 1 and multiples of 16, except in the parameters that are ``varying``."""
    header = f"@triton.jit(do_not_specialize={list(varying)})\ndef {name}({', '.join(parameters)}):"
    return "\n    ".join([header, *lines]) + "\n\n"


@functools.cache
def loaded(name: str, text: str) -> Any:
    """Triton reads a function's source through `linecache`, so the text is entered there."""
    filename = f"<cassi_fast {name} {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    names = vars(functions) | {"__name__": __name__, "triton": triton}
    exec(compile(text, filename, "exec"), names)
    return names[name]
