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
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.dispersion import Axis
from cassi_fast.plots.points import Point
from cassi_fast.reconstruction import Weights

from .batch import BatchError, Sources, listed, log, name_of, partners
from .blind_scores import blind_judges
from .captures import Captures
from .comparing import comparable, residual
from .methods import Method
from .running import Batch, Item, team
from .score_table import Scores
from .simulating import SceneCameras
from .views import Views, as_list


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
    mask: Sources | None = None,
    camera: Source | None = None,
    response: Sources | None = None,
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
    divide: bool = False,
) -> Scores:
    """Score reconstructions against their ``truth``, their ``measurement``, or with ``iqa`` on their own.

    Given only a ``mask``, or a ``TSA_simu_data`` folder, the cubes are scenes instead: each is measured, reconstructed
    with ``method`` or ``weights``, and scored. ``out`` is a ``.csv`` or ``.json`` file, and ``pictures`` a folder.
    A list of masks measures several shots, and a ``response`` a side image too.
    ``camera``, ``network``, ``model`` and ``divide`` are as for `reconstruct_files`.
    """
    settings = locals() | {"cubes": None, "device": None, "overwrite": None}
    given, masks, responses = listed(cubes, lambda source: [Path(source)]), as_list(mask), as_list(response)
    protocol = len(given) == 1 and (given[0] / "Truth").is_dir() and truth is None and measurement is None
    if protocol:
        given, masks = [given[0] / "Truth"], masks or ([] if camera else [given[0] / "mask_3d_shift.mat"])
    views = Views.of(camera, masks, responses, step=step, offsets=offsets, axis=axis, mask_crop=mask_crop)
    rig = views.shots[0] if views.shots else None
    simulating = rig is not None and truth is None and measurement is None
    if measurement is not None and rig is None:
        raise ValueError("expected --mask to go with --measurement")
    if not simulating and (method or network or weights is not None):
        raise ValueError("--method and --weights reconstruct scenes: expected --mask, and no --truth or --measurement")
    if not simulating and (len(masks) > 1 or responses):
        raise ValueError("several masks and --response measure scenes: expected no --truth or --measurement")
    if not (simulating or truth or measurement or iqa):
        raise ValueError("expected --truth, --measurement with --mask, --iqa, or scenes to measure through a --mask")
    variant = variant or ("benchmark" if protocol else "standard")

    sources = listed(given, lambda source: find_cubes(source, but=[*masks, *responses, *as_list(measurement)]))
    names = _unique_names(sources)
    truths = partners(sources, truth, find_cubes, "truth") if truth else []
    frames = partners(sources, measurement, find_frames, "measurement") if measurement else []
    sheets = [[Path(pictures, f"{name}.png")] if pictures else [] for name in names]
    if out is not None:
        check_suffix(Path(out), (".csv", ".json"))
    items = [
        Item(source, [source, *truths[index : index + 1], *frames[index : index + 1]], sheets[index])
        for index, source in enumerate(sources)
    ]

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

    def read_scene(index: int) -> Cube:
        scene = read_truth(sources[index], solve.geometry.bands if solve.geometry else None).normalised(peak)
        return scene if resample is None else scene.resampled(resample)

    def simulated(scene: Cube) -> _Case:
        first, *others = cameras(scene)
        assert isinstance(first, CASSI)
        ys: list[torch.Tensor] = [camera(torch.from_numpy(scene.data)) for camera in (first, *others)]
        frame = ys[0]
        if others:
            cube = solve([first, *others])(ys)
        else:
            cube = solve(first).as_published(frame) if protocol else solve(first)(frame)
        return _Case(Cube(cube.numpy(), likely_wavelengths(first)), scene.data, frame.numpy())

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

    def read(index: int) -> Cube | _Case:
        return read_scene(index) if simulating else stored(index)

    def work(index: int, given: Cube | _Case) -> tuple[_Case, dict[str, float]]:
        case = simulated(given) if isinstance(given, Cube) else given
        cube, scores = case.estimate, {}
        if case.truth is not None:
            scores = metrics.scores(cube.data, case.truth, variant=variant, band_axis=0)
            scores["RMSE"] *= peak or 1
        if case.residual is not None:
            scores["residual"] = case.residual
        scores |= {name: judge(cube) for name, judge in judges.items()}
        return case, {name: float(value) for name, value in scores.items()}

    def write(index: int, scored: tuple[_Case, dict[str, float]], overwrite: bool) -> tuple[str, dict[str, float]]:
        case, scores = scored
        for path in sheets[index]:
            beside: dict[str, Any] = {"measurement": case.frame, "truth": case.truth, "points": points}
            sheet = plots.sheet(case.estimate.data, case.estimate.wavelengths, **beside, title=names[index])
            plots.save(sheet, path, overwrite=overwrite)
        return names[index], scores

    def collected(results: list[tuple[str, dict[str, float]]]) -> Scores:
        scores = Scores(dict(results), variant)
        if out is not None and not processes.rank:
            with atomic_write(out, overwrite=overwrite) as file:
                file.write_text(scores.csv() if file.suffix.lower() == ".csv" else scores.json(), encoding="utf-8")
        return scores

    with team(device, divide) as processes:
        # The frames that it reconstructs come from the very cameras that it is given.
        solve = Method(
            weights, stages, network, model, method=method, device=processes.device, precision=precision, check=False
        )
        lists = [offsets, wavelengths, resample, *(model or {}).values()]
        shared = [
            *masks,
            *responses,
            camera,
            *(find_frames(dark) if dark else []),
            bad_pixels,
            solve.weights_file,
            *lists,
        ]
        further = [Path(out)] if out else []
        batch = Batch(items, processes, settings=settings, shared=shared, overwrite=overwrite, further=further)
        judges = blind_judges(processes.device) if iqa else {}
        cameras = SceneCameras(views, mask_crop, Geometry(None, step, offsets, axis), solve.geometry)
        try:
            return collected(batch.run(read, work, write, tuple))
        except BatchError as error:
            error.results = [collected(error.results)] if error.results else []
            raise


def _unique_names(sources: Sequence[Path]) -> list[str]:
    names = [name_of(source) for source in sources]
    if len(set(names)) < len(names):
        names = ["_".join(source.resolve().parts[-2:]) for source in sources]
    if len(set(names)) < len(names):
        raise ValueError(f"expected inputs with different names, got {max(names, key=names.count)} more than once")
    return [name.encode(errors="backslashreplace").decode() for name in names]  # a file's need not be UTF-8
