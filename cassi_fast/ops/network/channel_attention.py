"""The passes of TEP-net's prior. A block's gate needs a pooling over all pixels, so the next pass finishes the block.

The pooling's basis is the product of the images ``along_rows`` and ``along_columns``, each a view of one line.
"""

from torch import Tensor

from ..fused import Image, Weight, fused
from ..fused.steps import channels, convolve, gelu, gram


@fused
def first_block(
    x: Image,
    embedding: Weight,
    along_rows: Image,
    along_columns: Image,
    first: Weight,
    first_bias: Weight,
    second: Weight,
    second_bias: Weight,
) -> tuple[Tensor, ...]:
    """The block's input t, its features f, and their descriptors (B, C, 1)."""
    return _block(convolve(x, embedding), along_rows, along_columns, first, first_bias, second, second_bias)


@fused
def next_block(
    t: Image,
    features: Image,
    gate: Weight,
    along_rows: Image,
    along_columns: Image,
    first: Weight,
    first_bias: Weight,
    second: Weight,
    second_bias: Weight,
) -> tuple[Tensor, ...]:
    """The same, from the t, f and gate of the block before."""
    return _block(t + convolve(features, gate), along_rows, along_columns, first, first_bias, second, second_bias)


@fused
def prior_output(t: Image, features: Image, gate: Weight, x: Image, mapping: Weight) -> Image:
    return x + convolve(t + convolve(features, gate), mapping)


def _block(t: Image, along_rows: Image, along_columns: Image, *layers: Weight) -> tuple[Tensor, ...]:
    features = convolve(gelu(convolve(t, *layers[:2])), *layers[2:])
    return t, features, gram(features * along_rows, along_columns, channels(t))
