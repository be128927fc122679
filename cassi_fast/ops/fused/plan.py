"""Turns a tape into a fixed sequence of programs and plain calls, and runs that."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from . import upcoming
from .algebra import simplify
from .cuts import Pass, cut
from .graph import Node, program_of, step
from .items import Item, items_of
from .launch import Launch


class Instruction(NamedTuple):
    """``function`` takes the slots ``inputs``. A `Launch` fills several ``outputs``, and any other function one."""

    function: Callable[..., Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    last_uses: list[int]


class Plan(NamedTuple):
    """Calls that need no program's result come first."""

    instructions: list[Instruction]
    results: list[int]
    size: int

    def run(self, given: list[Any]) -> list[Tensor]:
        slots: list[Any] = [None] * self.size + given[::-1]
        with upcoming.announced(lambda: self._programs(slots)):
            for function, inputs, outputs, last_uses in self.instructions:
                results = function(*[slots[slot] for slot in inputs])
                if type(function) is Launch:
                    for slot, result in zip(outputs, results, strict=True):
                        slots[slot] = result
                else:
                    slots[outputs[0]] = results
                for slot in last_uses:
                    slots[slot] = None
        return [slots[slot] for slot in self.results]

    def _programs(self, slots: list[Any]) -> list[upcoming.Call]:
        launches = ((function, inputs) for function, inputs, _, _ in self.instructions if isinstance(function, Launch))
        return [(launch.program, [slots[slot] for slot in inputs]) for launch, inputs in launches]


@dataclass(unsafe_hash=True)
class Recording:
    """A tape's entries, and the slots ``wanted`` of them."""

    entries: tuple[tuple[Any, ...], ...]
    wanted: tuple[int, ...]
    backend: str
    has_gradients: bool
    names: Sequence[tuple[int, str]] = field(compare=False)

    @property
    def most_windows(self) -> float:
        """On a CPU each window adds rows that a program has to keep in the cache, and its backward pass many more."""
        return math.inf if self.backend != "native" else 2 if self.has_gradients else 6


@functools.lru_cache(1024)
def plan_for(recording: Recording) -> Plan:
    items = items_of(recording.entries, recording.names)
    results = [items[slot] for slot in recording.wanted]
    simplify(results)
    slots = {item: slot for slot, item in enumerate(items)}
    instructions = []
    for part in cut(results, recording.most_windows, hands_over=recording.backend != "native"):
        if isinstance(part, Pass):
            function, inputs = _launch(part, recording.backend)
        else:
            function, inputs = part.function, part.tensors
        outputs = [slots.setdefault(item, len(slots)) for item in (part.results if isinstance(part, Pass) else [part])]
        instructions.append(
            Instruction(function, tuple(item.slot or slots[item] for item in inputs), tuple(outputs), [])
        )
    last_readers = {slot: instruction for instruction in instructions for slot in instruction.inputs}
    for slot in last_readers.keys() - recording.wanted:
        last_readers[slot].last_uses.append(slot)
    return Plan(instructions, list(recording.wanted), len(slots))


def _launch(part: Pass, backend: str) -> tuple[Any, list[Item]]:
    """The launch of a pass, and its operands: first the images, and then the weights."""
    images = list(dict.fromkeys(image for item in part.steps for image in item.images if image not in part.steps))
    weights = list(dict.fromkeys(tensor for item in part.steps for tensor in item.tensors))
    base = part.levels[images[0]]
    nodes: dict[Item, Node] = {
        image: step("load", channels=image.node.channels, level=part.levels[image] - base, operand=index)
        for index, image in enumerate(images)
    }
    for item in part.steps:
        uses = zip(("weight", "bias"), item.node.weights, item.tensors, strict=False)
        operands = {name: replace(weight, index=len(images) + weights.index(tensor)) for name, weight, tensor in uses}
        node = replace(item.node, level=part.levels[item] - base, **operands)  # type: ignore[arg-type]
        inputs = [nodes[image] for image in item.images]
        is_offset = node.kind == "offset"
        nodes[item] = (
            inputs[0] + step("spread", level=node.level, weight=node.weight) if is_offset else node.on(*inputs)
        )
    name = "_".join(list(dict.fromkeys(item.name for item in part.steps))[-4:])
    program = program_of(name, len(images) + len(weights), [nodes[item] for item in part.results])
    launch = Launch(program, [item.form.dtype for item in part.results if item.form is not None], backend)
    return launch, [image.tensors[0] if image.kind == "load" else image for image in images] + weights
