"""``cassi-fast reconstruct``."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cassi_fast import plots
from cassi_fast.io import Cube, find_frames, write_cube
from cassi_fast.io.geometry import likely_wavelengths
from cassi_fast.io.reading import Source, split_source
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.side_camera import SideCamera
from cassi_fast.plots.points import Point, check_points
from cassi_fast.reconstruction import Report, Weights

from .batch import Fatal, Sources, log, named_outputs
from .captures import Rig
from .methods import Method
from .running import Batch, Item, team
from .takes import Take, takes_in
from .views import Views, as_list


@dataclass(frozen=True)
class _Result:
    cube: Cube
    frame: np.ndarray
    camera: CASSI
    report: Report
    seconds: float


def reconstruct_files(
    measurements: Sources,
    *,
    out: Source,
    format: str = "mat",
    mask: Sources | None = None,
    side: Sources | None = None,
    response: Sources | None = None,
    temporal: bool = False,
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
    divide: bool = False,
    **options: Any,
) -> list[Path]:
    """Write the cube behind each measurement or frame of a stack, with a picture, and return the cubes' files.

    ``options`` are the fields of a `Rig`, such as ``camera``, and the settings of a training-free method, such as
    ``iterations``. For a file with the weights of a network of your own, ``network`` is its ``module:Class``, and
    ``model`` has keywords that the file lacks.
    Whatever the method, the camera is checked against the frames and corrected, unless ``check`` is false.
    With a list of masks, the ``measurements`` are the shots through them. ``side`` are a side camera's images.
    With ``divide``, the processes of ``torchrun`` share the work, and all of them have to make this call.
    """
    settings = locals() | {"measurements": None, "device": None, "overwrite": None, "options": dict(options)}
    masks, sides, responses, rig = as_list(mask), as_list(side), as_list(response), Rig.taken_from(options)
    views = Views.of(rig.camera, masks, responses, **rig.described)
    if not views.shots:
        raise ValueError("expected --mask or --camera, got neither")
    if views.sides and len(views.sides) != len(sides):
        raise ValueError(f"expected one --side for each of {len(views.sides)} side camera(s), got {len(sides)}")
    options |= {"method": method, "precision": precision, "check": "once" if check else False}
    files = [*masks, *responses, *rig.files]

    with team(device, divide) as processes:
        solve = Method(
            weights, stages, network, model, device=processes.device, sequence=True, temporal=temporal, **options
        )
        captures = [rig.captures(solve.geometry, shot) for shot in views.shots]
        takes = takes_in(as_list(measurements), sides, captures, but=files)
        cubes = named_outputs([take.name for take in takes], out, format)
        sheets = [
            [_picture_path(*pair)] if picture and not pair[1].index else [] for pair in zip(cubes, takes, strict=True)
        ]
        items = [
            Item(take.label, take.sources, [cube, *sheet])
            for take, cube, sheet in zip(takes, cubes, sheets, strict=True)
        ]
        darks = find_frames(rig.dark) if rig.dark else []
        shared = [*files, *darks, solve.weights_file, rig.offsets, rig.wavelengths, *(model or {}).values()]
        batch = Batch(items, processes, settings=settings, shared=shared, overwrite=overwrite)

        @functools.cache
        def side_cameras(first: CASSI) -> list[SideCamera]:
            try:
                return views.side_cameras(first) or [SideCamera() for _ in sides]
            except (ValueError, OSError) as error:
                raise Fatal(error) from error

        def work(index: int, read: tuple[list[np.ndarray], list[np.ndarray | None], list[CASSI]]) -> _Result:
            images, valids, (first, *others) = read
            check_points([] if points is None else points, first.scene_shape)
            is_alone = len(images) == 1
            reconstructor = solve(first if is_alone else [first, *others, *side_cameras(first)])
            # Single frames, one after the other, are a recording only if each is to build on the last.
            continues = takes[index].index > 0 or (temporal and takes[index].count == takes[index - 1].count == 1)
            if not continues:
                reconstructor.restart()
            start = time.perf_counter()
            cube = reconstructor(images[0], valid=valids[0]) if is_alone else reconstructor(images, valid=valids)
            seconds, (report,) = time.perf_counter() - start, reconstructor.reports
            if not (continues and index):
                _log_findings(report, check)
            return _Result(Cube(cube, first.wavelengths), images[0], first, report, seconds)

        def write(index: int, result: _Result, overwrite: bool) -> Path:
            drawn = {path: _sheet(takes[index].name, result, points) for path in sheets[index]}
            write_cube(cubes[index], result.cube, overwrite=overwrite)
            for path, sheet in drawn.items():
                plots.save(sheet, path, overwrite=overwrite)
            written, misfit = " and ".join(map(str, items[index].outputs)), 100 * result.report.misfit
            log.info("wrote %s (reconstructed in %.2f s, residual %.1f%%)", written, result.seconds, misfit)
            return cubes[index]

        return batch.run(lambda index: takes[index].read(captures), work, write, Path)


def _log_findings(report: Report, check: bool) -> None:
    if check:
        log.info("check: %s", report.finding or "the frame and the mask show too little to check the camera")
    for number, other in enumerate(report.others, 2):
        checked = f"; check: {other.finding}" if other.finding else ""
        log.info("view %d: %s; residual %.1f%%%s", number, other.alignment, 100 * other.misfit, checked)


def _sheet(name: str, result: _Result, points: Sequence[Point] | None) -> Any:
    shown, report = likely_wavelengths(result.camera), result.report
    assumed = "" if shown == result.camera.wavelengths else ", wavelengths assumed"
    title = f"{name}, {report.method}, residual {report.misfit:.1%}{assumed}"
    beside = {"measurement": result.frame, "residual": report.residual}
    return plots.sheet(result.cube.data, shown, **beside, points=points, title=title)


def _picture_path(output: Path, take: Take) -> Path:
    """NAME.png, unless that is a measurement itself."""
    path = output.with_suffix(".png")
    sources = {str(split_source(source)[0].resolve()).lower() for source in take.sources}
    return path.with_name(f"{path.stem}_sheet.png") if str(path.resolve()).lower() in sources else path
