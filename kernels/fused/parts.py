"""Divides each image's channels into parts that are computed apart.

Then slices and concatenations only regroup parts, a group of two channels is two depthwise steps, and every part
starts on a fresh tile, whatever its place in the image.
"""

from collections.abc import Iterator, Sequence

from cassi_fast.ops.fused.graph import Node
from cassi_fast.ops.fused.kinds import KINDS

Side = tuple[Node, range]


def group_shape(node: Node) -> tuple[int, int]:
    """The input and output channels in each group of a convolution, or of the one whose weight ``node`` belongs to."""
    return node.inputs[-1].channels // node.groups, node.channels // node.groups


def is_dense(node: Node) -> bool:
    """Whether the step is a matrix product. Groups of one or two channels are cheaper element by element."""
    return node.kind in ("convolve", "correlate") and max(group_shape(node)) > 2


def dense_input(node: Node) -> tuple[Node, int]:
    """What a dense step reads, and with which stride: an unshuffle in front of it only enlarges its window."""
    source = node.inputs[-1]
    if source.kind != "unshuffle":
        return source, 1
    return source.inputs[0], 2 ** (source.level - source.inputs[0].level)


def _members(node: Node, size: int) -> list[Side]:
    """Each group's first channel, its second, and so on."""
    return [(node, range(member, node.channels, size)) for member in range(size)]


def _links(node: Node) -> Iterator[list[Side]]:
    """Ranges of channels that are computed from each other one by one, and so have to be divided alike."""
    whole = node, range(node.channels)
    match node.kind:
        case "slice":
            (source,), end = node.inputs, node.start + node.channels
            yield [whole, (source, range(node.start, end))]
            yield [(source, range(end, source.channels))]
        case "concat":
            for start, part in node.parts():
                yield [(node, range(start, start + part.channels)), *_members(part, 1)]
        case "convolve" | "correlate" if not is_dense(node):
            inputs, outputs = group_shape(node)
            results = (side for result in (node, *node.inputs[:-1]) for side in _members(result, outputs))
            yield [*_members(node.inputs[-1], inputs), *results]
        case "unshuffle":
            yield _members(node.inputs[0], 1) + _members(node, node.channels // node.inputs[0].channels)
        case kind if KINDS[kind].formula or kind in (
            "shrink",
            "grow",
            "scale_border",
            "correlate_strided",
            "pixel_sum",
        ):
            yield [whole, *((source, whole[1]) for source in node.inputs if source.channels == node.channels)]


def divided(nodes: Sequence[Node]) -> dict[Node, list[range]]:
    """The fewest parts that keep every link."""
    labels = {node: [0] * node.channels for node in nodes}
    # An image without inputs can be read in any parts, so it does not tie its readers to each other.
    links: list[tuple[list[Side], list[Side]]] = [
        ([side for side in link if side[0].inputs], []) for node in nodes for link in _links(node)
    ]
    # A shuffle reads its input from memory, so it follows that one's parts without dividing them further.
    shuffles = [(node, node.inputs[0]) for node in nodes if node.kind == "shuffle"]
    links += [(_members(node, 1), _members(source, source.channels // node.channels)) for node, source in shuffles]
    fresh, count = 1, 0
    while count < (count := sum(len(set(labelled)) for labelled in labels.values())):
        for link, followed in links:
            sides = ([labels[node][channel] for channel in channels] for node, channels in link + followed)
            keys = list(zip(*sides, strict=True))
            numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
            for node, channels in link:
                for channel, key in zip(channels, keys, strict=True):
                    labels[node][channel] = fresh + numbers[key]
                fresh += len(numbers)
    return {node: _ranges(labelled) for node, labelled in labels.items()}


def _ranges(labels: list[int]) -> list[range]:
    parts: dict[int, list[int]] = {}
    for channel, label in enumerate(labels):
        parts.setdefault(label, []).append(channel)
    ranges = [range(part[0], part[-1] + 1, part[1] - part[0] if part[1:] else 1) for part in parts.values()]
    assert [list(part) for part in ranges] == list(parts.values()), "every link cuts into evenly spaced channels"
    return ranges
