"""Joins each launch's tasks into one Triton kernel."""

import functools
import hashlib
import linecache
import re
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from . import functions
from .nodes import REDUCTIONS, Node, Program
from .plan import Plan
from .source import Source
from .tasks import Context, Task, Tiling, tasks_of
from .tiles import ImageLayout

CLEARED_AT_ONCE = 1024

_TENSOR = re.compile(r"(operand|result|scratch)\d+(_read)?|task\d+_\d+_sums\d?|arrivals")
_PARAMETER = re.compile(r"\b(?:(?:operand|result|scratch|task)\d\w*|arrivals\w*|batch|height|width)\b")


@dataclass(frozen=True)
class Launch:
    function: Any
    parameters: list[str]
    tasks: list[Task]


@dataclass(frozen=True)
class Kernels:
    """A program's launches, and the channels-last images (channels, level) that they hand to each other."""

    launches: list[Launch]
    scratch: dict[str, tuple[int, int]]


@functools.cache
def generate(
    program: Program, operands: tuple[Any, ...], results: tuple[Any, ...], tiling: Tiling, precision: str
) -> Kernels:
    """The kernels for tensors of these layouts."""
    plan = Plan(program)
    layouts = {f"operand{index}": layout for index, layout in enumerate(operands)}
    homes: dict[Node, list[str]] = {node: [] for node in plan.turns}
    for index, node in enumerate(plan.results):
        homes[node].append(f"result{index}")
        layouts[f"result{index}"] = layouts[f"result{index}_read"] = results[index]
    scratch: dict[str, tuple[int, int]] = {}
    for node in plan.turns:
        if not homes[node]:
            name = f"scratch{len(scratch)}"
            homes[node], scratch[name] = [name], (node.channels, node.level)
            layouts[name] = layouts[f"{name}_read"] = ImageLayout(node.channels)

    context = Context(plan, layouts, homes, tiling, precision)
    tasks = [tasks_of(context, launch) for launch in range(plan.launches)]
    bodies = {task: _body(task) for launch in tasks for task in launch}
    # An image whose users all found it in registers need not be stored after all.
    read = set(_PARAMETER.findall(" ".join(line for body in bodies.values() for line in body)))
    unread = {name for name in scratch if f"{name}_read" not in read}
    bodies = {task: _without(body, unread) for task, body in bodies.items()}

    clears = any(node.kind in REDUCTIONS for node in plan.results)
    launches = [
        _launch(f"{program.name}_{number}", {task: bodies[task] for task in launch}, clears and number == 0)
        for number, launch in enumerate(tasks)
    ]
    return Kernels(launches, {name: shape for name, shape in scratch.items() if name not in unread})


def _body(task: Task) -> list[str]:
    source = Source()
    task.write(source)
    return source.lines


def _without(lines: list[str], tensors: set[str]) -> list[str]:
    """Drops the lines that depend on ``tensors``: their addresses, and the stores to those."""
    dropped, kept = set(tensors), []
    for line in lines:
        words = re.findall(r"\w+", line)
        if dropped.isdisjoint(words):
            kept.append(line)
        elif words[0] != "tl":
            dropped.add(words[0])
    return kept


def _launch(name: str, bodies: dict[Task, list[str]], clears: bool) -> Launch:
    def parameters(lines: list[str]) -> list[str]:
        return sorted(set(_PARAMETER.findall(" ".join(lines))))

    def define(function: str, arguments: list[str], lines: list[str]) -> str:
        return "\n    ".join([f"def {function}({', '.join(arguments)}):", *lines]) + "\n\n"

    text, dispatch, start = "", ["program = tl.program_id(0)"], "0"
    for number, (task, body) in enumerate(bodies.items()):
        text += "@triton.jit\n" + define(f"part{number}", ["program", *parameters(body)], body)
        call = f"part{number}({', '.join([f'program - {start}', *parameters(body)])})"
        dispatch += [f"if (program >= {start}) & (program < {task.name}_end):", f"    {call}"]
        start = f"{task.name}_end"
    if clears:
        dispatch += [
            f"if program >= {start}:",
            f"    index = (program - {start}) * {CLEARED_AT_ONCE} + tl.arange(0, {CLEARED_AT_ONCE})",
            "    tl.store(arrivals + index, 0, index < arrivals_count)",
        ]
    arguments = parameters(dispatch)
    # Triton would otherwise compile again for sizes that are 1 or multiples of 16.
    numbers = [argument for argument in arguments if not _TENSOR.fullmatch(argument)]
    text += f"@triton.jit(do_not_specialize={numbers})\n" + define(name, arguments, dispatch)
    return Launch(_load(name, text), arguments, list(bodies))


@functools.cache
def _load(name: str, text: str) -> Any:
    """Triton reads a function's source through `linecache`, so the text is entered there."""
    filename = f"<cassi_fast {name} {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    names = vars(functions) | {"__name__": __name__, "tl": tl, "triton": triton}
    exec(compile(text, filename, "exec"), names)
    return names[name]
