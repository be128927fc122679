"""The default's PSNR with several cameras: ``python -m benchmarks.cameras DATA [METHOD or WEIGHTS]``.

DATA has CAVE scenes in ``cave-validation``, and the masks and captures of TSA-Net in ``tsa`` and of SMEM in ``smem``.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import cassi_fast as cf

CAVE = np.arange(400, 701, 10.0)
MIDDLE = np.s_[128:384, 128:384]
LEFT_OUT = 0.1


def cases(data: Path) -> Iterator[tuple[str, cf.CASSI, Sequence[float], float | None]]:
    """Each has a name, a camera, its wavelengths and the photons at the brightest pixel."""
    tsa, smem = cf.io.read_mask(data / "tsa" / "mask256.mat"), cf.io.read_mask(data / "smem" / "mask.mat")
    binary = cf.random_mask((256, 256), generator=torch.Generator().manual_seed(0))
    prism = 50 * (CAVE[0] ** -2 - CAVE**-2) / (CAVE[0] ** -2 - CAVE[-1] ** -2)
    yield "the benchmark's", cf.CASSI(tsa), cf.io.BENCHMARK_WAVELENGTHS, None
    yield "the same with 2,000 photons", cf.CASSI(tsa), cf.io.BENCHMARK_WAVELENGTHS, 2000
    yield "24 bands, SMEM's mask", cf.CASSI(smem[200:456, 200:456], 24), np.linspace(454, 650, 24).tolist(), 5000
    yield "31 bands at step 1", cf.CASSI(binary, 31, 1), CAVE.tolist(), None
    yield "a prism of 31 bands", cf.CASSI(binary, offsets=prism), CAVE.tolist(), 5000
    yield "11 bands at step 1", cf.CASSI(binary, 11, 1), np.linspace(420, 680, 11).tolist(), None


def left_out_error(frame: Path, mask: Path, bands: int, choice: dict[str, Any]) -> float:
    """The RMS error at pixels that were left out, over the frame's RMS."""
    y, camera = torch.from_numpy(cf.io.read_frame(frame)), cf.CASSI(cf.io.read_mask(mask), bands)
    hidden = torch.rand(y.shape, generator=torch.Generator().manual_seed(0)) < LEFT_OUT
    reconstructor = cf.Reconstructor(camera, check=True, **choice)
    cube = reconstructor(y, valid=~hidden)
    correction = reconstructor.reports[0].correction
    seen = correction.applied_to(camera)
    hidden = hidden if seen.blind is None else hidden & ~seen.blind
    return float((seen(cube) + correction.pedestal - y)[hidden].norm() / y[hidden].norm())


def main(folder: str, method: str | None = None) -> None:
    data, generator = Path(folder), torch.Generator().manual_seed(0)
    choice: dict[str, Any] = {"weights" if method and Path(method).is_file() else "method": method}
    paths = cf.io.find_cubes(data / "cave-validation")
    scenes = [cf.io.read_cube(path, wavelengths=CAVE.tolist()).normalised().cropped(MIDDLE) for path in paths]
    print(f"{'PSNR in dB':30}{'mean':>7}   {', '.join(path.stem for path in paths)}")
    for name, camera, wavelengths, photons in cases(data):
        truth = torch.from_numpy(np.stack([scene.resampled(wavelengths).data for scene in scenes]))
        y = cf.add_noise(camera(truth), photons=photons, generator=generator)
        scores = cf.metrics.psnr(cf.reconstruct(y, camera, **choice), truth).numpy()
        print(f"{name:30}{scores.mean():7.2f}   {scores.round(2)}", flush=True)
    print("error at left-out pixels")
    for frame in sorted((data / "tsa").glob("scene*.mat")):
        print(f"{frame.stem:30}{left_out_error(frame, data / 'tsa' / 'mask660.mat', 28, choice):7.2%}", flush=True)
    frame = data / "smem" / "fern_root.mat"
    print(f"{frame.stem:30}{left_out_error(frame, data / 'smem' / 'mask.mat', 24, choice):7.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
