"""Reading and writing cubes, masks and frames. Arrays in Python are (L, H, W), whatever the file's order."""

from .atomic import atomic_write
from .cube import BENCHMARK_WAVELENGTHS, Cube
from .finding import find_cubes, find_frames
from .reading import read_cube, read_frame, read_mask, read_numbers
from .writing import write_cube, write_frame

__all__ = [
    "BENCHMARK_WAVELENGTHS",
    "Cube",
    "atomic_write",
    "find_cubes",
    "find_frames",
    "read_cube",
    "read_frame",
    "read_mask",
    "read_numbers",
    "write_cube",
    "write_frame",
]
