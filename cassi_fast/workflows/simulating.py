"""``cassi-fast simulate``."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from cassi_fast.io import Cube, find_cubes, read_cube, read_mask, write_frame
from cassi_fast.io.cube import Crop, cropped
from cassi_fast.io.geometry import Geometry, camera_for_scene, geometry_variables
from cassi_fast.io.reading import Source
from cassi_fast.io.stored import describe
from cassi_fast.io.writing import check_outputs
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.dispersion import Axis
from cassi_fast.physics.noise import add_noise

from .batch import Sources, for_each, listed, log, output_paths
from .captures import camera_from
from .converting import scaled


class SceneCameras:
    """The camera for each kind of scene that meets one mask; the mask is read, and the camera reported, once."""

    def __init__(self, mask: Source | CASSI, crop: Crop | None, asked: Geometry, known: Geometry | None = None) -> None:
        self._mask = mask.replaced(sensor=None) if isinstance(mask, CASSI) else mask  # its frames are not raw
        self._crop, self._asked, self._known = crop, asked, known
        self._cameras: dict[object, CASSI] = {}

    def __call__(self, cube: Cube) -> CASSI:
        if isinstance(self._mask, CASSI):
            return _fitting(self._mask, cube)
        key = cube.data.shape, cube.wavelengths
        if key not in self._cameras:
            mask = cropped(read_mask(self._mask, bands=len(cube.data)), self._crop)
            asked = replace(self._asked, wavelengths=cube.wavelengths)
            self._cameras[key], conclusion = camera_for_scene(mask, cube.data.shape, asked, self._known)
            log.info("camera: %s", conclusion)
        return self._cameras[key]


def _fitting(camera: CASSI, cube: Cube) -> CASSI:
    if cube.data.shape != (shape := (camera.bands, *camera.scene_shape)):
        raise ValueError(
            f"expected a {describe(shape)} scene for this camera, got {describe(cube.data.shape)}; "
            "see --crop and --resample"
        )
    if camera.wavelengths and cube.wavelengths and not np.allclose(camera.wavelengths, cube.wavelengths, atol=1):
        raise ValueError("expected a scene at the camera's wavelengths, got one at others; see --resample")
    return camera


def simulate(
    cubes: Sources,
    *,
    mask: Source | None = None,
    camera: Source | None = None,
    out: Source,
    format: str = "mat",
    step: float | None = None,
    offsets: Sequence[float] | None = None,
    axis: Axis | None = None,
    wavelengths: Sequence[float] | None = None,
    resample: Sequence[float] | None = None,
    crop: Crop | None = None,
    mask_crop: Crop | None = None,
    peak: float | None = None,
    band_axis: int | None = None,
    photons: float | None = None,
    read_noise: float = 0.0,
    bits: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> list[Path]:
    """Write the frame that a camera would record of each cube, and return the files.

    8- and 16-bit cubes are first divided by their full scale. The noise options are those of ``add_noise``.
    """
    if (rig := camera_from(camera, mask, step=step, offsets=offsets, axis=axis, mask_crop=mask_crop) or mask) is None:
        raise ValueError("expected --mask or --camera, got neither")
    sources = listed(cubes, lambda source: find_cubes(source, but=[mask] if mask else []))
    outputs = output_paths(sources, out, format)
    check_outputs(outputs, [*sources, mask, camera], overwrite)
    cameras = SceneCameras(rig, mask_crop, Geometry(step=step, offsets=offsets, axis=axis))

    def work(index: int) -> Path:
        source, output = sources[index], outputs[index]
        cube = read_cube(source, wavelengths=wavelengths, band_axis=band_axis).cropped(crop)
        cube = scaled(source, cube, peak, resample)
        camera = cameras(cube)
        generator = torch.Generator().manual_seed(seed + index)
        frame = camera(torch.from_numpy(cube.data))
        frame = add_noise(frame, photons=photons, read_noise=read_noise, bits=bits, generator=generator)
        write_frame(output, frame.numpy(), variables=geometry_variables(camera, cube.wavelengths), overwrite=overwrite)
        log.info("wrote %s", output)
        return output

    return for_each(sources, work)
