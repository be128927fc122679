"""Calibration's accuracy and cost: ``python -m benchmarks.calibration PART PATH… [METHOD]``.

``raw SCENES``: a camera from a simulated rig's raw frames, against its true one, on the middle of CAVE scenes.
``cost SCENES MASK``: what the check adds to a frame whose camera is right.
``captures FOLDER``: how well a camera from each of TSA-Net's captures predicts the left-out pixels of all three.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import cassi_fast as cf
from benchmarks.rig import middles
from cassi_fast.calibration import check_camera, without_bad_pixels
from tests.calibration.judging import corners, psnr, true_camera
from tests.calibration.raw_rig import RawRig, Scene

LARGEST_LOSS, LARGEST_COST, LEAST_GAIN = 2.0, 0.25, 0.25  # the targets of the three parts


def timed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - start


def raw(folder: str, method: str | None = None) -> None:
    rig = RawRig(field=(256, 256), sensor=(300, 370), corner=(17.4, 81.7), extent=-54)
    lasers, darks, white = {nm: rig.line(nm) for nm in (473, 532, 594, 635)}, rig.darks(), rig.white()
    found, seconds = timed(cf.calibrate, lasers=lasers, dark=darks, white=white)
    print(f"{found} in {seconds:.1f} s; blur {found.optics.blur}, tilt {found.optics.tilt:.2f}°")
    print(f"its bands are misplaced by up to {np.ptp(corners(rig, found), axis=0).max():.2f} pixels")
    truth, unfolded = true_camera(rig, found.wavelengths), cf.calibrate(camera=found, dark=darks, optics=False)
    cameras, scores = {"true": truth, "calibrated": found, "with optics=False": unfolded}, []
    for cube in middles(folder, rig.field):
        frame = rig.capture(scene := Scene(cube, cf.io.BENCHMARK_WAVELENGTHS))
        cubes = [cf.reconstruct(frame, camera, method=method, check=camera is found) for camera in cameras.values()]
        scores.append(
            [psnr(cube, rig, camera, scene) for cube, camera in zip(cubes, (truth, found, found), strict=True)]
        )
    for name, row in zip(cameras, np.transpose(scores), strict=True):
        print(f"{name:20}{row.mean():6.1f} dB   {row.round(1)}")
    print(f"largest loss {max(true - own for true, own, _ in scores):.1f} dB (target {LARGEST_LOSS})")


def cost(folder: str, mask_file: str, method: str | None = None) -> None:
    for size in (128, 256):
        camera = cf.CASSI(cf.io.read_mask(mask_file)[:size, :size])
        times: list[list[float]] = []
        reconstructor = cf.Reconstructor(camera, method=method, check=False)
        for scene in middles(folder, camera.scene_shape):
            y = camera(torch.from_numpy(scene))
            valid = torch.ones_like(y, dtype=torch.bool)
            if not times:
                reconstructor(y), check_camera(y, valid, camera)
            steps = (check_camera, y, valid, camera), (without_bad_pixels, y[None], valid[None], camera)
            times.append([timed(*step)[1] for step in (*steps, (reconstructor, y))])
        (check, bad, whole), worst = 1e3 * np.mean(times, 0), 1e3 * np.max(times, 0)[0]
        print(
            f"{size} × {size}: {whole:.0f} ms, of which {bad:.1f} for bad pixels. The check adds {check:.0f} ms "
            f"(at worst {worst:.0f}), or {check / whole:.0%} (target {LARGEST_COST:.0%})"
        )


def captures(folder: str) -> None:
    mask = cf.io.read_mask(Path(folder, "mask660.mat"))
    given = cf.CASSI(mask / mask.max())
    frames = [torch.from_numpy(cf.io.read_frame(Path(folder, f"scene{number}.mat"))) for number in (1, 2, 3)]
    hidden = torch.rand(given.detector_shape, generator=torch.Generator().manual_seed(1)) < 0.1
    hidden[:4] = hidden[-4:] = hidden[:, :4] = hidden[:, -4:] = False  # a corrected camera is blind there

    def error(y: torch.Tensor, camera: cf.CASSI) -> float:
        cube = cf.reconstruct(y, camera, method="spectral-tv", iterations=30, valid=~hidden)
        return float((camera(cube) - y)[hidden].square().mean().sqrt())

    cameras = [cf.calibrate(y, given) for y in frames]
    print(f"fall of the RMS error with the camera from each capture (target {LEAST_GAIN:.0%} for the others)")
    for number, y in enumerate(frames, 1):
        finding, seconds = timed(check_camera, y, torch.ones_like(hidden), given)
        before, light = error(y, given), y - finding.correction.pedestal
        falls = "".join(f"{1 - error(light, camera) / before:6.0%}" for camera in cameras)
        print(f"scene{number}{falls}   {finding.correction}, in {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    parts: dict[str, Callable[..., None]] = {"raw": raw, "cost": cost, "captures": captures}
    parts[sys.argv[1]](*sys.argv[2:])
