"""Several views and sequences on the validation case: ``python -m benchmarks.views DATA [PARTS] [--method NAME]``.

``DATA`` has ``cave-validation/thread_spools_ms`` and ``tsa/mask256.mat``. Without a method, the default runs.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import avg_pool2d

import cassi_fast as cf
from tests.tools import patchwork

SIZE, CORNER, PHOTONS, FRAMES = 256, 128, 2000, 12
WAVELENGTHS = np.array(cf.io.BENCHMARK_WAVELENGTHS)
# On one thread the processor's time is the same, and other programs disturb it less.
CLOCK = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
RESPONSE = np.exp(-0.5 * ((WAVELENGTHS - np.array([[610], [540], [465]])) / 35) ** 2)


def say(what: str, value: float, target: float | None = None, unit: str = "dB") -> None:
    verdict = "" if target is None else f"   target {target:.1f}{'' if value >= target else ', MISSED'}"
    print(f"{what:58}{value:7.2f} {unit}{verdict}", flush=True)


def noisy(y: Tensor, seed: int) -> Tensor:
    """The brightest pixel of all the channels gets the photons."""
    return cf.add_noise(y, photons=PHOTONS, full_scale=y.max(), generator=torch.Generator().manual_seed(seed))


class Case:
    def __init__(self, data: Path, method: str | None) -> None:
        scene = cf.io.read_cube(data / "cave-validation" / "thread_spools_ms", wavelengths=range(400, 701, 10))
        self.world = torch.from_numpy(scene.normalised().resampled(cf.io.BENCHMARK_WAVELENGTHS).data)
        self.camera, self.method = cf.CASSI(cf.io.read_mask(data / "tsa" / "mask256.mat")), method
        self.truth = self.window(0)

    def window(self, right: int) -> Tensor:
        return self.world[:, CORNER : CORNER + SIZE, CORNER + right : CORNER + right + SIZE].contiguous()

    def score(self, ys: Sequence[Tensor], cameras: Sequence[Any]) -> float:
        return float(cf.metrics.psnr(cf.reconstruct(ys, cameras, method=self.method), self.truth))

    def photographed(self, size: int, scale: float, shift: tuple[float, float]) -> Tensor:
        """By a colour camera with other pixels. Larger ones collect the light of their area."""
        finer = 2 if scale < 1 else 1
        corner = CORNER + (SIZE - 1) / 2 - ((finer * size - 1) / (2 * finer) + np.array(shift)) / scale
        planes, steps = cf.SideCamera(RESPONSE)(self.world).numpy(), [1 / (finer * scale)] * 2
        image = np.stack([ndimage.affine_transform(plane, steps, corner, (finer * size,) * 2) for plane in planes])
        return avg_pool2d(torch.from_numpy(image), finer)


def shots(case: Case) -> None:
    cameras = [case.camera.with_mask(case.camera.mask.roll((37 * shot, 61 * shot), (0, 1))) for shot in range(4)]
    ys = [camera(case.truth) * exposure for camera, exposure in zip(cameras, (1, 3, 0.5, 1), strict=True)]
    say("one shot", one := case.score(ys[:1], cameras[:1]))
    say("two shots", case.score(ys[:2], cameras[:2]), one + 2.5)
    say("four shots", case.score(ys, cameras), one + 5)


def side(case: Case) -> None:
    rgb, grey = cf.SideCamera(RESPONSE), cf.SideCamera(RESPONSE[1])
    y, image = case.camera(case.truth), rgb(case.truth)
    say("with a colour camera", case.score([y, image], [case.camera, rgb]), 47)
    y, image = noisy(y, 0), noisy(image, 1)

    def score(image: Tensor, camera: cf.SideCamera = rgb) -> float:
        return case.score([y, image], [case.camera, camera])

    say(f"one shot, {PHOTONS} photons from here on", case.score([y], [case.camera]))
    say("with a colour camera", registered := score(image), 42)
    say("  of unknown response", score(image, cf.SideCamera()))
    for size, scale, shift in (
        (320, 1.22, (3.3, -4.6)),
        (256, 1, (2.5, -3.5)),
        (220, 0.85, (2.3, 1.6)),
        (130, 0.5, (1.3, 1.6)),
    ):
        name = f"  {size} × {size}, scaled by {scale}, shifted by {shift}"
        say(name, score(300 * noisy(case.photographed(size, scale, shift), 1)), registered - 3)
    say("with a grey camera", score(image[1], grey))
    say("  of unknown response", score(image[1], cf.SideCamera()))


def sequence(case: Case) -> None:
    truths = torch.stack([case.window(right) for right in range(FRAMES)])
    frames, found = case.camera(truths), dict[str, float]()
    for temporal in (False, True):
        reconstructor = cf.Reconstructor(case.camera, method=case.method, sequence=True, temporal=temporal)
        reconstructor(frames[0])
        start = CLOCK()
        cubes = reconstructor(frames[1:])
        rate = len(cubes) / (CLOCK() - start)
        flicker = (cubes[1:, ..., :-1] - cubes[:-1, ..., 1:]).abs().mean() / cubes.mean()
        score, name = float(cf.metrics.psnr(cubes, truths[1:]).mean()), "each on the last" if temporal else "apart"
        say(f"a pan of 1 pixel a frame, {name}", score, found["score"] + 1 if found else None)
        say("  speed", rate, 2 * found["rate"] if found else None, "frames a second")
        say("  flicker", 100 * float(flicker), unit="% of the mean")
        found = {"score": score, "rate": rate}
    cut = case.truth.flip(1)
    alone = cf.metrics.psnr(cf.reconstruct(case.camera(cut), case.camera, method=case.method), cut)
    say("  after a cut", float(cf.metrics.psnr(reconstructor(case.camera(cut)), cut)), float(alone) - 0.1)


def bands(case: Case) -> None:
    seconds = []
    for count in (28, 280):
        camera = cf.CASSI(case.camera.mask, count)
        y, marks = camera(patchwork(count, SIZE, SIZE)), list[float]()
        note = lambda *_, marks=marks: marks.append(CLOCK())  # noqa: E731
        cf.reconstruct(y, camera, method="spectral-tv", iterations=40, tolerance=0, progress=note)
        seconds.append(np.diff(marks).min() / 10)
        say(f"an iteration of spectral-tv with {count} bands", 1e3 * seconds[-1], unit="ms")


PARTS: dict[str, Callable[[Case], None]] = {part.__name__: part for part in (shots, side, sequence, bands)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--method")
    arguments = parser.parse_args()
    validation = Case(arguments.data, arguments.method)
    for name in arguments.parts or PARTS:
        PARTS[name](validation)
