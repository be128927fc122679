"""A convolution with stride 2 is one with stride 1 on the unshuffled image. These rearrange its weights."""

import torch.nn.functional as F
from torch import Tensor


def as_unshuffled(weight: Tensor) -> Tensor:
    """(O, I, k, k) with padding (k − 1) // 2 becomes (O, 4 I, n, n), with n odd."""
    rows, size = weight.shape[2:]
    if rows != size:
        raise ValueError(f"expected a square window, got {rows} × {size}")
    padding = (size - 1) // 2
    reach = (padding + 1) // 2
    before, window = 2 * reach - padding, 2 * reach + 1
    return F.pixel_unshuffle(F.pad(weight, (before, 2 * window - size - before) * 2), 2)


def as_shuffled(weight: Tensor, groups: int) -> Tensor:
    """The same for a transposed convolution: (I, O / groups, k, k) becomes (4 O, I / groups, n, n)."""
    return as_unshuffled(weight).flip(2, 3).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
