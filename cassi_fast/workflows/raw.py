"""The files that describe a sensor: dark frames, bad pixels and a crop."""

from collections.abc import Sequence

import numpy as np
import torch

from cassi_fast.calibration.darks import sensor_from
from cassi_fast.io import find_frames, read_cube, read_frame, read_mask
from cassi_fast.io.cube import Crop, cropped
from cassi_fast.io.reading import FRAME_NAMES, MASK_NAMES, Source, choose, opened
from cassi_fast.io.stored import describe
from cassi_fast.physics.sensor import Sensor
from cassi_fast.solvers.exposure import filled

MOST_AVERAGED = 64  # files; their mean adds under 1% to a frame's noise


def read_stack(source: Source, names: Sequence[str] = FRAME_NAMES) -> np.ndarray:
    """The float32 frames (N, H, W) in a file or a folder."""
    frames: list[np.ndarray] = []
    for file in find_frames(source)[:MOST_AVERAGED]:
        with opened(file) as (contents, variable):
            rank = contents[choose(contents, variable, names, [2, 3], "a frame or a stack of them")].rank
        frames += [read_frame(file, names=names, finite=False)] if rank == 2 else [*read_cube(file, names=names).data]
        if frames[-1].shape != frames[0].shape:
            raise ValueError(f"{file}: expected {describe(frames[0].shape)} like the others, got {frames[-1].shape}")
    return np.stack(frames, dtype=np.float32)


class RawFrames:
    """Each option replaces its part of the sensor that is ``stored`` in a camera, but bad pixels add up."""

    def __init__(
        self, dark: Source | None, bad_pixels: Source | None, crop: Crop | None, stored: Sensor | None = None
    ) -> None:
        self.stored, self._crop = stored, crop
        self._darks = None if dark is None else sensor_from(torch.from_numpy(read_stack(dark, ("dark",))))
        self._bad = None if bad_pixels is None else torch.from_numpy(read_frame(bad_pixels, names=("bad_pixels",)) != 0)
        if self._bad is not None and (share := self._bad.float().mean()) > 0.5:
            raise ValueError(
                f"{bad_pixels}: expected a map that is non-zero at the bad pixels, got {share:.0%} non-zero"
            )

    def sensor(self, shape: tuple[int, int], stored: Sensor | None = None) -> Sensor | None:
        """That of raw frames of this shape, or None if they are fit for use as they are."""
        dark, origin = (stored.dark, stored.origin) if stored else (None, (0, 0))
        maps = [stored.bad if stored else None, self._whole(self._bad, "a map of bad pixels", shape)]
        if self._darks:
            dark = self._whole(self._darks.dark, "a dark frame", shape)
            maps.append(self._whole(self._darks.bad, "a dark frame", shape))
        if self._crop:
            origin = self._crop[0].start or 0, self._crop[1].start or 0
        known = [bad for bad in maps if bad is not None]
        if dark is None and not (known or stored or self._crop):
            return None
        return Sensor(shape, origin, dark, torch.stack(known).any(0) if known else None)

    def prepared(
        self, raw: np.ndarray, detector: tuple[int, int] | None, is_simulated: bool
    ) -> tuple[np.ndarray, np.ndarray | None, Sensor | None]:
        """The measurement in a raw frame, its valid pixels unless all are, and the sensor that says so."""
        stored = self.stored if self.stored and self.stored.shape == raw.shape and not is_simulated else None
        height, width = detector if stored and detector and not self._crop else cropped(raw, self._crop).shape
        if (sensor := self.sensor((raw.shape[0], raw.shape[1]), stored)) is None:
            return raw, None, None
        light, valid = (sensor.window(image, (height, width)).numpy() for image in sensor.cleaned(torch.tensor(raw)))
        return light, None if valid.all() else valid, sensor

    def mask(self, source: Source, band_axis: int | None, bands: int | None) -> np.ndarray:
        """A mask that is itself a raw frame, with the black level in its shut cells, loses that and its bad pixels."""
        mask = read_mask(source, band_axis=band_axis, bands=bands)
        if self._darks is None or self._darks.dark is None or mask.shape != self._darks.shape:
            return mask
        raw, black = torch.tensor(read_frame(source, names=MASK_NAMES)), float(self._darks.dark.median())
        if not 0 < black / 2 < np.quantile(raw, 0.01):
            return mask
        light, valid = (self.sensor(self._darks.shape) or self._darks).cleaned(raw)
        light = filled(light[None], valid[None])[0]
        return (light / light.max()).numpy()

    def _whole(self, image: torch.Tensor | None, what: str, shape: tuple[int, int]) -> torch.Tensor | None:
        """An image of the whole sensor or of the crop, as one of the whole sensor."""
        if image is None or image.shape == shape:
            return image
        whole = np.zeros(shape, image.numpy().dtype)
        if cropped(whole, self._crop).shape != image.shape:
            raise ValueError(f"expected {what} of the frame's size {describe(shape)}, got {describe(image.shape)}")
        cropped(whole, self._crop)[:] = image
        return torch.from_numpy(whole)
