"""What the readers of every format return: arrays that are described first and loaded on demand."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .memory import free_memory

WORKING_BYTES_PER_VALUE = 8  # the stored array and a float32 copy
SMALL = 2**24  # bytes that are not worth asking the system for


@dataclass(frozen=True)
class Stored:
    """An array in a file. ``band_axis`` is a fact where ``labelled``, and otherwise the format's custom."""

    shape: tuple[int, ...]
    fetch: Callable[[], np.ndarray]
    band_axis: int = -1
    labelled: bool = False
    full_scale: float | None = None
    parts: Callable[[int, int], Iterator[np.ndarray] | None] | None = None  # along an axis, from an index on

    @classmethod
    def of(cls, values: np.ndarray | Sequence[float]) -> "Stored":
        array = np.asarray(values)
        return cls(array.shape, lambda: array)

    @property
    def rank(self) -> int:
        """The number of axes, not counting those of length 1, which MATLAB gives to every vector and number."""
        return sum(size > 1 for size in self.shape)

    def load(self) -> np.ndarray:
        check_memory(self.shape, "its header promises")
        array = self.fetch()
        if array.dtype.kind not in "buif":
            raise ValueError(f"expected real numbers, got {array.dtype}")
        return array.astype(array.dtype.newbyteorder("="), copy=False)


Contents = dict[str, Stored]


def describe(shape: Sequence[int]) -> str:
    return " × ".join(map(str, shape)) or "1"


def smaller_end(shape: Sequence[int]) -> int:
    """The likely band axis in a format that has no custom."""
    return 0 if shape and shape[0] < shape[-1] else -1


def check_memory(shape: Sequence[int], claim: str) -> None:
    if (needed := math.prod(shape) * WORKING_BYTES_PER_VALUE) < SMALL:
        return
    room, cause = free_memory()
    if needed > room:
        raise ValueError(
            f"{claim} {describe(shape)} values, which need {needed / 1e9:.3g} GB; {room / 1e9:.3g} GB {cause}"
        )


def contiguous(cube: np.ndarray) -> np.ndarray:
    """``np.ascontiguousarray`` for (L, H, W), in strips that stay in the cache: several times faster on large cubes."""
    if cube.flags.c_contiguous:
        return cube
    result = np.empty(cube.shape, cube.dtype)
    axis, size = (1, 4) if cube.strides[1] > cube.strides[2] else (2, 32)
    source, target = cube.swapaxes(0, axis), result.swapaxes(0, axis)
    for start in range(0, len(source), size):
        target[start : start + size] = source[start : start + size]
    return result
