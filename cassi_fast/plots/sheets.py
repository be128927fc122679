"""One picture of a reconstruction: the measurement, the scene in colour, spectra, bands and errors."""

import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cassi_fast.io.atomic import atomic_write, check_suffix

from .points import Point, check_points, distinct_points
from .rendering import (
    as_array,
    encode,
    highlight,
    is_true_colour,
    linear_srgb,
    printable,
    responses,
    shown_wavelengths,
    shrunk,
)

WIDTH, GAP, CAPTION, AXIS_LABELS = 12.0, 0.12, 0.32, 0.5  # inches
BANDS_SHOWN = 7
PANEL_PIXELS, BAND_PIXELS = 400, 170
TEXT: dict[str, Any] = {"fontsize": 9.5, "parse_math": False}


def sheet(
    cube: Any,
    wavelengths: Sequence[float] | None = None,
    *,
    measurement: Any = None,
    residual: Any = None,
    truth: Any = None,
    points: Sequence[Point] | None = None,
    title: str = "",
) -> Figure:
    """A matplotlib figure of a cube (L, H, W), with the spectra at ``points`` (row, column) or of distinct materials.

    ``residual`` is the measurement less its prediction from the cube.
    """
    cube, truth = as_array(cube), None if truth is None else as_array(truth)
    if truth is not None and truth.shape != cube.shape:
        raise ValueError(f"expected a truth of the cube's shape {cube.shape}, got {truth.shape}")
    label = "sRGB" if is_true_colour(wavelengths) else "false colour"
    views = {f"Reconstruction, {label}": linear_srgb(cube, wavelengths)}
    if truth is not None:
        views[f"Truth, {label}"] = linear_srgb(truth, wavelengths)
    reference = list(views.values())[-1]
    points = distinct_points(reference) if points is None else points
    check_points(points, cube.shape[1:])

    aspect = float(np.clip(cube.shape[1] / cube.shape[2], 0.6, 1.3))
    columns = len(views) + (measurement is not None) + (residual is not None) + 1
    top, strip = (aspect * (WIDTH - GAP) / count for count in (columns, BANDS_SHOWN))
    strips = len(views) * (strip + CAPTION)
    page = _Page(CAPTION + top + CAPTION + AXIS_LABELS + strips + GAP + (AXIS_LABELS if truth is not None else 0))
    title = printable(title)
    page.figure.set_label(title)
    page.figure.text(GAP / WIDTH, 1 - GAP / page.height, title, va="top", fontweight="bold", **TEXT)

    panels = page.row(columns, top)
    if measurement is not None:
        frame = as_array(measurement)
        shades = (shrunk(frame, PANEL_PIXELS) / highlight(frame)).clip(0, 1)
        _show(panels.pop(0), encode(shades)[..., None].repeat(3, -1), "Measurement")
    if residual is not None:
        missed = as_array(residual)
        stride = max(1, max(missed.shape) // PANEL_PIXELS)  # means would cancel the mask's pattern
        limit = highlight(np.abs(missed))
        caption = f"Residual, ±{limit:.2g}"
        _show(panels.pop(0), missed[::stride, ::stride], caption, cmap="RdBu_r", vmin=-limit, vmax=limit)
    exposure = highlight(reference.max(-1))
    for axes, (caption, view) in zip(panels, views.items(), strict=False):
        _show(axes, encode(shrunk(view, PANEL_PIXELS) / exposure), caption)
    _mark(panels[0], points, cube.shape[1:])
    _spectra(panels[-1], cube, truth, wavelengths, points, reference)
    page.used += AXIS_LABELS
    _bands(page, strip, cube, truth, wavelengths)
    return page.figure


def save(figure: Figure, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a figure as a PNG file."""
    check_suffix(Path(path), [".png"])
    metadata = {"Title": figure.get_label()}
    with atomic_write(path, overwrite=overwrite) as temporary, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # from a file's name in the title
        figure.savefig(temporary, format="png", dpi=100, metadata=metadata, pil_kwargs={"compress_level": 1})


class _Page:
    """Lays out rows of panels in inches; matplotlib's layout engines would draw everything twice."""

    def __init__(self, height: float) -> None:
        self.height, self.used = height, CAPTION
        self.figure = Figure((WIDTH, height), facecolor="white")

    def axes(self, left: float, width: float, height: float) -> Axes:
        return self.figure.add_axes((left / WIDTH, 1 - self.used / self.height, width / WIDTH, height / self.height))

    def row(self, count: int, height: float) -> list[Axes]:
        self.used += CAPTION + height
        pitch = (WIDTH - GAP) / count
        return [self.axes(GAP + index * pitch, pitch - GAP, height - GAP) for index in range(count)]


def _show(axes: Axes, image: np.ndarray, caption: str, **style: Any) -> Any:
    axes.set_axis_off()
    axes.set_anchor("N")
    axes.text(0, 1.02, caption, transform=axes.transAxes, va="bottom", **TEXT)
    return axes.imshow(image, **style)


def _mark(axes: Axes, points: Sequence[Point], shape: Sequence[int]) -> None:
    badge = {"boxstyle": "circle,pad=0.15", "facecolor": (0, 0, 0, 0.55), "edgecolor": "white", "linewidth": 0.8}
    for number, (row, column) in enumerate(points, 1):
        place = (column + 0.5) / shape[1], 1 - (row + 0.5) / shape[0]
        axes.text(
            *place, str(number), transform=axes.transAxes, color="white", size=7, ha="center", va="center", bbox=badge
        )


def _spectra(
    axes: Axes,
    cube: np.ndarray,
    truth: np.ndarray | None,
    wavelengths: Sequence[float] | None,
    points: Sequence[Point],
    linear: np.ndarray,
) -> None:
    box = axes.get_position()
    axes.set_position((box.x0 + AXIS_LABELS / WIDTH, box.y0, box.width - AXIS_LABELS / WIDTH, box.height))
    positions = np.arange(len(cube)) if wavelengths is None else np.asarray(wavelengths)
    for number, (row, column) in enumerate(points, 1):
        colour = encode(0.6 * linear[row, column] / max(linear[row, column].max(), 1e-30)) / 255
        axes.plot(positions, cube[:, row, column], color=colour, linewidth=1.8, label=f"{number}: {row}, {column}")
        if truth is not None:
            axes.plot(positions, truth[:, row, column], color=colour, linewidth=1, linestyle="--")
    axes.text(
        0, 1.02, "Spectra" + ("" if truth is None else ", truth dashed"), transform=axes.transAxes, va="bottom", **TEXT
    )
    axes.set_xlabel("Band" if wavelengths is None else "Wavelength (nm)", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.locator_params(nbins=5)
    axes.set_ylim(top=1.25 * axes.get_ylim()[1])  # room for the legend
    if len(points):
        axes.legend(loc="upper left", ncols=math.ceil(len(points) / 2), fontsize=7.5, frameon=False, handlelength=1)


def _bands(
    page: _Page, height: float, cube: np.ndarray, truth: np.ndarray | None, wavelengths: Sequence[float] | None
) -> None:
    chosen = np.unique(np.linspace(0, len(cube) - 1, BANDS_SHOWN).round().astype(int))
    names = [f"Band {band}" if wavelengths is None else f"{wavelengths[band]:.5g} nm" for band in chosen]
    tints = responses(shown_wavelengths(wavelengths, len(cube))[chosen].clip(420, 660)).T.clip(0)
    tints = 0.03 + 0.97 * tints / tints.max(1, keepdims=True)
    images = np.stack([shrunk(cube[band], BAND_PIXELS) for band in chosen])
    panels, exposure = page.row(BANDS_SHOWN, height), highlight(images)
    for axes, image, name, tint in zip(panels, images, names, tints, strict=False):
        _show(axes, encode(image[..., None] / exposure * tint), name)
    unused = panels[len(chosen) :]
    if truth is not None:
        errors = np.stack([shrunk(np.abs(cube[band] - truth[band]), BAND_PIXELS) for band in chosen])
        panels, largest = page.row(BANDS_SHOWN, height), highlight(errors)
        for axes, error, name in zip(panels, errors, names, strict=False):
            shown = _show(axes, error, f"Error, {name}", cmap="magma", vmin=0, vmax=largest)
        unused += panels[len(chosen) :]
        page.used += 2 * GAP
        scale = page.figure.colorbar(shown, page.axes(WIDTH / 3, WIDTH / 3, GAP), orientation="horizontal")
        scale.ax.tick_params(labelsize=8)
        scale.ax.text(-0.03, 0.5, "Absolute error", transform=scale.ax.transAxes, ha="right", va="center", **TEXT)
    for axes in unused:
        axes.remove()
