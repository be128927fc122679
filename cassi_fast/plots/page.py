"""The viewer: one HTML page that holds its cubes, and so needs no server or network. Its code is in ``viewer/``."""

import base64
import html
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from cassi_fast.io.atomic import atomic_write, check_suffix
from cassi_fast.io.stored import describe

from .points import Point, check_points, distinct_points
from .rendering import as_array, highlight, is_true_colour, linear_srgb, printable, srgb_weights

MOST_VALUES = 200_000_000  # in all cubes together, which make a page of 533 MB
MOST_CODE, SAMPLED_PIXELS = 2**16 - 1, 40_000
SCRIPTS = ("cubes.js", "panels.js", "chart.js", "main.js")
NOTEBOOK_HEIGHT = 620


@dataclass(frozen=True)
class Page:
    """A notebook shows it as a cell's result."""

    html: str = field(repr=False)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        check_suffix(Path(path), [".html"])
        with atomic_write(path, overwrite=overwrite) as temporary:
            temporary.write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        """In a frame of its own, so that neither the notebook nor another view can disturb it."""
        return (
            f'<iframe title="Spectral cube" sandbox="allow-scripts allow-downloads" '
            f'style="width: 100%; height: {NOTEBOOK_HEIGHT}px; border: 0" srcdoc="{html.escape(self.html)}"></iframe>'
        )


def check_size(shape: Sequence[int], count: int) -> None:
    if not 0 < count * np.prod(shape, dtype=float) <= MOST_VALUES:
        raise ValueError(
            f"expected 1 to {MOST_VALUES // 10**6} million values in a page, got {describe((count, *shape))}; "
            "see --crop and --resample"
        )


def page(
    cubes: Sequence[tuple[str, Any]],
    wavelengths: Sequence[float] | None = None,
    *,
    residual: Any = None,
    points: Sequence[Point] | None = None,
) -> Page:
    """The viewer for named cubes (L, H, W) of one shape and in the same units. The others are compared with the last.

    ``residual`` is the measurement less its prediction, and ``points`` (row, column) are pinned from the start.
    """
    arrays = [as_array(cube) for _, cube in cubes]
    reference = arrays[-1]
    check_size(reference.shape, len(arrays))
    if others := [array.shape for array in arrays if array.shape != reference.shape]:
        raise ValueError(f"expected cubes of one shape, got {others[0]} and {reference.shape}")
    planes: list[str] = []

    def stored(image: np.ndarray) -> dict[str, Any]:
        codes, decoding = _encoded(image)
        planes.append(f'<script class="plane" type="text/plain">{base64.b64encode(codes).decode()}</script>\n')
        return decoding

    description: dict[str, Any] = {
        "cubes": [
            {"name": printable(name), "planes": list(map(stored, array))}
            for (name, _), array in zip(cubes, arrays, strict=True)
        ]
    }
    colours = linear_srgb(reference, wavelengths)
    points = distinct_points(colours) if points is None else points
    check_points(points, reference.shape[1:])
    stride = max(1, int(np.sqrt(reference[0].size / SAMPLED_PIXELS)))
    samples = np.stack([array[:, ::stride, ::stride] for array in arrays])
    description |= {
        "shape": reference.shape,
        "wavelengths": None if wavelengths is None else [float(wavelength) for wavelength in wavelengths],
        "weights": srgb_weights(wavelengths, len(reference)).tolist(),
        "trueColour": is_true_colour(wavelengths),
        "points": [[int(row), int(column)] for row, column in points],
        "level": highlight(colours.max(-1)),
        "bandLevel": highlight(samples[-1]),
        "differenceLevel": highlight(np.abs(samples[:-1] - samples[-1])) if len(arrays) > 1 else None,
    }
    if residual is not None:
        if (missed := as_array(residual)).ndim != 2:
            raise ValueError(f"expected a residual (H, W'), got shape {missed.shape}")
        description["residual"] = {"shape": missed.shape, "plane": stored(missed), "level": highlight(np.abs(missed))}

    def source(name: str) -> str:
        return (resources.files(__package__) / "viewer" / name).read_text("utf-8")

    return Page(
        Template(source("page.html")).substitute(
            style=source("style.css"),
            script="\n".join(map(source, SCRIPTS)),
            planes="".join(planes),
            description=json.dumps(description).replace("<", r"\u003c"),  # so that no name can end its element
        )
    )


def _encoded(image: np.ndarray) -> tuple[bytes, dict[str, Any]]:
    """16-bit codes, and the way back to the values, which `Plane` in cubes.js follows.

    Counts are kept exactly. Other values go by their square roots, so that a glint leaves the shadows their precision.
    """
    low, high = float(image.min()), float(image.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("expected finite values to view, got NaN or inf")
    if high - low <= MOST_CODE and all(np.array_equal(part, np.rint(part)) for part in (image[::16], image)):
        return (image - low).astype("<u2").tobytes(), {"zero": -low, "step": 1, "squared": False}
    below, above = np.sqrt([max(-low, 0), max(high, 0)])
    step = float(below + above) / (MOST_CODE - 1)
    zero = int(np.ceil(below / step))
    levels = np.copysign(np.sqrt(np.abs(image)), image)
    levels *= np.float32(1 / step)
    levels += np.float32(zero + 0.5)
    return levels.astype("<u2").tobytes(), {"zero": zero, "step": step, "squared": True}
