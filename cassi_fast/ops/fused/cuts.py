"""Divides steps into passes over the pixels.

A pass ends where a later step needs a sum over all pixels, or a plain call needs a whole tensor. What both sides of
such a cut use is either stored or computed again, whichever a minimum cut finds cheaper.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .flow import source_side
from .graph import KINDS, in_order
from .items import Item

TRAFFIC = 24  # multiply-adds in the time that one float takes to or from memory


@dataclass(eq=False)
class Pass:
    """One program. It computes ``steps``, finds their other images in memory, and stores ``results``."""

    steps: list[Item]
    results: list[Item]
    levels: dict[Item, int]


def cut(results: Sequence[Item], most_windows: float, *, hands_over: bool) -> list[Item | Pass]:
    """The calls and passes that give ``results``, in order. Passes with more than ``most_windows`` are split.

    ``hands_over`` says that a window's input goes through memory even within a pass, as it does on a GPU.
    """
    items = in_order(results)
    steps = [item for item in items if item.form is not None]
    phases, levels = _phases(items), _levels(steps)
    needed = {*results, *(tensor for item in items for tensor in item.tensors)}
    sinks = [item for item in steps if item in needed]
    stored = {item for item in steps if item.kind == "load"}
    handed = {image for item in steps if hands_over and item.node.window != (1, 1) for image in item.images}
    order: list[Item | Pass] = []
    for phase in sorted(set(phases.values())):
        order += [item for item in items if item.function is not None and phases[item] == phase]
        now = [sink for sink in sinks if phases[sink] == phase]
        later = _unstored([sink for sink in sinks if phases[sink] > phase], stored | set(now))
        now += _worth_storing(now, later, {item for item in later if phases[item] <= phase}, stored, handed, levels)
        for members in _connected(_unstored(now, stored)):
            group = [item for item in steps if item in members]
            for piece in _pieces(group, set(now), levels, most_windows):
                others = {image for item in group if item not in piece for image in item.images}
                order.append(Pass(piece, [item for item in piece if item in now or item in others], levels))
        stored.update(now)
    return order


def _phases(items: Sequence[Item]) -> dict[Item, int]:
    """How many passes have to come before each item."""
    phases: dict[Item, int] = {}
    for item in items:
        waits = [phases[tensor] + (tensor.form is not None) for tensor in item.tensors]
        phases[item] = max([0, *waits, *(phases[image] for image in item.images)])
    return phases


def _levels(steps: Sequence[Item]) -> dict[Item, int]:
    """How often each image is halved, compared with some other that it is connected to."""
    neighbours: dict[Item, list[tuple[Item, int]]] = defaultdict(list)
    for item in steps:
        for image in item.images:
            neighbours[image].append((item, item.node.level))
            neighbours[item].append((image, -item.node.level))
    levels: dict[Item, int] = {}
    for first in steps:
        stack = [(first, 0)]
        while stack:
            item, level = stack.pop()
            if item not in levels:
                levels[item] = level
                stack += [(other, level + change) for other, change in neighbours[item]]
    return levels


def _unstored(results: Sequence[Item], stored: set[Item]) -> list[Item]:
    """The steps that have to be computed for ``results``."""
    return in_order(results, lambda item: [image for image in item.images if image not in stored])


def _connected(steps: Sequence[Item]) -> list[set[Item]]:
    """Steps that share an image go together."""
    groups: list[set[Item]] = []
    for item in steps:
        own = {item, *item.images}
        groups = [*(g for g in groups if g.isdisjoint(own)), own.union(*(g for g in groups if not g.isdisjoint(own)))]
    return [group.intersection(steps) for group in groups]


def _worth_storing(
    sinks: list[Item],
    later: list[Item],
    ready: set[Item],
    stored: set[Item],
    handed: set[Item],
    levels: dict[Item, int],
) -> list[Item]:
    """What the pass for ``sinks`` should store for the steps ``later``. It could do those that are ``ready``."""
    done = set(_unstored(sinks, stored))
    possible = set(done)
    for item in later:
        if item in ready and not possible.isdisjoint(item.images) and set(item.images) <= possible | stored:
            possible.add(item)

    # Each image has a vertex for its making and one for its use. Those on the sink's side come later.
    capacities: dict[tuple[object, object], float] = {}
    users = Counter(image for item in later for image in set(item.images))
    for item in later:
        making = (item, "making") if item in possible else "sink"
        if item in done:  # each of its users may be in another pass
            again = item.cost * users[item] + 2 * TRAFFIC * item.node.channels * (item in handed)
            capacities["source", making] = again / 4 ** levels[item]
        for image in item.images:
            traffic = TRAFFIC * image.node.channels / 4 ** levels[image]
            if image in stored or image in sinks:
                capacities["source", (image, "use")] = traffic
            elif image in possible:
                capacities[(image, "making"), (image, "use")] = 2 * traffic
            capacities[(image, "use"), making] = math.inf
    early = source_side(capacities, "source", "sink")
    return [item for item in later if (item, "making") in early and (item, "use") not in early]


def _windows(item: Item) -> int:
    """A tall window keeps as many rows in the cache as several of 3 × 3."""
    rows, columns = KINDS[item.node.kind].reach(item.node)
    return max(rows, min(columns, 1))


def _pieces(
    steps: list[Item], results: set[Item], levels: dict[Item, int], most_windows: float
) -> Iterator[list[Item]]:
    """Splits a long pass where one narrow image is all that its two sides share, and both have work enough."""

    def size(item: Item) -> float:
        return item.node.channels / 4 ** levels[item]

    left = steps
    for waist in steps:
        if sum(_windows(item) for item in left) <= most_windows:
            break
        users = [item for item in left if waist in item.images]
        if not users or (len(users) == 1 and KINDS[users[0].node.kind].formula and waist not in results):
            continue
        before = set(_unstored([waist], {image for item in left for image in item.images}.difference(left)))
        before.update([item for item in left if item.node.is_sum and before.issuperset(item.images)])
        piece, rest = [item for item in left if item in before], [item for item in left if item not in before]
        shared = before.intersection(image for item in rest for image in item.images) - results
        widest_input = max(size(image) for item in piece for image in item.images if image not in before)
        work = min(sum(item.cost / 4 ** levels[item] for item in side) for side in (piece, rest))
        if shared <= {waist} and size(waist) <= widest_input and work > 3 * TRAFFIC * size(waist):
            yield piece
            left = rest
    yield left
