"""The sizes of tiles, and the precision of their products."""

import functools
from dataclasses import dataclass

import torch

HELD = 64  # channels that one tile can hold; a step with more of them is a loop over chunks
NARROWEST = 16  # one step of the tensor cores


@dataclass(frozen=True)
class Tiling:
    """All are powers of two, and none depends on the image's size, so that a new size compiles nothing."""

    warps: int = 4
    elements: int = 4096  # in a tile
    window_elements: int = 2048  # the same where a window holds many shifted copies of it
    product_pixels: int = 64  # the fewest in a matrix product
    most_pixels: int = 256
    window_channels: int = 32
    product_channels: int = HELD  # along the axis that a product sums over
    stages: int = 3  # of the pipeline that fetches a product's operands
    sum_tiles: int = 4  # the fewest that a program of a weight's gradient adds up
    sum_programs: int = 512  # the most for each sample and weight
    total_columns: int = 128  # of partial sums, for each program that adds them up


TILINGS = {
    "default": Tiling(),
    "small": Tiling(elements=2048, window_elements=1024, product_pixels=32, warps=2, stages=2),
    "large": Tiling(elements=8192, window_elements=4096, product_pixels=128, warps=8),
    "long sums": Tiling(sum_tiles=16, sum_programs=128),
}
_WITHOUT_TENSOR_CORES = Tiling(elements=2048, product_pixels=32, product_channels=16, stages=1)


def tiling_for(precision: str, height: int, width: int) -> Tiling:
    """The default. Tests in the interpreter choose by the size."""
    return _WITHOUT_TENSOR_CORES if precision == "ieee" else TILINGS["default"]


def precision_of(dtype: torch.dtype, device: torch.device) -> str:
    """That of the matrix products. They stand for convolutions, so cuDNN's flag decides on TF32."""
    if dtype is not torch.float32:
        return str(dtype).removeprefix("torch.")
    is_allowed = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return "tf32" if is_allowed and _has_tf32(device) else "ieee"


@functools.cache
def _has_tf32(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def padded(channels: int) -> int:
    """The lanes that any division of that many channels into chunks stays within."""
    if channels > HELD:
        return round_up(channels, HELD)
    return 1 if channels == 1 else max(NARROWEST, 1 << (channels - 1).bit_length())


def chunk_width(channels: int, widest: int, narrowest: int) -> int:
    """The widest chunks that leave at most a seventh of their lanes empty."""
    if padded(channels) <= widest:
        return padded(channels)
    while widest > narrowest and 6 * round_up(channels, widest) > 7 * channels:
        widest //= 2
    return widest
