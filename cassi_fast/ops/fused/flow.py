"""A minimum cut. Importing a library for it would take longer than a network's whole first call."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any


def source_side(capacities: Mapping[tuple[Any, Any], float], source: Hashable, sink: Hashable) -> set[Hashable]:
    """The fewest vertices on the source's side of a cheapest cut, by Edmonds and Karp's method."""
    spare: dict[Hashable, dict[Hashable, float]] = defaultdict(lambda: defaultdict(float))
    for (start, end), capacity in capacities.items():
        spare[start][end] = capacity
    while True:
        came_from, queue = {source: source}, [source]
        for vertex in queue:
            for other, capacity in spare[vertex].items():
                if capacity > 0 and other not in came_from:
                    came_from[other] = vertex
                    queue.append(other)
        if sink not in came_from:
            return set(came_from)
        path, vertex = [], sink
        while vertex != source:
            path.append((came_from[vertex], vertex))
            vertex = came_from[vertex]
        flow = min(spare[start][end] for start, end in path)
        for start, end in path:
            spare[start][end] -= flow
            spare[end][start] += flow
