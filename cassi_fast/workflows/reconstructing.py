"""``cassi-fast reconstruct``."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cassi_fast import plots
from cassi_fast.io import Cube, find_frames, write_cube
from cassi_fast.io.geometry import likely_wavelengths
from cassi_fast.io.reading import Source, split_source
from cassi_fast.io.writing import check_outputs
from cassi_fast.plots.points import Point, check_points
from cassi_fast.reconstruction import Weights

from .batch import Sources, for_each, listed, log, name_of, output_paths
from .captures import Rig
from .methods import Method


def reconstruct_files(
    measurements: Sources,
    *,
    out: Source,
    format: str = "mat",
    method: str | None = None,
    weights: Weights | None = None,
    stages: int | None = None,
    network: str | None = None,
    model: dict[str, Any] | None = None,
    device: str | None = None,
    precision: str | None = None,
    check: bool = True,
    picture: bool = True,
    points: Sequence[Point] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[Path]:
    """Write the cube behind each measurement, with a picture beside it, and return the cubes' files.

    ``options`` are the fields of a `Rig`, such as ``mask`` or ``camera``, and the settings of a training-free method,
    such as ``iterations``. For a file with the weights of a network of your own, ``network`` is its ``module:Class``,
    and ``model`` has keywords that the file lacks.
    Whatever the method, the camera is checked against the frames and corrected, unless ``check`` is false.
    """
    rig = Rig.taken_from(options)
    sources = listed(measurements, lambda source: find_frames(source, but=rig.files))
    outputs = output_paths(sources, out, format)
    pictures = [_picture_path(output, source) for output, source in zip(outputs, sources, strict=True) if picture]
    options["check"] = "once" if check else False
    solve = Method(weights, stages, network, model, method=method, device=device, precision=precision, **options)
    check_outputs(outputs + pictures, [*sources, *rig.files, solve.weights_file], overwrite)
    captures = rig.captures(solve.geometry)

    def work(index: int) -> Path:
        frame, valid, camera = captures.read(sources[index])
        check_points([] if points is None else points, camera.scene_shape)
        reconstructor = solve(camera)
        start = time.perf_counter()
        cube = Cube(reconstructor(frame, valid=valid), camera.wavelengths)
        seconds = time.perf_counter() - start
        (report,) = reconstructor.reports
        if check:
            log.info("check: %s", report.finding or "the frame and the mask show too little to check the camera")
        if picture:
            shown = likely_wavelengths(camera)
            assumed = "" if shown == camera.wavelengths else ", wavelengths assumed"
            title = f"{name_of(sources[index])}, {report.method}, residual {report.misfit:.1%}{assumed}"
            sheet = plots.sheet(
                cube.data, shown, measurement=frame, residual=report.residual, points=points, title=title
            )
        write_cube(outputs[index], cube, overwrite=overwrite)
        if picture:
            plots.save(sheet, pictures[index], overwrite=overwrite)
        written = f"{outputs[index]} and {pictures[index]}" if picture else outputs[index]
        log.info("wrote %s (reconstructed in %.2f s, residual %.1f%%)", written, seconds, 100 * report.misfit)
        return outputs[index]

    return for_each(sources, work)


def _picture_path(output: Path, source: Path) -> Path:
    """NAME.png, unless that is the measurement itself."""
    path = output.with_suffix(".png")
    is_source = str(path.resolve()).lower() == str(split_source(source)[0].resolve()).lower()
    return path.with_name(f"{path.stem}_sheet.png") if is_source else path
