"""What real optics cost, and what naming them wins back: ``python -m benchmarks.optics SCENES MASK``.

``SCENES`` is a folder of CAVE scenes, whose middle is seen through that of ``MASK`` by the tests' independent optics.
"""

import logging
import sys
from typing import Any

import numpy as np
from scipy.ndimage import map_coordinates

import cassi_fast as cf
from tests.calibration.rig import capture

SIDE, STEP = 160, 2
# For each case, what the rig does and what the camera is told.
CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "ideal": ({}, {}),
    "tilt of 1°": ({"tilt": 1}, {"tilt": 1}),
    "blur of σ = 0.8": ({"blur": 0.8}, {"blur": 0.8}),
    "continuous spectrum": ({"continuous": True}, {"band_width": STEP}),
    "all three": ({"tilt": 1, "blur": 0.8, "continuous": True}, {"tilt": 1, "blur": 0.8, "band_width": STEP}),
}


def middle(array: np.ndarray) -> np.ndarray:
    top, left = (np.subtract(array.shape[-2:], SIDE) // 2).tolist()
    return np.ascontiguousarray(array[..., top : top + SIDE, left : left + SIDE])


def frame(scene: np.ndarray, mask: np.ndarray, continuous: bool = False, **faults: float) -> np.ndarray:
    """A continuous spectrum has four lines for each band, interpolated between the bands."""
    bands = np.arange(len(scene))
    if not continuous:
        return capture(scene, mask, STEP * bands, **faults)
    places = (bands[:, None] + np.arange(-3, 4, 2) / 8).flatten()
    weights = np.stack([map_coordinates(unit, [places], order=1, mode="nearest") for unit in np.eye(len(scene))], 1)
    return capture(np.tensordot(weights / 4, scene, 1), mask, STEP * places + 1, **faults)[:, 1:-1]


def main(folder: str, mask_file: str) -> None:
    logging.disable(logging.WARNING)  # the default says what it corrects
    mask = middle(cf.io.read_mask(mask_file))
    cubes = [cf.io.read_cube(path, wavelengths=range(400, 701, 10)) for path in cf.io.find_cubes(folder)]
    scenes = [middle(cube.normalised().resampled(cf.io.BENCHMARK_WAVELENGTHS).data) for cube in cubes]
    print(f"{'PSNR in dB':24}{'spectral-tv':>12}{'told':>8}{'default':>12}{'told':>8}")
    for name, (faults, optics) in CASES.items():
        cameras, scores = [cf.CASSI(mask, step=STEP), cf.CASSI(mask, step=STEP, **optics)], []
        for scene in scenes:
            y = frame(scene, mask, **faults)
            results = [cf.reconstruct(y, camera, method=way) for way in ("spectral-tv", None) for camera in cameras]
            scores.append([cf.metrics.psnr(result, scene, band_axis=0) for result in results])
        print(f"{name:24}" + "{:12.1f}{:8.1f}{:12.1f}{:8.1f}".format(*np.mean(scores, 0)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
