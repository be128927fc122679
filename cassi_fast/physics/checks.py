"""Checks that the camera and the GAP step share. None reads a tensor's values, so none waits for a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cassi_fast.ops.physics.definitions import is_whole

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
CUBE = "(B, L, H, W) or (L, H, W)"
IMAGE = "(B, H, W') or (H, W')"


def batched(tensor: Tensor, name: str, dims: int) -> Tensor:
    """A floating-point cube (``dims`` is 4) or detector image (3), with a batch axis if it came without."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected {name} to be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dtype not in FLOATS:
        raise TypeError(f"expected {name} in float32, float16, bfloat16 or float64, got {tensor.dtype}")
    if tensor.ndim == dims:
        return tensor
    if tensor.ndim != dims - 1:
        raise ValueError(f"expected {name} of shape {CUBE if dims == 4 else IMAGE}, got {tuple(tensor.shape)}")
    return tensor[None]


def check_mask(mask: Tensor) -> None:
    if not isinstance(mask, Tensor) or mask.is_complex():
        raise TypeError(f"expected the mask to be a real torch.Tensor, got {getattr(mask, 'dtype', type(mask))}")
    if not 2 <= mask.ndim <= 4:
        raise ValueError(f"expected a mask of shape (H, W), (L, H, W) or (B, 1 or L, H, W), got {tuple(mask.shape)}")


def check_mask_bands(mask: Tensor, bands: int) -> None:
    if mask.ndim > 2 and mask.shape[-3] != 1 and mask.shape[-3] != bands:
        raise ValueError(
            f"expected a mask of shape ({bands}, H, W) or (B, 1 or {bands}, H, W), bands first, got {tuple(mask.shape)}"
        )


def four_axes(mask: Tensor) -> Tensor:
    return mask if mask.ndim == 4 else mask[None] if mask.ndim == 3 else mask[None, None]


def mask_for(data: Tensor, mask: Tensor, name: str) -> Tensor:
    """The mask with four axes, in a precision that suits the batched ``data``, to which it is never rounded down."""
    mask = four_axes(mask)
    if mask.shape[0] != 1 and mask.shape[0] != data.shape[0]:
        raise ValueError(f"expected {name} to have a sample for each of {mask.shape[0]} masks, got {data.shape[0]}")
    return beside(data, mask, name, "the mask")


def beside(data: Tensor, other: Tensor, name: str, other_name: str) -> Tensor:
    """``other`` in the precision of ``data`` or in that of its sums."""
    if other.device != data.device:
        raise ValueError(f"expected {name} and {other_name} on one device, got {data.device} and {other.device}")
    if other.dtype == data.dtype:
        return other
    return other.to(torch.float64 if data.dtype == torch.float64 else torch.float32)


def check_shearable(offsets: Sequence[float], what: str) -> None:
    if not is_whole(offsets):
        fractional = next(offset for offset in offsets if offset % 1)
        raise ValueError(f"expected whole offsets for {what}, got {fractional:g} among them")
