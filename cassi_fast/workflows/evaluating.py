"""``cassi-fast evaluate``."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cassi_fast import metrics, plots
from cassi_fast.io import Cube, atomic_write, find_cubes, find_frames, read_cube
from cassi_fast.io.atomic import check_suffix
from cassi_fast.io.cube import Crop
from cassi_fast.io.geometry import Geometry, likely_wavelengths
from cassi_fast.io.reading import ESTIMATE_NAMES, Source
from cassi_fast.io.writing import check_outputs
from cassi_fast.physics.dispersion import Axis
from cassi_fast.plots.points import Point
from cassi_fast.reconstruction import Weights

from .batch import BatchError, Sources, for_each, listed, log, name_of, partners
from .blind_scores import blind_judges
from .captures import Captures, camera_from
from .comparing import comparable, residual
from .methods import Method
from .score_table import Scores
from .simulating import SceneCameras


@dataclass
class _Case:
    """A reconstruction and what there is to judge it by, in units where the truth's peak is 1."""

    estimate: Cube
    truth: np.ndarray | None = None
    frame: np.ndarray | None = None
    residual: float | None = None


def evaluate(
    cubes: Sources,
    *,
    truth: Source | None = None,
    measurement: Source | None = None,
    mask: Source | None = None,
    camera: Source | None = None,
    peak: float | None = None,
    variant: metrics.Variant | None = None,
    iqa: bool = False,
    method: str | None = None,
    weights: Weights | None = None,
    stages: int | None = None,
    network: str | None = None,
    model: dict[str, Any] | None = None,
    device: str | None = None,
    precision: str | None = None,
    step: float | None = None,
    offsets: Sequence[float] | None = None,
    axis: Axis | None = None,
    wavelengths: Sequence[float] | None = None,
    resample: Sequence[float] | None = None,
    band_axis: int | None = None,
    dark: Source | None = None,
    bad_pixels: Source | None = None,
    crop: Crop | None = None,
    frame_crop: Crop | None = None,
    mask_crop: Crop | None = None,
    out: Source | None = None,
    pictures: Source | None = None,
    points: Sequence[Point] | None = None,
    overwrite: bool = False,
) -> Scores:
    """Score reconstructions against their ``truth``, their ``measurement``, or with ``iqa`` on their own.

    Given only a ``mask``, or a ``TSA_simu_data`` folder, the cubes are scenes instead: each is measured, reconstructed
    with ``method`` or ``weights``, and scored. ``out`` is a ``.csv`` or ``.json`` file, and ``pictures`` a folder.
    ``camera``, ``network`` and ``model`` are as for `reconstruct_files`.
    """
    given = listed(cubes, lambda source: [Path(source)])
    protocol = len(given) == 1 and (given[0] / "Truth").is_dir() and truth is None and measurement is None
    if protocol:
        given, mask = [given[0] / "Truth"], mask or (None if camera else given[0] / "mask_3d_shift.mat")
    rig = camera_from(camera, mask, step=step, offsets=offsets, axis=axis, mask_crop=mask_crop) or mask
    simulating = rig is not None and truth is None and measurement is None
    if measurement is not None and rig is None:
        raise ValueError("expected --mask to go with --measurement")
    if not simulating and (method or network or weights is not None):
        raise ValueError("--method and --weights reconstruct scenes: expected --mask, and no --truth or --measurement")
    if not (simulating or truth or measurement or iqa):
        raise ValueError("expected --truth, --measurement with --mask, --iqa, or scenes to measure through a --mask")
    variant = variant or ("benchmark" if protocol else "standard")

    sources = listed(given, lambda source: find_cubes(source, but=[file for file in (mask, measurement) if file]))
    names = _unique_names(sources)
    truths = partners(sources, truth, find_cubes, "truth") if truth else []
    frames = partners(sources, measurement, find_frames, "measurement") if measurement else []
    # The frames that it reconstructs come from the very camera that it is given.
    solve = Method(weights, stages, network, model, method=method, device=device, precision=precision, check=False)
    sheets = [Path(pictures, f"{name}.png") for name in names] if pictures else []
    if out is not None:
        check_suffix(Path(out), (".csv", ".json"))
    inputs = [*sources, *truths, *frames, mask, camera, dark, bad_pixels, solve.weights_file]
    check_outputs(sheets + ([Path(out)] if out else []), inputs, overwrite)
    judges = blind_judges(device) if iqa else {}
    cameras = SceneCameras(rig, mask_crop, Geometry(None, step, offsets, axis), solve.geometry) if rig else None

    def read_truth(source: Path, bands: int | None = None) -> Cube:
        cube = read_cube(source, wavelengths=wavelengths, band_axis=band_axis, bands=bands)
        if cube.full_scale and peak is None:
            log.info("%s: the peak is %g (see --peak)", name_of(source), cube.full_scale)
        return cube.cropped(crop)

    @functools.cache
    def captures(bands: int, wavelengths: tuple[float, ...] | None) -> Captures:
        assert rig is not None
        asked = Geometry(bands, step, offsets, axis, wavelengths)
        return Captures(rig, asked, dark=dark, bad_pixels=bad_pixels, crop=frame_crop, mask_crop=mask_crop)

    def simulated(index: int) -> _Case:
        assert cameras is not None
        scene = read_truth(sources[index], solve.geometry.bands if solve.geometry else None).normalised(peak)
        scene = scene if resample is None else scene.resampled(resample)
        camera = cameras(scene)
        frame = camera(torch.from_numpy(scene.data))
        cube = solve(camera).as_published(frame) if protocol else solve(camera)(frame)
        return _Case(Cube(cube.numpy(), likely_wavelengths(camera)), scene.data, frame.numpy())

    def stored(index: int) -> _Case:
        own_wavelengths = resample if truths else wavelengths
        cube = read_cube(sources[index], wavelengths=own_wavelengths, band_axis=band_axis, names=ESTIMATE_NAMES)
        if truths:
            case = _Case(*comparable(cube, read_truth(truths[index], len(cube.data)), peak))
        else:
            case = _Case(cube.scaled())
        if frames:
            case.frame, valid, camera = captures(len(cube.data), cube.wavelengths).read(frames[index])
            if camera.blind is not None:
                valid = ~camera.blind.numpy() & (True if valid is None else valid)
            case.residual = residual(camera(torch.from_numpy(cube.scaled().data)).numpy(), case.frame, valid)
        return case

    def work(index: int) -> tuple[str, dict[str, float]]:
        case = simulated(index) if simulating else stored(index)
        cube, scores = case.estimate, {}
        if case.truth is not None:
            scores = metrics.scores(cube.data, case.truth, variant=variant, band_axis=0)
            scores["RMSE"] *= peak or 1
        if case.residual is not None:
            scores["residual"] = case.residual
        scores |= {name: judge(cube) for name, judge in judges.items()}
        if sheets:
            sheet = plots.sheet(
                cube.data, cube.wavelengths, measurement=case.frame, truth=case.truth, points=points, title=names[index]
            )
            plots.save(sheet, sheets[index], overwrite=overwrite)
        return names[index], {name: float(value) for name, value in scores.items()}

    def collected(results: list[tuple[str, dict[str, float]]]) -> Scores:
        scores = Scores(dict(results), variant)
        if out is not None:
            with atomic_write(out, overwrite=overwrite) as file:
                file.write_text(scores.csv() if file.suffix.lower() == ".csv" else scores.json(), encoding="utf-8")
        return scores

    try:
        return collected(for_each(sources, work))
    except BatchError as error:
        error.results = [collected(error.results)] if error.results else []
        raise


def _unique_names(sources: Sequence[Path]) -> list[str]:
    names = [name_of(source) for source in sources]
    if len(set(names)) < len(names):
        names = ["_".join(source.resolve().parts[-2:]) for source in sources]
    if len(set(names)) < len(names):
        raise ValueError(f"expected inputs with different names, got {max(names, key=names.count)} more than once")
    return names
