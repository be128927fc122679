"""What a rig's faults cost, with and without the check: ``python -m benchmarks.rig SCENES MASK [METHOD]``.

``SCENES`` is a folder of CAVE scenes, whose middle is seen through ``MASK`` by the tests' independent optics.
"""

import sys

import numpy as np

import cassi_fast as cf
from tests.calibration.rig import capture

FAULTS: dict[str, dict[str, float]] = {
    "none": {},
    "mask off by 0.5 across": {"down": 0.5},
    "by 3 across": {"down": -3},
    "by 1 along": {"right": 1},
    "by 0.7 across and 0.6 along": {"down": 0.7, "right": -0.6},
    "mask turned by 1°": {"turn": 1},
    "mask larger by 0.5%": {"scale": 0.005},
    "dispersion tilted by 1°": {"tilt": -1},
    "pedestal of 5%": {"pedestal": 0.05},
    "pedestal of −3%": {"pedestal": -0.03},
    "blur of σ = 0.8": {"blur": 0.8},
    "bands as wide as their step": {"width": 2},
    "some of each": {"down": 1.4, "right": 0.4, "turn": -0.5, "tilt": 0.5, "blur": 0.5, "width": 2, "pedestal": 0.03},
}


def middles(folder: str, shape: tuple[int, ...]) -> list[np.ndarray]:
    """The middle of each scene, at the benchmark's wavelengths."""
    scenes = []
    for path in cf.io.find_cubes(folder):
        cube = cf.io.read_cube(path, wavelengths=range(400, 701, 10)).normalised()
        top, left = (np.subtract(cube.data.shape[1:], shape) // 2).tolist()
        middle = np.s_[top : top + shape[0], left : left + shape[1]]
        scenes.append(cube.cropped(middle).resampled(cf.io.BENCHMARK_WAVELENGTHS).data)
    return scenes


def main(folder: str, mask_file: str, method: str | None = None) -> None:
    mask = cf.io.read_mask(mask_file)
    camera, scenes = cf.CASSI(mask), middles(folder, mask.shape)
    print(f"{'PSNR in dB':30}{'as given':>10}{'checked':>10}   each scene, checked")
    for name, faults in FAULTS.items():
        scores = np.zeros((2, len(scenes)))
        for index, scene in enumerate(scenes):
            y = capture(scene, mask, camera.offsets, **faults)
            for check in (False, True):
                cube = cf.reconstruct(y, camera, method=method, check=check)
                scores[int(check), index] = cf.metrics.psnr(cube, scene, band_axis=0)
        print(f"{name:30}{scores[0].mean():10.1f}{scores[1].mean():10.1f}   {scores[1].round(1)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
