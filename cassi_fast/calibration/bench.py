"""A whole camera from raw frames under lasers or filters: its mask, place, dispersion, tilt and blur."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cassi_fast.io.geometry import Geometry
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.dispersion import Axis, band_offsets, normalised
from cassi_fast.physics.sensor import Sensor

from .curve import Curve
from .deblurring import blur_of, sharp_mask
from .lines import Line, places_of
from .pattern import share_below
from .spread import Spread, spread_of

EDGE = 0.06  # the mask ends at rows and columns with this share of the usual light
MARGIN = 8  # pixels around the light that are solved for
STRAIGHT = 0.03  # pixels: a smaller drop from end to end, or distance from a whole offset, is not modelled
DIFFERENT = 1.0  # pixels by which a given offset may be off before that is worth a warning

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Bench:
    """A ``camera``, and how it fits its lines.

    Attributes:
        wavelengths, offsets: those of the lines, on the scale of the camera's.
        misfits: the norm of what the camera leaves unexplained of each line's frame, over that of the frame.
        light, residual: the middle line's frame and its unexplained part, on the sensor.
    """

    camera: CASSI
    wavelengths: np.ndarray
    offsets: np.ndarray
    misfits: np.ndarray
    light: Tensor
    residual: Tensor

    def __str__(self) -> str:
        camera, (across, along) = self.camera, self.camera.optics.blur or (0, 0)
        assert camera.sensor is not None and camera.wavelengths is not None
        return (
            f"a {camera.scene_shape[0]} × {camera.scene_shape[1]} mask at row {camera.sensor.origin[0]} and column "
            f"{camera.sensor.origin[1]}; {camera.bands} bands from {camera.wavelengths[0]:.1f} to "
            f"{camera.wavelengths[-1]:.1f} nm over {camera.offsets[-1] - camera.offsets[0]:+.1f} pixels of the "
            f"{camera.axis}, tilted by {camera.optics.tilt or 0:+.2f}°; a blur of σ = {across:.2f} pixels across and "
            f"{along:.2f} along (the lines' frames are missed by up to {self.misfits.max():.1%})"
        )


def bench_of(lines: list[Line], sensor: Sensor, asked: Geometry, broadband: Tensor | None) -> Bench:
    """``lines`` rise in wavelength. A ``broadband`` raw frame shows how far the bands have to reach."""
    places = places_of(lines)
    spans = np.ptp(places, axis=0)
    if len(lines) > 1 and spans.max() < 1:
        raise ValueError("expected the mask to move with the wavelength, got it at the same place in every frame")
    axis: Axis = (asked.axis or "width") if len(lines) == 1 else "height" if spans[0] > spans[1] else "width"
    turn = (lambda image: image.T.contiguous()) if axis == "height" else (lambda image: image)
    if axis == "height":
        lines, places = [line.turned() for line in lines], places[:, ::-1]
    wavelengths, positions = np.array([line.wavelength for line in lines]), places[:, 1]
    slope = np.polyfit(positions, places[:, 0], 1)[0] if len(lines) > 1 else 0.0
    tilt = math.degrees(math.atan(slope)) if abs(slope) * np.ptp(positions) > STRAIGHT else 0.0

    curve = Curve.through(wavelengths, positions) if len(lines) > 2 else Curve.given(asked, wavelengths, positions)
    spread = None
    if broadband is not None:
        y, valid = map(turn, sensor.cleaned(broadband))
        spread = spread_of(y, valid, lines[len(lines) // 2].whole(), 0, math.ceil(abs(curve.positions).max()), tilt)
    if len(lines) == 1 and spread is not None:
        curve = _facing_the_light(curve, spread)
    lit = positions.min(), positions.max()
    if spread is None and asked.wavelengths is None:
        log.warning(
            "the bands reach only as far as the lines; a white frame or a scene would show how far the light does"
        )
    bands = curve.bands(asked, spread.lit(*lit) if spread else lit)
    offsets = np.array(normalised(curve.at(bands)))
    offsets = offsets.round() if np.abs(offsets - offsets.round()).max() < STRAIGHT else offsets
    _compare(asked, offsets, axis)

    positions = positions - curve.at(bands).min()
    blur = blur_of(lines)
    lens = {"blur": (blur.across, blur.along), "tilt": tilt}
    mask, origin, blind, residuals = _mask_of(lines, positions, offsets.max(), blur.widths, lens)
    camera = CASSI(
        turn(mask),
        offsets=offsets,
        axis=axis,
        wavelengths=bands.round(2),
        blind=None if blind is None else turn(blind),
        band_width=np.abs(np.gradient(offsets)) if len(offsets) > 1 else None,
        sensor=replace(sensor, origin=origin if axis == "width" else (origin[1], origin[0])),
        **lens,  # type: ignore[arg-type]
    )
    misfits = [float(residual.norm() / line.light.norm()) for residual, line in zip(residuals, lines, strict=True)]
    shown = turn(lines[len(lines) // 2].light), turn(residuals[len(lines) // 2])
    return Bench(camera, wavelengths, positions, np.array(misfits), *shown)


def _facing_the_light(curve: Curve, spread: Spread) -> Curve:
    """One line does not show the dispersion's sense, but unless it is the middle band, the broadband light does."""
    reverse = curve._replace(positions=-curve.positions)
    low, high = curve.positions.min() - 2, curve.positions.max() + 2
    (covered, error), (other, _) = spread.between(low, high), spread.between(-high, -low)
    return reverse if other > covered + max(0.05, 4 * error) else curve


