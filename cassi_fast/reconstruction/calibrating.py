"""`calibrate`: the camera that a rig's own frames show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cassi_fast.calibration import Finding, check_camera, pooled, without_bad_pixels
from cassi_fast.calibration.bench import Bench, bench_of
from cassi_fast.calibration.correction import without_optics
from cassi_fast.calibration.darks import sensor_from
from cassi_fast.calibration.lines import Line, black_level, saturated
from cassi_fast.calibration.white import White, under_lamp, white_of
from cassi_fast.io.cube import in_nanometres
from cassi_fast.io.geometry import Geometry
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.dispersion import Axis
from cassi_fast.physics.sensor import Sensor

from .checks import as_float32, check_is_camera, checked_frames, scaled_masks

Frames = Tensor | np.ndarray
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Calibration:
    """A ``camera``, and how it fits the lines, the ordinary frames and the white frame, where there were any."""

    camera: CASSI
    bench: Bench | None
    finding: Finding | None
    white: White | None

    def findings(self) -> list[str]:
        sensor, found = self.camera.sensor, [str(part) for part in (self.bench, self.finding) if part]
        if sensor and sensor.dark is not None:
            bad = 0 if sensor.bad is None else int(sensor.bad.sum())
            found.insert(0, f"a black level of {sensor.dark.median():.4g}, and {bad} bad pixels")
        if self.white:
            found.append(f"the lamp's spectrum and shading (the white frame is missed by {self.white.misfit:.1%})")
        return found


def calibrate(
    frames: Frames | None = None,
    camera: CASSI | None = None,
    *,
    valid: Frames | None = None,
    lasers: Mapping[float, Frames] | None = None,
    filters: Mapping[float, Frames] | None = None,
    dark: Frames | None = None,
    white: Frames | None = None,
    lamp: Frames | Sequence[float] | None = None,
    optics: bool = True,
    bands: int | None = None,
    step: float | None = None,
    offsets: Sequence[float] | None = None,
    axis: Axis | None = None,
    wavelengths: Sequence[float] | None = None,
) -> CASSI:
    """The camera that any mix of these shows. Each image is one frame or a stack of them, with the stack's axis first.

    Args:
        frames: ordinary scenes in any units, each with its own pedestal. They give the mask's true orientation, place
            and angle, the tilt and the blur. Of many, eight are used.
        camera: the camera as far as it is known. With ``lasers`` or ``filters`` only its bands count.
        valid: false at the pixels of ``frames`` to leave out.
        lasers, filters: raw frames of the evenly lit mask, by wavelength in nm. Three give a whole camera.
        dark: raw frames without light. The camera then subtracts their mean and leaves out their bad pixels.
        white: a white target under the scenes' lamp and exposure. The camera's cubes are then reflectances.
        lamp: instead, the lamp's power in each band, or rows of a wavelength and the power per nm there.
        optics: false to fold the blur, tilt, band widths and lamp into the mask. It is less exact, but suits LDM-DUN.
        bands, step, offsets, axis, wavelengths: the bands that a camera from lines is to have, as for `CASSI`. By
            default they lie two pixels apart and cover the light.

    Raises:
        CameraMismatch: if the camera does not belong to a frame.
    """
    asked = Geometry(bands, step, offsets, axis, None if wavelengths is None else in_nanometres(wavelengths))
    sensor = None if dark is None else sensor_from(_stack(dark, "dark"))
    if sensor and camera is not None and camera.sensor and camera.sensor.shape == sensor.shape:
        sensor = replace(sensor, origin=camera.sensor.origin)
    rig = calibration(frames, camera, valid, lasers or {}, filters or {}, sensor, white, lamp, asked).camera
    return rig if optics else without_optics(rig)


@torch.no_grad()
def calibration(
    frames: Frames | None,
    camera: CASSI | None,
    valid: Frames | None,
    lasers: Mapping[float, Frames],
    filters: Mapping[float, Frames],
    sensor: Sensor | None,
    white: Frames | None,
    lamp: Any,
    asked: Geometry,
) -> Calibration:
    """`calibrate`, with what the dark frames show as a ``sensor``."""
    if white is not None and lamp is not None:
        raise ValueError("expected either a white frame or a lamp's spectrum, got both; the frame shows the lamp")
    whites = None if white is None else _stack(white, "white")
    if camera is not None:
        check_is_camera(camera)
        sensor = sensor or camera.sensor

    bench = None
    if lasers or filters:
        scenes = None if frames is None else _stack(frames, "the measurement")
        bench = _from_lines(lasers, filters, sensor, _bands(asked, camera), scenes if whites is None else whites)
        rig = bench.camera
    else:
        if frames is None and sensor is None and white is None and lamp is None:
            raise ValueError("expected frames, lasers, filters, dark frames, a white frame or a lamp, got none")
        rig = _as_given(camera, sensor, asked)
    if lamp is not None:
        rig = under_lamp(rig, np.asarray(lamp, float))

    # The lamp's spectrum is read from the mask's pattern, so the mask has to be in its place by then.
    finding, fit = None, None
    if bench is None:
        rig, finding = _refined(rig, frames, valid, whites)
    if whites is not None:
        fit = _whitened(rig, whites)
        rig = fit.camera
    if bench is not None:
        rig, finding = _refined(rig, frames, valid, None)
    return Calibration(rig if camera is None else rig.to(camera.mask.device), bench, finding, fit)


def _stack(images: Frames, name: str) -> Tensor:
    stack = as_float32(images, name).to(CPU)
    if stack.ndim not in (2, 3) or not stack.numel():
        raise ValueError(f"expected {name} to be a frame or a stack of frames, got the shape {tuple(stack.shape)}")
    return stack.reshape(-1, *stack.shape[-2:])


def _bands(asked: Geometry, camera: CASSI | None) -> Geometry:
    if camera is None or asked != Geometry():
        return asked
    if camera.wavelengths is None:
        return Geometry(bands=camera.bands)
    return Geometry(None, None, camera.offsets, camera.axis, camera.wavelengths)


def _from_lines(
    lasers: Mapping[float, Frames],
    filters: Mapping[float, Frames],
    sensor: Sensor | None,
    asked: Geometry,
    broadband: Tensor | None,
) -> Bench:
    given = [(nm, kind is lasers, images) for kind in (lasers, filters) for nm, images in kind.items()]
    wavelengths = in_nanometres([nm for nm, _, _ in given])
    if len(set(wavelengths)) < len(wavelengths):
        raise ValueError(f"expected lines at different wavelengths, got {sorted(wavelengths)}")
    stacks = [_stack(images, f"the frame at {nm:g} nm") for nm, _, images in given]
    sensor = sensor or Sensor((stacks[0].shape[1], stacks[0].shape[2]))
    for stack in stacks if broadband is None else [*stacks, broadband]:
        if stack.shape[1:] != sensor.shape:
            raise ValueError(f"expected raw frames of one shape, got {sensor.shape} and {tuple(stack.shape[1:])}")
    if not all(sensor.cleaned(stack)[0].isfinite().all() for stack in stacks):
        raise ValueError("expected finite frames of the lines, got NaN or infinity")
    if sensor.dark is None and (level := min(black_level(stack.mean(0).nan_to_num()) for stack in stacks)):
        sensor = replace(sensor, dark=torch.full(sensor.shape, level))
    lines = [
        Line.of(nm, kind, stack, sensor) for nm, (_, kind, _), stack in zip(wavelengths, given, stacks, strict=True)
    ]
    if broadband is not None:
        broadband = (broadband / broadband.nan_to_num().mean((1, 2), keepdim=True)).mean(0) * broadband.nanmean()
    return bench_of(sorted(lines, key=lambda line: line.wavelength), sensor, asked, broadband)


def _as_given(camera: CASSI | None, sensor: Sensor | None, asked: Geometry) -> CASSI:
    if camera is None:
        raise ValueError("expected a camera, or frames under lasers or filters to make one from, got neither")
    if asked != Geometry():
        raise ValueError("expected bands, step, offsets, axis and wavelengths only with lasers or filters")
    if camera.mask.ndim == 4 and len(camera.mask) != 1:
        raise ValueError(f"expected a camera with one mask, got one with {len(camera.mask)}")
    is_placed = sensor is None or (camera.sensor and camera.sensor.shape == sensor.shape)
    if sensor and not is_placed and sensor.shape != camera.detector_shape:
        raise ValueError(f"expected dark frames of the detector's shape {camera.detector_shape}, got {sensor.shape}")
    return camera.replaced(mask=camera.mask.detach().to(CPU), sensor=sensor).to(CPU)


def _measured(frames: Frames, valid: Frames | None, camera: CASSI) -> tuple[Tensor, Tensor, CASSI]:
    """The frames and their usable pixels on the CPU, and the camera with a mask of peak 1."""
    y, usable = checked_frames(frames, valid, camera)
    scaled = camera.with_mask(scaled_masks(camera, 1, None, CPU)[0])
    return *(without_bad_pixels(y.cpu(), usable.cpu(), scaled) if len(y) else (y, usable)), scaled


def _refined(
    camera: CASSI, frames: Frames | None, valid: Frames | None, whites: Tensor | None
) -> tuple[CASSI, Finding | None]:
    """A white target is a scene too, and the best there is."""
    parts = [] if whites is None else [_measured(whites.mean(0), None, camera)]
    parts += [] if frames is None else [_measured(frames, valid, camera)]
    if not parts:
        return camera, None
    finding = pooled(torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts]), parts[0][2])
    if finding is None and whites is None:
        raise ValueError("expected a frame that shows the mask's pattern, got none: they are too small, dark or noisy")
    return finding.correction.applied_to(camera) if finding else camera, finding


def _whitened(camera: CASSI, whites: Tensor) -> White:
    """Dead pixels look right in the dark, and first show here."""
    shape = whites.shape[1], whites.shape[2]
    sensor = camera.sensor if camera.sensor and camera.sensor.shape == shape else Sensor(shape)
    light, good = sensor.cleaned(whites[0])
    unclipped = ~saturated(whites, good, light > light.nanmean(), "the white frame")
    y, valid, scaled = _measured(whites.mean(0), unclipped, camera)
    if (bad := checked_frames(whites[0], unclipped, camera)[1][0] & ~valid[0]).any():
        camera = camera.replaced(blind=bad if camera.blind is None else bad | camera.blind)
    if sensor.dark is None and (finding := check_camera(y[0], valid[0], scaled)):
        y = (y - finding.correction.pedestal) * valid
    return white_of(y[0], valid[0], camera)
