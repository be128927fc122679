"""The parts that the records share."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..graph import KINDS, Kind, Node


def define(
    name: str,
    plain: Callable[..., Tensor],
    *,
    shape: Callable[[Node], dict[str, Any]],
    gradient: Callable[[Node, Node], Sequence[Node]] | None,
    cost: float,
    in_place: bool,
    formula: str | None = None,
    expansion: Callable[..., Node] | None = None,
    has_row: bool = True,
    across_channels: bool = False,
) -> None:
    """Adds a kind without a window. It has that ``cost`` for each channel: ``across_channels``, each of its input's."""
    KINDS[name] = Kind(
        plain=plain,
        shape=shape,
        reach=lambda node: (0, 0),
        gradient=gradient,
        cost=lambda node: cost * (node.inputs[0] if across_channels else node).channels,
        in_place=in_place,
        row=name if has_row else None,
        formula=formula,
        expansion=expansion,
    )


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
