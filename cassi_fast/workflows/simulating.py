"""``cassi-fast simulate``."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cassi_fast.io import Cube, find_cubes, read_cube, read_mask, write_cube, write_frame
from cassi_fast.io.cube import Crop, cropped
from cassi_fast.io.geometry import Geometry, camera_for_scene, geometry_variables
from cassi_fast.io.reading import Source
from cassi_fast.io.stored import describe
from cassi_fast.io.writing import check_outputs
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.dispersion import Axis
from cassi_fast.physics.noise import add_noise
from cassi_fast.solvers.problem import Camera

from .batch import BatchError, Sources, for_each, listed, log, output_paths
from .converting import scaled
from .views import Views, as_list

TINY = 1e-30  # well within float32, whose sums of many bands must not overflow either


class SceneCameras:
    """The cameras of all the views, for each kind of scene. A mask is read, and its camera reported, once for each."""

    def __init__(self, views: Views, crop: Crop | None, asked: Geometry, known: Geometry | None = None) -> None:
        self._views, self._crop, self._asked, self._known = views, crop, asked, known
        self._cameras: dict[object, list[Camera]] = {}

    def __call__(self, cube: Cube) -> list[Camera]:
        key = cube.data.shape, cube.wavelengths
        if key not in self._cameras:
            shots = [self._shot(mask, cube) for mask in self._views.shots]
            sides = self._views.side_cameras(shots[0].replaced(wavelengths=shots[0].wavelengths or cube.wavelengths))
            self._cameras[key] = [*shots, *sides]
        return self._cameras[key]

    def _shot(self, source: Source | CASSI, cube: Cube) -> CASSI:
        if isinstance(source, CASSI):
            return _fitting(source.replaced(sensor=None), cube)  # its frames are not raw
        mask = cropped(read_mask(source, bands=len(cube.data)), self._crop)
        asked = replace(self._asked, wavelengths=cube.wavelengths)
        camera, conclusion = camera_for_scene(mask, cube.data.shape, asked, self._known)
        log.info("camera: %s", conclusion)
        return camera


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
    mask: Sources | None = None,
    camera: Source | None = None,
    response: Sources | None = None,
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
    A list of masks gives a frame through each, and a ``response`` a side camera's image.
    """
    masks, responses = as_list(mask), as_list(response)
    views = Views.of(camera, masks, responses, step=step, offsets=offsets, axis=axis, mask_crop=mask_crop)
    if not views.shots:
        raise ValueError("expected --mask or --camera, got neither")
    sources = listed(cubes, lambda source: find_cubes(source, but=[*masks, *responses]))
    outputs = [_paths_of_views(path, path != Path(out), views) for path in output_paths(sources, out, format)]
    inputs = [*sources, *masks, *responses, camera, offsets, wavelengths, resample]
    check_outputs([path for paths in outputs for path in paths], inputs, overwrite)
    cameras = SceneCameras(views, mask_crop, Geometry(step=step, offsets=offsets, axis=axis))

    def work(index: int) -> list[Path]:
        source = sources[index]
        stored = read_cube(source, wavelengths=wavelengths, band_axis=band_axis).cropped(crop)
        with np.errstate(all="ignore"):
            cube = scaled(source, stored, peak, resample)
        if peak and stored.data.any() and not TINY < np.abs(cube.data).max() < 1 / TINY:
            raise ValueError(f"expected a --peak near the cube's largest value {stored.data.max():g}, got {peak:g}")
        noise: dict[str, Any] = {"photons": photons, "read_noise": read_noise, "bits": bits}
        generator, images = torch.Generator().manual_seed(seed + index), []
        for camera in cameras(cube):
            clean = camera(torch.from_numpy(cube.data))
            images.append(add_noise(clean, **noise, full_scale=clean.max().clamp_min(TINY), generator=generator))
            if not images[-1].isfinite().all():
                raise ValueError(
                    "expected a frame within the range of float32, got one beyond it; see the noise options"
                )
        for camera, image, path in zip(cameras(cube), images, outputs[index], strict=True):
            if isinstance(camera, CASSI):
                variables = geometry_variables(camera, cube.wavelengths)
                write_frame(path, image.numpy(), variables=variables, overwrite=overwrite)
            else:
                write_cube(path, Cube(image.numpy()), overwrite=overwrite)
            log.info("wrote %s", path)
        return outputs[index]

    try:
        return [path for paths in for_each(sources, work) for path in paths]
    except BatchError as error:
        error.results = [path for paths in error.results for path in paths]
        raise


def _paths_of_views(path: Path, in_folder: bool, views: Views) -> list[Path]:
    """A lone shot has the ``path`` itself. The others have "shot2" or "side" as a folder, or at the end of the name."""
    shots, sides = len(views.shots), len(views.sides)
    tags = [f"shot{number + 1}" if shots > 1 else "" for number in range(shots)]
    tags += [f"side{number + 1}" if sides > 1 else "side" for number in range(sides)]
    if in_folder:
        return [path.parent / tag / path.name for tag in tags]
    return [path.with_stem(f"{path.stem}_{tag}") if tag else path for tag in tags]
