"""Reading and writing cubes, masks and frames. Arrays in Python are (L, H, W), whatever the file's order."""

from .atomic import atomic_write
from .cube import BENCHMARK_WAVELENGTHS, Cube
from .reading import find_cubes, read_cube, read_frame, read_mask
from .writing import write_cube, write_frame

__all__ = [
    "BENCHMARK_WAVELENGTHS",
    "Cube",
    "atomic_write",
    "find_cubes",
    "read_cube",
    "read_frame",
    "read_mask",
    "write_cube",
    "write_frame",
]
