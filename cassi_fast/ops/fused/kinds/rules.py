"""The parts that the records share."""

from typing import Any

from ..graph import Node


def own_pixel(node: Node) -> tuple[int, int]:
    return 0, 0


def common_level(node: Node) -> int:
    levels = [source.level for source in node.inputs]
    if apart := max(levels) - min(levels):
        raise ValueError(f"expected images of one size, got sizes {2**apart} times apart")
    return levels[0]


def like_inputs(node: Node) -> dict[str, Any]:
    """The shape rule of a step whose inputs and result are all alike."""
    first, last = node.inputs[0].channels, node.inputs[-1].channels
    if first != last:
        raise ValueError(f"expected images with equally many channels, got {first} and {last}")
    return {"channels": group_size(first, node.groups) * node.groups, "level": common_level(node)}


def group_size(channels: int, groups: int) -> int:
    if groups < 1 or channels % groups:
        raise ValueError(f"expected channels that form {groups} equal groups, got {channels}")
    return channels // groups