def _compare(asked: Geometry, offsets: np.ndarray, axis: Axis) -> None:
    if asked.axis not in (None, axis):
        log.warning("the dispersion is along the %s, not the %s as given", axis, asked.axis)
    if asked.wavelengths is not None and (asked.step is not None or asked.offsets is not None):
        given = np.array(band_offsets(len(offsets), asked.step, asked.offsets))
        if np.abs(given - offsets).max() > DIFFERENT:
            spans = offsets[-1] - offsets[0], given[-1] - given[0]
            log.warning("the dispersion is not as given: the bands span %+.1f pixels, against %+.1f", *spans)


def _mask_of(
    lines: Sequence[Line], positions: np.ndarray, extent: float, widths: Sequence[float], lens: dict
) -> tuple[Tensor, tuple[int, int], Tensor | None, Tensor]:
    """The mask as a band without offset shows it, its place, the blind pixels, and the lines' residuals."""
    lights, valid = (torch.stack([getattr(line, name) for line in lines]) for name in ("light", "valid"))
    residuals = torch.zeros_like(lights)
    rows, columns = _box(lights.sum(0), MARGIN)
    lights, valid = lights[:, rows, columns], valid[:, rows, columns]
    # Two more pictures, of which nothing is known, pin the mask's grid to the bands and the tilt to their middle.
    right = math.ceil(max(extent, positions.max(), extent - positions.min()))
    ends, nothing = [right, extent - right], torch.zeros(2, *lights.shape[1:])
    pictures = CASSI(nothing[0] + 1, offsets=-np.r_[positions, ends], band_width=[*widths, 0, 0], **lens)
    lights, valid = torch.cat([lights, nothing]), torch.cat([valid, nothing > 0])
    canvas, missed = sharp_mask(lights, valid, pictures)
    residuals[:, rows, columns] = missed[:-2]

    down, along = _box(canvas, 0)
    mask = canvas[down, along] / share_below(canvas[down, along], 0.99)
    # Where the mask goes on beyond the sensor, the detector's ends also get light through a part that no line showed.
    blind = torch.zeros(len(mask), mask.shape[1] + math.ceil(extent), dtype=torch.bool)
    blind[:, : math.ceil(extent)] |= bool(columns.start == 0 and along.start <= right - positions.max() + 1)
    is_cut = columns.stop == residuals.shape[2] and along.stop >= lights.shape[2] + right - positions.min() - 1
    blind[:, mask.shape[1] :] |= bool(is_cut)
    origin = rows.start + down.start, columns.start + along.start - right
    return mask.contiguous(), origin, blind if blind.any() else None, residuals


def _box(image: Tensor, margin: int) -> tuple[slice, slice]:
    """The rows and columns that are lit."""

    def lit(profile: Tensor) -> slice:
        usual = profile.clamp_min(0).square().sum() / profile.clamp_min(0).sum()
        first, last = (profile > EDGE * usual).nonzero()[[0, -1], 0].tolist()
        return slice(max(first - margin, 0), min(last + 1 + margin, len(profile)))

    return lit(image.mean(1)), lit(image.mean(0))
