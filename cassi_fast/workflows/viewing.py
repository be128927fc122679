"""``cassi-fast view``."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cassi_fast.io import Cube, read_cube
from cassi_fast.io.atomic import check_suffix
from cassi_fast.io.cube import Crop, in_nanometres
from cassi_fast.io.reading import CUBE_NAMES, ESTIMATE_NAMES, Source
from cassi_fast.io.stored import describe
from cassi_fast.io.writing import check_outputs
from cassi_fast.plots.page import Page, check_size, page
from cassi_fast.plots.points import Point
from cassi_fast.plots.rendering import as_array

from .batch import log, name_of
from .comparing import alike, gain_to_match

Viewed = Any  # a path, a `Cube`, or an array or tensor (L, H, W)


def view(
    cube: Viewed,
    second: Viewed = None,
    *,
    truth: Viewed = None,
    measurement: Source | None = None,
    residual: Any = None,
    wavelengths: Sequence[float] | None = None,
    resample: Sequence[float] | None = None,
    band_axis: int | None = None,
    crop: Crop | None = None,
    frame_crop: Crop | None = None,
    points: Sequence[Point] | None = None,
    out: Source | None = None,
    overwrite: bool = False,
    **rig: Any,
) -> Page:
    """A page for exploring ``cube``, beside a ``second`` one and the ``truth``, in a notebook or in the file ``out``.

    Each is a file, a `Cube`, or an array or tensor (L, H, W). The frame's ``residual`` is an array, or is worked out
    from a ``measurement`` file and the ``rig``: ``mask`` or ``camera``, and the rest as for `reconstruct_files`.
    """
    given = {"cube": cube} | {
        role: value for role, value in (("second", second), ("truth", truth)) if value is not None
    }
    rig = {name: value for name, value in rig.items() if value is not None}
    if measurement is None and rig:
        raise ValueError(f"expected --measurement to go with --{next(iter(rig)).replace('_', '-')}")
    if out is not None:
        check_suffix(Path(out), [".html"])
        check_outputs([Path(out)], filter(_is_file, [*given.values(), measurement, *rig.values()]), overwrite)

    first = _cube(cube, ESTIMATE_NAMES, band_axis, wavelengths=wavelengths)
    if measurement is not None:
        first, residual = _with_residual(first, Path(measurement), rig | {"crop": frame_crop})
    others = {
        role: _cube(value, CUBE_NAMES if role == "truth" else ESTIMATE_NAMES, band_axis, bands=len(first.data))
        for role, value in list(given.items())[1:]
    }
    # A cube that is smaller than another was made from the crop already.
    scene = max(each.data.shape[1:] for each in (first, *others.values()))

    def cropped(whole: Cube) -> Cube:
        return whole.cropped(crop) if whole.data.shape[1:] == scene else whole

    first = cropped(first)
    check_size((len(first.data if resample is None else resample), *first.data.shape[1:]), len(given))
    own_wavelengths, first = first.wavelengths, first if resample is None else first.resampled(resample)

    names = _names(given)
    shown, known = [(names["cube"], first.data)], first.wavelengths
    for role, other in others.items():
        if not other.wavelengths and len(other.data) == len(own_wavelengths or ()):
            other = replace(other, wavelengths=own_wavelengths)
        other = alike(first, cropped(other), role if role == "truth" else "second cube")
        shown.append(_in_units_of(first, other, names[role]))
        known = known or other.wavelengths
    if known is None:
        log.info("the wavelengths are unknown, so the colours are false (see --wavelengths)")
    result = page(shown, known, residual=residual, points=points)
    if out is not None:
        result.save(out, overwrite=overwrite)
        log.info("wrote %s (%.3g MB)", out, len(result.html) / 1e6)
    return result


def _is_file(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _cube(
    given: Viewed,
    names: Sequence[str],
    band_axis: int | None,
    wavelengths: Sequence[float] | None = None,
    bands: int | None = None,
) -> Cube:
    if _is_file(given):
        return read_cube(given, wavelengths=wavelengths, band_axis=band_axis, bands=bands, names=names)
    if not isinstance(given, Cube):
        values = as_array(given)
        values = values[0] if values.ndim == 4 and len(values) == 1 else values  # a batch of one
        given = Cube(np.moveaxis(values, band_axis, 0) if band_axis else values)
    return given if wavelengths is None else replace(given, wavelengths=in_nanometres(wavelengths))


def _names(given: dict[str, Viewed]) -> dict[str, str]:
    """The files' names, with their roles where those tell them apart."""
    files = {role: name_of(value) for role, value in given.items() if _is_file(value)}
    names = {role: files.get(role, role) for role in given}
    for role in list(files.keys() - {"cube"}):
        if names[role] == names["cube"] or (role == "truth" and "truth" not in names[role].lower()):
            names[role] += f" ({role})"
    return names


def _in_units_of(first: Cube, other: Cube, name: str) -> tuple[str, np.ndarray]:
    """Its values, under a name that shows any factor on them."""
    if (gain := gain_to_match(first, other)) == 1:
        return name, other.data
    name += f" × {gain:.5g}" if gain > 1 else f" ÷ {1 / gain:.5g}"
    log.info("showing %s, to match the first cube's units", name)
    return name, np.multiply(other.data, gain, dtype=np.float32)


def _with_residual(cube: Cube, measurement: Path, rig: dict[str, Any]) -> tuple[Cube, np.ndarray]:
    """The cube, with the camera's wavelengths if it has none, and the part of the frame that it leaves unexplained."""
    import torch  # which takes longer than all else here

    from .captures import Rig

    bands: dict[str, Any] = {} if "camera" in rig else {"bands": len(cube.data)}
    frame, valid, camera = Rig(**rig | bands).captures().read(measurement)
    if cube.data.shape != (shape := (camera.bands, *camera.scene_shape)):
        raise ValueError(f"expected a cube of {describe(shape)} for this frame, got {describe(cube.data.shape)}")
    missed = frame - camera(torch.from_numpy(cube.scaled().data)).numpy()
    for known in (valid, None if camera.blind is None else ~camera.blind.numpy()):
        missed = missed if known is None else missed * known
    return replace(cube, wavelengths=cube.wavelengths or camera.wavelengths), missed
