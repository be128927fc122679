"""The pixels whose spectra a picture shows."""

from collections.abc import Sequence

import numpy as np

from .rendering import highlight, shrunk

Point = tuple[int, int]  # row, column
DEFAULT_POINTS = 4


def check_points(points: Sequence[Point], shape: Sequence[int]) -> None:
    for row, column in points:
        if not (0 <= row < shape[0] and 0 <= column < shape[1]):
            raise ValueError(f"expected points within {shape[0]} rows and {shape[1]} columns, got {row},{column}")


def distinct_points(linear: np.ndarray) -> list[Point]:
    """Centres of bright, even patches whose colours are far apart."""
    cells = shrunk(linear, 32)
    block = len(linear) // len(cells)
    brightness = cells.max(-1).clip(1e-30)
    unevenness = np.sqrt((shrunk(linear**2, 32) - cells**2).clip(0).max(-1)) / brightness
    merit = (brightness / (0.3 * highlight(brightness))).clip(max=1) / (1 + 4 * unevenness)
    colours = (cells / brightness[..., None]).clip(0)
    distance, points = np.linalg.norm(colours - 1, axis=-1), []
    for _ in range(DEFAULT_POINTS):
        row, column = np.unravel_index((merit * distance).argmax(), merit.shape)
        points.append((int(row) * block + block // 2, int(column) * block + block // 2))
        distance = np.minimum(distance, np.linalg.norm(colours - colours[row, column], axis=-1))
    return [(min(row, len(linear) - 1), min(column, linear.shape[1] - 1)) for row, column in dict.fromkeys(points)]
