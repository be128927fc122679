"""Raw frames from files, made ready for a camera."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from cassi_fast.io import read_frame
from cassi_fast.io.cameras import read_views
from cassi_fast.io.cube import Crop, cropped, in_nanometres
from cassi_fast.io.geometry import Geometry, camera_for_frame, recorded_geometry
from cassi_fast.io.reading import Source
from cassi_fast.io.stored import describe
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.dispersion import Axis
from cassi_fast.physics.sensor import Sensor
from cassi_fast.physics.side_camera import SideCamera

from .batch import log
from .raw import RawFrames


def views_from(file: Source | None, mask: Source | None, **described: object) -> list[CASSI | SideCamera]:
    """The cameras in ``file``, which takes the place of the mask and of the options that describe the dispersion."""
    if file is None:
        return []
    if others := [name for name, value in ({"mask": mask} | described).items() if value is not None]:
        raise ValueError(f"expected either --camera or --{others[0].replace('_', '-')}, got both")
    views = stored if isinstance(stored := read_views(file), list) else [stored]
    if not (shots := [view for view in views if isinstance(view, CASSI)]):
        raise ValueError(f"{file}: expected a coded camera, got only a side camera")
    for camera in shots:
        if camera.mask.ndim == 4 and len(camera.mask) != 1:
            raise ValueError(f"{file}: expected a camera with one mask, got one with {len(camera.mask)}")
    several = f" in {len(views)} views" * (len(views) > 1)
    log.info("camera: %s × %d bands%s, from %s", describe(shots[0].scene_shape), shots[0].bands, several, file)
    return views


@dataclass(frozen=True, kw_only=True)
class Rig:
    """The options that describe a camera and its raw frames. A ``camera`` file replaces ``mask`` and the geometry."""

    mask: Source | None = None
    camera: Source | None = None
    bands: int | None = None
    step: float | None = None
    offsets: Sequence[float] | None = None
    axis: Axis | None = None
    wavelengths: Sequence[float] | None = None
    mask_crop: Crop | None = None
    band_axis: int | None = None
    dark: Source | None = None
    bad_pixels: Source | None = None
    crop: Crop | None = None

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> "Rig":
        """Removes its own from a workflow's ``options``."""
        return cls(**{field.name: options.pop(field.name) for field in fields(cls) if field.name in options})

    @property
    def files(self) -> list[Source]:
        return [file for file in (self.mask, self.camera, self.dark, self.bad_pixels) if file is not None]

    @property
    def geometry(self) -> Geometry:
        wavelengths = None if self.wavelengths is None else in_nanometres(self.wavelengths)
        return Geometry(self.bands, self.step, self.offsets, self.axis, wavelengths)

    @property
    def described(self) -> dict[str, Any]:
        """The options that a camera file replaces, but for the mask."""
        return {name: getattr(self, name) for name in ("bands", "step", "offsets", "axis", "wavelengths", "mask_crop")}

    def captures(self, known: Geometry | None = None, shot: Source | CASSI | None = None) -> "Captures":
        """The reader of its frames, or of those of one ``shot`` among several.

        What is ``known`` from weights fills in what the options leave open.
        """
        if shot is None:
            if len(views := views_from(self.camera, self.mask, **self.described)) > 1:
                raise ValueError(f"{self.camera}: expected one coded camera, got {len(views)} views")
            shot = next((view for view in views if isinstance(view, CASSI)), self.mask)
        if shot is None:
            raise ValueError("expected --mask or --camera, got neither")
        raw = {name: getattr(self, name) for name in ("dark", "bad_pixels", "crop", "mask_crop", "band_axis")}
        return Captures(shot, self.geometry, known, **raw)


class Captures:
    """Reads the frames of one rig. The first that fits the mask settles the camera, unless that is given whole."""

    def __init__(
        self,
        mask: Source | CASSI,
        asked: Geometry,
        known: Geometry | None = None,
        *,
        dark: Source | None = None,
        bad_pixels: Source | None = None,
        crop: Crop | None = None,
        mask_crop: Crop | None = None,
        band_axis: int | None = None,
    ) -> None:
        self._raw = RawFrames(dark, bad_pixels, crop, mask.sensor if isinstance(mask, CASSI) else None)
        self._camera = mask.replaced(sensor=None) if isinstance(mask, CASSI) else None
        self._is_whole = self._camera is not None
        if not isinstance(mask, CASSI):
            bands = asked.bands or (known.bands if known else None)
            self._mask = cropped(self._raw.mask(mask, band_axis, bands), mask_crop)
        self._asked, self._known, self._crop = asked, known, crop
        self._recorded: Geometry | None = None
        self.sensor: Sensor | None = None  # that of the last frame

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether raw frames can have this shape."""
        if self._raw.stored and shape == self._raw.stored.shape:
            return True
        try:
            shape = cropped(np.broadcast_to(0, shape), self._crop).shape
        except ValueError:
            return False
        if self._camera is not None:
            return shape == self._camera.detector_shape
        less, more = sorted(np.subtract(shape, self._mask.shape[-2:]))
        return less == 0 and (more > 0 or self._mask.ndim == 3)

    def read(self, source: Path) -> tuple[np.ndarray, np.ndarray | None, CASSI]:
        """The corrected frame, the map of its valid pixels if some are bad, and the camera."""
        return self.prepared(read_frame(source, finite=False), source, recorded_geometry(source))

    def prepared(
        self, raw: np.ndarray, source: Source, recorded: Geometry | None = None
    ) -> tuple[np.ndarray, np.ndarray | None, CASSI]:
        """`read` for a frame that is already in memory."""
        detector = self._camera.detector_shape if self._camera else None
        frame, valid, self.sensor = self._raw.prepared(raw, detector, recorded is not None)
        if count := np.count_nonzero(~np.isfinite(frame)):
            raise ValueError(f"{source}: {count} of its pixels are NaN or inf; --bad-pixels can leave them out")

        if self._camera is None:
            self._camera, conclusion = camera_for_frame(self._mask, frame.shape, self._asked, recorded or self._known)
            self._recorded = recorded
            log.info("camera: %s", conclusion)
        elif frame.shape != self._camera.detector_shape:
            expected = describe(self._raw.stored.shape if self._raw.stored else self._camera.detector_shape)
            like = "for this camera" if self._is_whole else "like the others"
            raise ValueError(f"{source}: expected a {expected} frame {like}, got {describe(frame.shape)}")
        elif self._is_whole:
            if recorded and (tuple(recorded.offsets or ()), recorded.axis) != (self._camera.offsets, self._camera.axis):
                raise ValueError(f"{source}: it records another dispersion than the camera's file")
        elif recorded not in (None, self._recorded):
            raise ValueError(f"{source}: it records another camera than the first frame; run it on its own")
        return frame, valid, self._camera
