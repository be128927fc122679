"""Brings images to the sizes that halving needs."""

import torch.nn.functional as F
from torch import Tensor


def reflect_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Pad (B, C, H, W) at the bottom and right by reflection, repeated where the image is smaller than the padding."""
    rows, columns = -x.shape[2] % multiple, -x.shape[3] % multiple
    if (rows or columns) and 1 in x.shape[2:]:
        x = x.expand(-1, -1, *(multiple if size == 1 else size for size in x.shape[2:]))
        return reflect_to_multiple(x, multiple)
    while rows or columns:
        more_rows, more_columns = min(rows, x.shape[2] - 1), min(columns, x.shape[3] - 1)
        x = F.pad(x, (0, more_columns, 0, more_rows), mode="reflect")
        rows, columns = rows - more_rows, columns - more_columns
    return x


def cropped(padded: Tensor, original: Tensor) -> Tensor:
    """Back at the size of ``original``."""
    height, width = original.shape[2:]
    return padded if padded.shape[2:] == (height, width) else padded[..., :height, :width]
