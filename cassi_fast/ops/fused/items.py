"""A tape as a graph of steps and plain calls, for planning."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .graph import KINDS, Node, step


@dataclass(frozen=True, eq=False)
class Form:
    """A step apart from its place in a graph: a node on inputs at level 0, and its result's type."""

    node: Node
    dtype: torch.dtype


@dataclass(eq=False)
class Item:
    """A step, a call of ``function``, or, with neither, what the tape was given in ``slot``.

    A step's ``images`` are other steps; a tensor becomes an image through a step of the kind "load". ``tensors`` are
    what it needs in memory: a step's weights, or a call's arguments.
    """

    form: Form | None = None
    images: list["Item"] = field(default_factory=list, repr=False)
    tensors: list["Item"] = field(default_factory=list, repr=False)
    function: Callable[..., Any] | None = None
    slot: int | None = None
    name: str = ""  # of the function that recorded it

    @property
    def inputs(self) -> list["Item"]:
        return self.images + self.tensors

    @property
    def node(self) -> Node:
        assert self.form is not None
        return self.form.node

    @property
    def kind(self) -> str | None:
        return None if self.form is None else self.form.node.kind

    @property
    def cost(self) -> float:
        return KINDS[self.node.kind].cost(self.node)

    def part(self, number: int) -> "Item":
        """One of this call's results."""
        return Item(function=operator.itemgetter(number), tensors=[self])


def items_of(entries: Sequence[tuple[Any, ...]], names: Sequence[tuple[int, str]]) -> list[Item]:
    """One item for each of a tape's entries."""
    items: list[Item] = []
    given = {slot: Item(slot=slot) for entry in entries for slot in entry[1:] if slot < 0}
    loads: dict[Item, Item] = {}
    named, name = dict(names), ""

    def image(item: Item, channels: int, dtype: torch.dtype) -> Item:
        if item.form is not None:
            return item
        return loads.setdefault(item, Item(Form(step("load", channels=channels), dtype), tensors=[item]))

    for slot, entry in enumerate(entries):
        name, sources = named.get(slot, name), [given.get(source) or items[source] for source in entry[1:]]
        match entry[0]:
            case None:
                items.append(Item(function=operator.call, tensors=sources))
            case int(number):
                items.append(sources[0].part(number))
            case form:
                images = [image(a, b.channels, form.dtype) for a, b in zip(sources, form.node.inputs, strict=False)]
                items.append(Item(form, images, sources[len(images) :], name=name))
    return items
