"""``cassi-fast calibrate``."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cassi_fast import plots
from cassi_fast.calibration.correction import without_optics
from cassi_fast.calibration.pooling import MOST_FRAMES
from cassi_fast.io import find_frames, read_frame
from cassi_fast.io.atomic import check_suffix
from cassi_fast.io.cameras import SUFFIX, read_camera, write_camera
from cassi_fast.io.cube import cropped
from cassi_fast.io.geometry import Geometry, likely_wavelengths, recorded_geometry
from cassi_fast.io.lists import read_table
from cassi_fast.io.reading import Source
from cassi_fast.io.writing import check_outputs
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.sensor import Sensor
from cassi_fast.plots.fit import FitSheet
from cassi_fast.reconstruction import Reconstructor
from cassi_fast.reconstruction.calibrating import Calibration, calibration

from .batch import Sources, listed, log, name_of
from .captures import Rig
from .raw import RawFrames, read_stack

Lines = Sources | Mapping[float, Source]
NUMBER = r"\d+(?:\.\d+)?"


def calibrate_files(
    frames: Sources | None = None,
    *,
    out: Source,
    lasers: Lines | None = None,
    filters: Lines | None = None,
    white: Source | None = None,
    lamp: Source | None = None,
    optics: bool = True,
    picture: bool = True,
    overwrite: bool = False,
    **options: Any,
) -> Path:
    """Write the camera that the files show, as `cassi_fast.calibrate` finds it, and a picture of the fit.

    ``options`` are the fields of a `Rig`. ``lasers`` and ``filters`` map wavelengths to files or folders, or list those
    as "532=FILE" or by names such as "532nm.tif".
    """
    rig, path, kinds = Rig(**options), Path(out), [_by_wavelength(lines) for lines in (lasers, filters)]
    others = [
        *rig.files,
        *filter(None, (white, lamp)),
        *(file for kind in kinds for files in kind.values() for file in files),
    ]
    sources = listed(frames, lambda source: find_frames(source, but=others)) if frames else []
    check_suffix(path, [SUFFIX])
    check_outputs([path, path.with_suffix(".png")] if picture else [path], [*sources, *others], overwrite)

    sources = sources[:: max(1, -(-len(sources) // MOST_FRAMES))]
    scenes = _stacked([read_frame(source, finite=False)[None] for source in sources], sources) if sources else None
    whites = None if white is None else read_stack(white, ("white",))
    lines = [{nm: _stacked([*map(read_stack, files)], files) for nm, files in kind.items()} for kind in kinds]
    if stacks := [*lines[0].values(), *lines[1].values()]:
        camera, sensor, asked = *_around_lines(rig, stacks[0].shape[1:]), rig.geometry
    else:
        camera, sensor, asked = _given(rig, sources, whites), None, Geometry()
    found = calibration(
        scenes, camera, None, lines[0], lines[1], sensor, whites, read_table(lamp) if lamp else None, asked
    )
    for finding in found.findings():
        log.info("found: %s", finding)
    if picture:
        sheet = _sheet(found, path, None if scenes is None else (name_of(sources[0]), scenes[0]))
        plots.save(sheet.figure(), path.with_suffix(".png"), overwrite=overwrite)
    write_camera(path, found.camera if optics else without_optics(found.camera), overwrite=overwrite)
    log.info("wrote %s", f"{path} and {path.with_suffix('.png')}" if picture else path)
    return path


def _by_wavelength(lines: Lines | None) -> dict[float, list[Path]]:
    if not lines or isinstance(lines, Mapping):
        return {nm: [Path(source)] for nm, source in (lines or {}).items()}  # type: ignore[union-attr]
    found = defaultdict(list)
    for source in listed(lines, lambda source: [Path(source)]):
        if not source.exists() and (named := re.fullmatch(rf"({NUMBER})(?:nm)?=(.+)", os.fspath(source))):
            found[float(named[1])].append(Path(named[2]))
            continue
        for file in [source] if _named(source) else find_frames(source):
            if (wavelength := _named(file)) is None:
                raise ValueError(f"{file}: expected a wavelength in its name, as in 532nm.tif, or 532=FILE, got none")
            found[wavelength].append(file)
    return found


def _named(path: Path) -> float | None:
    """A number in a name may be a counter or a date, unless it has its unit."""
    numbers = re.findall(rf"(?<![\d.,])({NUMBER})[ _-]?nm(?![a-z])", path.name, re.IGNORECASE)
    return float(numbers[0]) if len(numbers) == 1 else None


def _stacked(stacks: Sequence[np.ndarray], files: Sequence[Path]) -> np.ndarray:
    for stack, file in zip(stacks, files, strict=True):
        if stack.shape[1:] != stacks[0].shape[1:]:
            raise ValueError(
                f"{file}: expected a frame of {stacks[0].shape[1:]} like the others, got {stack.shape[1:]}"
            )
    return np.concatenate(stacks)


def _around_lines(rig: Rig, shape: tuple[int, ...]) -> tuple[CASSI | None, Sensor | None]:
    """The camera whose bands are to be kept, and the sensor. A crop only says where to look."""
    if rig.mask is not None:
        log.warning("the lines show the mask as it really is, so %s is not used", rig.mask)
    camera = None if rig.camera is None else read_camera(rig.camera)
    stored = camera.sensor if camera and camera.sensor and camera.sensor.shape == shape else None
    sensor = RawFrames(rig.dark, rig.bad_pixels, rig.crop).sensor((shape[0], shape[1]), stored)
    if sensor and rig.crop:
        inside = np.zeros(shape, bool)
        cropped(inside, rig.crop)[:] = True
        sensor = replace(sensor, bad=torch.from_numpy(~inside) | (False if sensor.bad is None else sensor.bad))
    return camera, sensor


def _given(rig: Rig, sources: Sequence[Path], whites: np.ndarray | None) -> CASSI:
    """The camera that the options describe, with the sensor of the rig's frames."""
    if rig.mask is None and rig.camera is None:
        raise ValueError("expected --mask, --camera, --lasers or --filters, got none")
    captures = rig.captures()
    if sources:
        camera = captures.prepared(read_frame(sources[0], finite=False), sources[0], recorded_geometry(sources[0]))[2]
    elif whites is not None:
        camera = captures.prepared(whites[0], "the white frame")[2]
    elif rig.dark is not None:
        camera = captures.prepared(np.nan_to_num(read_stack(rig.dark, ("dark",))[0]), rig.dark)[2]
    elif rig.camera is not None:
        return read_camera(rig.camera)
    else:
        raise ValueError("expected a frame of the rig, from which to tell its size, or --camera, got neither")
    return camera.replaced(sensor=captures.sensor)


def _sheet(found: Calibration, path: Path, scene: tuple[str, np.ndarray] | None) -> FitSheet:
    camera, sheet = found.camera, FitSheet(path.name, found.findings())
    sheet.mask(camera.window_mask()[0].mean(0))
    if bench := found.bench:
        sheet.frame(bench.light, f"{bench.wavelengths[len(bench.wavelengths) // 2]:g} nm, and the detector", camera)
        sheet.residual(bench.residual, "Its residual")
        sheet.dispersion(camera, bench.wavelengths, bench.offsets, bench.misfits)
    if camera.sensor and camera.sensor.dark is not None:
        sheet.dark(camera.sensor.dark, camera.sensor.bad)
    if camera.optics.response:
        sheet.response(camera)
    if found.white:
        sheet.residual(found.white.residual, f"Residual of the white frame, {found.white.misfit:.1%}")
    if scene:
        reconstructor = Reconstructor(camera, check=True)
        cube, (report,) = reconstructor(scene[1]), reconstructor.reports
        sheet.cube(cube, likely_wavelengths(camera), scene[0])
        sheet.residual(report.residual, f"Its residual, {report.misfit:.1%}")
    return sheet
