"""The pixels whose spectra a picture shows."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .rendering import highlight, shrunk

Point = tuple[int, int]  # row, column
DEFAULT_POINTS, CELLS, COLOUR_STEPS = 4, 96, 5
PATCH, BORDER, COMMON = 0.015, 0.08, 0.01  # shares of the picture's side, and of its lit area
BRIGHT_ENOUGH, UNEVEN, DRIFTING, DISTINCT = 0.25, 0.15, 0.1, 0.6
GREY_DISCOUNT, WORTH_SHOWING = 0.5, 0.1


def check_points(points: Sequence[Point], shape: Sequence[int]) -> None:
    for row, column in points:
        if not (0 <= row < shape[0] and 0 <= column < shape[1]):
            raise ValueError(f"expected points within {shape[0]} rows and {shape[1]} columns, got {row},{column}")


def distinct_points(linear: np.ndarray) -> list[Point]:
    """Points well inside materials of different colours, in a linear sRGB picture (H, W, 3).

    A reconstruction's oddest colours are its artefacts, so being different is not enough. A material is also bright,
    even and of some extent, where a halo is a fading rim beside something brighter, or lies at the picture's border.
    """
    cells = shrunk(linear, CELLS).clip(0).astype(np.float32)
    block, radius = len(linear) // len(cells), round(PATCH * max(cells.shape[:2]))
    cells /= highlight(cells.max(-1))
    patches = _around(cells, radius, np.mean)
    brightness = patches.max(-1).clip(1e-6)
    colours = patches / brightness[..., None]

    unevenness = np.sqrt((_around(cells**2, radius, np.mean) - patches**2).clip(0).max(-1)) / brightness
    lit = (brightness / BRIGHT_ENOUGH).clip(max=1)
    outshone = brightness / _around(brightness, 3 * radius, np.max)
    # Bands that were put in the wrong place make colours drift across an edge, even where the brightness holds.
    drift = np.sqrt(
        (_around(colours**2, 2 * radius, np.mean) - _around(colours, 2 * radius, np.mean) ** 2).sum(-1).clip(0)
    )
    even = 1 / np.hypot(1, unevenness / UNEVEN) / (1 + (drift / DRIFTING) ** 2)
    merit = lit * outshone * even * _inland(brightness.shape) * _extent(colours, lit)

    points: list[Point] = []
    novelty, best = 1 - GREY_DISCOUNT * colours.min(-1), 0.0
    for _ in range(DEFAULT_POINTS):
        score = np.sqrt(merit * novelty * _around(merit * novelty, 2 * radius, np.mean))  # highest in an area's middle
        best = max(best, score.max())
        row, column = np.unravel_index(score.argmax(), score.shape)
        if points and score[row, column] <= WORTH_SHOWING * best:
            break
        points.append((int(row) * block + block // 2, int(column) * block + block // 2))
        distance = np.linalg.norm(colours - colours[row, column], axis=-1)
        novelty = np.minimum(novelty, (distance / DISTINCT) ** 2)
    return points


def _around(image: np.ndarray, radius: int, reduce: Callable[..., np.ndarray]) -> np.ndarray:
    """The mean or maximum of the square around each pixel."""
    for axis in (0, 1):
        padding = [(radius, radius) if other == axis else (0, 0) for other in range(image.ndim)]
        windows = sliding_window_view(np.pad(image, padding, "edge"), 2 * radius + 1, axis)
        image = reduce(np.ascontiguousarray(np.moveaxis(windows, -1, 0)), axis=0)
    return image


def _inland(shape: Sequence[int]) -> np.ndarray:
    """Rises from almost 0 at the border to 1."""
    rows, columns = ((np.arange(size) + 0.5) / size for size in shape)
    ramps = ((np.minimum(place, 1 - place) / BORDER).clip(max=1) ** 2 for place in (rows, columns))
    return np.outer(*ramps)


def _extent(colours: np.ndarray, lit: np.ndarray) -> np.ndarray:
    """1 for a colour that much of the scene has, and less for a rare one."""
    bins = (colours * COLOUR_STEPS).round().astype(int) @ (COLOUR_STEPS + 1) ** np.arange(3)
    area = np.bincount(bins.ravel(), lit.ravel())[bins] / lit.sum()
    return np.sqrt(area / COMMON).clip(max=1)
