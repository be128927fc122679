"""A camera's geometry from what is known about it, concluded from the shapes only where they cannot mislead."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.dispersion import Axis, band_offsets, is_vertical

from .cube import BENCHMARK_WAVELENGTHS
from .reading import Source, is_ours, opened, stored_wavelengths
from .stored import check_memory, describe

KNOWN_STEP, KNOWN_BANDS = 2, (28, 24)  # the field's benchmark camera, and the endomicroscope of Meng et al. (2020)
Offsets = tuple[float, ...]


@dataclass(frozen=True)
class Geometry:
    """What one ``source`` says about the camera; ``None`` is left open."""

    bands: int | None = None
    step: float | None = None
    offsets: Sequence[float] | None = None
    axis: Axis | None = None
    wavelengths: Sequence[float] | None = None
    source: str = "the options"

    def __post_init__(self) -> None:
        counts = {len(values) for values in (self.offsets, self.wavelengths) if values is not None}
        counts |= set() if self.bands is None else {self.bands}
        if len(counts) > 1 or min(counts, default=1) < 1:
            raise ValueError(f"expected one positive number of bands from {self.source}, got {sorted(counts)}")
        object.__setattr__(self, "bands", min(counts, default=None))


def geometry_variables(camera: CASSI, wavelengths: Sequence[float] | None) -> dict[str, Any]:
    """The variables with which a measurement file records its camera, and the wavelengths if they are known."""
    variables = {"offsets": camera.offsets, "along_height": int(camera.axis == "height")}
    return variables | ({"wavelengths": wavelengths} if wavelengths else {})


def recorded_geometry(source: Source) -> Geometry | None:
    with opened(source) as (contents, _):
        if not is_ours(contents) or "offsets" not in contents:
            return None
        return Geometry(
            offsets=contents["offsets"].load().ravel().tolist(),
            axis="height" if contents["along_height"].load().item() else "width",
            wavelengths=stored_wavelengths(contents),
            source="the measurement file",
        )


def camera_for_frame(
    mask: np.ndarray, frame_shape: Sequence[int], asked: Geometry, known: Geometry | None = None
) -> tuple[CASSI, str]:
    """The camera that takes frames of this shape, and a line that says what was concluded and why.

    ``known`` comes from weights or a file, and fills in what was not ``asked`` for.
    """
    axis = asked.axis or (known.axis if known else None) or "width"
    along = 0 if is_vertical(axis) else 1
    plane = mask.shape[-2:]
    misfit = f"the {describe(plane)} mask does not fit a {describe(frame_shape)} frame"
    extra = frame_shape[along] - plane[along]
    if frame_shape[1 - along] != plane[1 - along] or extra < 0:
        other_axis = extra == 0 and frame_shape[1 - along] > plane[1 - along]
        hint = f"for dispersion the other way set --axis {('width', 'height')[along]}" if other_axis else "see --crop"
        raise ValueError(f"{misfit}, which should be larger along the {axis} only; {hint}")
    if mask.ndim == 3:
        if asked.bands not in (None, len(mask)):
            raise ValueError(f"expected a mask with {asked.bands} bands, got one with {len(mask)}")
        asked = replace(asked, bands=len(mask))

    fills_frame = mask.ndim == 3 and extra == 0
    profile = mask.mean(2 - along) if fills_frame else None
    if (
        profile is not None
        and asked.step != 0
        and not _offsets_in_mask(profile)
        and _offsets_in_mask(mask.mean(1 + along))
    ):
        other = ("width", "height")[along]
        raise ValueError(f"the 3-D mask is sheared along the {other}, not the {axis}; set --axis {other}")
    offsets, source = _offsets(extra, asked, known, profile, ("rows", "columns")[along])
    spread = math.ceil(max(offsets))
    if not fills_frame and spread != extra:
        raise ValueError(f"{misfit}: the {len(offsets)} bands from {source} add {spread} pixels, not {extra}")

    wavelengths = asked.wavelengths
    if wavelengths is None and known and known.bands == len(offsets):
        wavelengths = known.wavelengths
    camera = CASSI(mask, offsets=offsets, axis=axis, sheared=fills_frame and spread > 0, wavelengths=wavelengths)
    steps = np.diff(offsets).round(6)
    dispersion = f"step {steps[0]:g}" if len(set(steps)) == 1 else f"offsets up to {max(offsets):g}"
    spectrum = "wavelengths unknown"
    if shown := likely_wavelengths(camera):
        note = "" if camera.wavelengths else " assumed for pictures, as on the benchmark camera (see --wavelengths)"
        spectrum = f"{shown[0]:g}–{shown[-1]:g} nm{note}"
    scene = f"{describe(camera.scene_shape)} × {camera.bands} bands"
    return camera, f"{scene}, {dispersion} along the {axis}, from {source}; {spectrum}"


def likely_wavelengths(camera: CASSI) -> tuple[float, ...] | None:
    """The camera's own, or the benchmark's if it has that geometry. A guess may colour a picture, but is no fact."""
    is_benchmark = camera.offsets == band_offsets(len(BENCHMARK_WAVELENGTHS), KNOWN_STEP, None)
    return camera.wavelengths or (BENCHMARK_WAVELENGTHS if is_benchmark else None)


def camera_for_scene(
    mask: np.ndarray, cube_shape: Sequence[int], asked: Geometry, known: Geometry | None = None
) -> tuple[CASSI, str]:
    """``camera_for_frame`` for a camera that is to measure cubes (L, H, W). The step is 2 if nothing says otherwise."""
    bands, *scene = cube_shape
    for geometry in (asked, known):
        if geometry and geometry.bands not in (None, bands):
            raise ValueError(f"expected {geometry.bands} bands as in {geometry.source}, got {bands}; see --resample")
    asked = replace(asked, bands=bands, axis=asked.axis or (known.axis if known else None) or "width")
    along = 0 if asked.axis == "height" else 1
    frame = list(mask.shape[-2:])
    misfit = f"the {describe(frame)} mask does not fit a {describe(scene)} scene; see --crop and --mask-crop"
    if frame == scene:
        if asked.step is None and asked.offsets is None:
            asked = known or replace(asked, step=KNOWN_STEP, source="the default")
        frame[along] += math.ceil(max(band_offsets(bands, asked.step, asked.offsets)))
        check_memory(frame, "this dispersion gives a frame of")
    elif mask.ndim == 2:
        raise ValueError(misfit)
    camera, conclusion = camera_for_frame(mask, frame, asked, known)
    if list(camera.scene_shape) != scene:
        raise ValueError(misfit)
    return camera, conclusion


def _offsets(
    extra: int, asked: Geometry, known: Geometry | None, profile: np.ndarray | None, lines: str
) -> tuple[Offsets, str]:
    """The bands' offsets and their source, for frames with ``extra`` more ``lines`` than the mask."""
    bands, step = asked.bands, asked.step
    shown = None if profile is None else _offsets_in_mask(profile)
    if bands and (step is not None or asked.offsets is not None):
        offsets = band_offsets(bands, step, asked.offsets)
        if shown and shown != offsets:
            raise ValueError(f"expected the sheared mask's own offsets {shown[:3]}…, got {offsets[:3]}…")
        return offsets, asked.source
    if shown:
        return shown, "the sheared mask"
    if known and known.bands and step is None:
        if bands not in (None, known.bands):
            raise ValueError(f"expected {known.bands} bands as in {known.source}, got {bands}")
        return band_offsets(known.bands, known.step, known.offsets), known.source
    if profile is not None:
        raise ValueError("the 3-D mask does not show its dispersion; set --step or --offsets (0 for a dual disperser)")
    if bands:
        if bands > 1 and (extra == 0 or extra % (bands - 1)):
            raise ValueError(f"{extra} extra {lines} give no whole step for {bands} bands; set --step or --offsets")
        return band_offsets(bands, extra // max(bands - 1, 1), None), "the number of bands and the shapes"
    if step is not None:
        if not 1 <= abs(step) <= extra:
            raise ValueError(f"{extra} extra {lines} at step {step:g} leave the number of bands open; set --bands")
        return band_offsets(math.floor(extra / abs(step) + 1e-9) + 1, step, None), "the step and the shapes"
    if extra / KNOWN_STEP + 1 in KNOWN_BANDS:
        return band_offsets(extra // KNOWN_STEP + 1, KNOWN_STEP, None), "the shapes, which are a known camera's"
    readings = " or ".join(f"{extra // s + 1} bands at step {s}" for s in (1, 2, 3) if extra and extra % s == 0)
    raise ValueError(
        f"the frame has {extra} more {lines} than the mask, which could be {readings or 'a dual disperser'}; "
        "set --bands or --step"
    )


def _offsets_in_mask(profile: np.ndarray) -> Offsets | None:
    """The offsets that a sheared mask's mean along the other axis, (L, W'), shows beyond doubt."""
    bands, width = profile.shape
    for dark in (0, 0.25):  # a plain shear's margins are zero, and a calibrated mask's are dim
        lit = profile > dark * profile.max(1, keepdims=True)
        first, stop = lit.argmax(1), width - lit[:, ::-1].argmax(1)
        if lit.any(1).all() and len(set(stop - first)) == 1 and np.ptp(first):
            return tuple((first - first.min()).astype(float).tolist())
    if bands in KNOWN_BANDS and width > KNOWN_STEP * (bands - 1):
        column = np.arange(width) - KNOWN_STEP * np.arange(bands)[:, None]
        inside = (column >= 0) & (column < width - KNOWN_STEP * (bands - 1))
        if profile[~inside].mean() < 0.2 * profile[inside].mean():
            return band_offsets(bands, KNOWN_STEP, None)
    return None
