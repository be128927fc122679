"""One picture of a calibration: what was found, and what it leaves unexplained."""

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from cassi_fast.physics.camera import CASSI

from .rendering import as_array, highlight, is_true_colour, shrunk, srgb
from .sheets import PANEL_PIXELS, TEXT, WIDTH

COLUMNS, PANEL_HEIGHT, LINE_HEIGHT = 3, 3.2, 0.17  # inches
CLOSE_UP = 96  # pixels across
MARK = "tab:orange"


class FitSheet:
    """Collects the panels that a calibration has something to show in."""

    def __init__(self, title: str, findings: Sequence[str]) -> None:
        self._title, self._lines = title, [line for text in findings for line in textwrap.wrap(text, 165)]
        self._panels: list[tuple[str, Callable[[Axes], object]]] = []

    def figure(self) -> Figure:
        rows, heading = math.ceil(len(self._panels) / COLUMNS), LINE_HEIGHT * (len(self._lines) + 4)
        height = heading + rows * PANEL_HEIGHT
        figure = Figure((WIDTH, height), facecolor="white")
        figure.set_label(self._title)
        figure.text(0.01, 1 - 0.1 / height, self._title, va="top", fontweight="bold", **TEXT)
        figure.text(0.01, 1 - 0.3 / height, "\n".join(self._lines), va="top", **TEXT)
        edges = {"left": 0.05, "right": 0.99, "top": 1 - heading / height, "bottom": 0.45 / height}
        grid = figure.add_gridspec(rows, COLUMNS, hspace=0.3, wspace=0.2, **edges)
        for index, (caption, draw) in enumerate(self._panels):
            axes = figure.add_subplot(grid[divmod(index, COLUMNS)])
            axes.set_title(caption, loc="left", **TEXT)
            axes.tick_params(labelsize=8)
            draw(axes)
        return figure

    def mask(self, mask: Any) -> None:
        top, left = (max(0, (size - CLOSE_UP) // 2) for size in mask.shape)
        part = as_array(mask)[top : top + CLOSE_UP, left : left + CLOSE_UP]
        extent = _extent(part.shape, top, left)
        self._panels.append(("The mask's middle", lambda axes: axes.imshow(part, "gray", vmin=0, extent=extent)))

    def frame(self, raw: Any, caption: str, camera: CASSI) -> None:
        """A raw frame, with the outline of the camera's detector."""
        assert camera.sensor is not None
        (top, left), (height, width), image = camera.sensor.origin, camera.detector_shape, as_array(raw)

        def draw(axes: Axes) -> None:
            axes.imshow(shrunk(image, PANEL_PIXELS), "gray", vmin=0, vmax=highlight(image), extent=_extent(image.shape))
            axes.add_patch(Rectangle((left - 0.5, top - 0.5), width, height, fill=False, color=MARK))

        self._panels.append((caption, draw))

    def residual(self, residual: Any, caption: str) -> None:
        missed = as_array(residual)
        stride, limit = max(1, max(missed.shape) // PANEL_PIXELS), highlight(np.abs(missed))
        style: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit, "extent": _extent(missed.shape)}
        self._panels.append((f"{caption}, ±{limit:.2g}", lambda axes: axes.imshow(missed[::stride, ::stride], **style)))

    def dispersion(self, camera: CASSI, wavelengths: np.ndarray, offsets: np.ndarray, misfits: np.ndarray) -> None:
        def draw(axes: Axes) -> None:
            axes.plot(_places(axes, camera), camera.offsets, ".-", label="bands")
            axes.plot(wavelengths, offsets, "o", color=MARK, fillstyle="none", label="lines, and their residuals")
            for place, misfit in zip(zip(wavelengths, offsets, strict=True), misfits, strict=True):
                axes.annotate(f"{misfit:.0%}", place, (5, 3), textcoords="offset points", fontsize=8)
            axes.legend(fontsize=8, frameon=False)

        self._panels.append(("Offset in pixels", draw))

    def dark(self, dark: Any, bad: Any) -> None:
        image = as_array(dark)
        rows, columns = np.nonzero(np.zeros_like(image) if bad is None else as_array(bad))
        stride, (low, high) = max(1, len(rows) // 5000), np.quantile(image[::3, ::3], [0.02, 0.98])

        def draw(axes: Axes) -> None:
            axes.imshow(shrunk(image, PANEL_PIXELS), "gray", vmin=low, vmax=high, extent=_extent(image.shape))
            axes.plot(columns[::stride], rows[::stride], ".", color=MARK, markersize=3)

        self._panels.append((f"Dark frame, {low:.4g} to {high:.4g}; {len(rows)} bad pixels", draw))

    def response(self, camera: CASSI) -> None:
        def draw(axes: Axes) -> None:
            axes.plot(_places(axes, camera), camera.optics.response or (), ".-")
            axes.set_ylim(bottom=0)

        self._panels.append(("Response of each band", draw))

    def cube(self, cube: Any, wavelengths: Sequence[float] | None, name: str) -> None:
        caption = f"{name}, {'sRGB' if is_true_colour(wavelengths) else 'false colour'}"
        self._panels.append((caption, lambda axes: axes.imshow(srgb(cube, wavelengths))))


def _extent(shape: Sequence[int], top: int = 0, left: int = 0) -> tuple[float, float, float, float]:
    return left - 0.5, left + shape[1] - 0.5, top + shape[0] - 0.5, top - 0.5


def _places(axes: Axes, camera: CASSI) -> Sequence[float]:
    axes.set_xlabel("Wavelength (nm)" if camera.wavelengths else "Band", fontsize=9)
    return camera.wavelengths or range(camera.bands)
