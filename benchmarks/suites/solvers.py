"""The training-free solvers against GAP-TV as the field runs it, and against that in plain and compiled PyTorch."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import cassi_fast as cf
from benchmarks import gap_tv
from benchmarks.suites import Cases
from benchmarks.timing import OURS, Comparison, compare, is_gpu
from cassi_fast.ops.replay import EAGER_CALLS, Replay
from tests.tools import patchwork, validation_case

DATA = Path(__file__).parents[3] / "shared" / "data"
FIELD, PLAIN, COMPILED = "GAP-TV, NumPy and scikit-image", "GAP-TV, plain PyTorch", "GAP-TV, torch.compile"
BANDS, ITERATIONS = 28, 100
PSNR_SLACK = 0.1  # dB that ours may lie below a peer

# For each device: the method, the scene's size, and the speed-ups aimed at.
WORK: dict[str, list[tuple[str, tuple[int, int], dict[str, float]]]] = {
    "cpu": [
        ("gap-tv", (256, 256), {FIELD: 10, COMPILED: 2}),
        ("gap-tv", (64, 64), {FIELD: 10, COMPILED: 2}),
        ("gap-tv", (660, 660), {COMPILED: 2}),
        ("spectral-tv", (256, 256), {FIELD: 5}),
    ],
    "cuda": [
        ("gap-tv", (256, 256), {PLAIN: 5, COMPILED: 2}),
        ("gap-tv", (660, 660), {PLAIN: 5, COMPILED: 2}),
        ("spectral-tv", (256, 256), {PLAIN: 5}),
    ],
}


def scene(size: tuple[int, int], device: torch.device) -> tuple[str, Tensor, Tensor]:
    """A name, a cube and a mask."""
    if size == (256, 256) and DATA.is_dir() and not is_gpu(device):  # a bare machine cannot read its 16-bit PNGs
        return "CAVE thread spools", *validation_case(DATA)
    mask = cf.random_mask(size, generator=torch.Generator().manual_seed(0))
    return "synthetic", patchwork(BANDS, *size), mask


def measure(
    work: str, *, method: str, size: tuple[int, int], targets: dict[str, float], device: torch.device, compiled: bool
) -> Comparison:
    name, truth, mask = scene(size, device)
    camera = cf.CASSI(mask, BANDS).to(device)
    y, mask = camera(truth.to(device)), camera.mask
    ours = cf.Reconstructor(camera, method=method, device=device, iterations=ITERATIONS, tolerance=0)
    runs: dict[str, Callable[[], Any]] = {OURS: lambda: ours(y)}
    if FIELD in targets:
        runs[FIELD] = lambda: torch.from_numpy(gap_tv.with_scikit_image(y.numpy(), mask.numpy(), BANDS, ITERATIONS))
    if PLAIN in targets:
        runs[PLAIN] = lambda: gap_tv.with_torch(y, mask, BANDS, ITERATIONS)
    if COMPILED in targets and compiled:
        step = torch.compile(gap_tv.iteration, dynamic=False)
        # On a GPU, all the iterations are one CUDA graph.
        runs[COMPILED] = functools.partial(Replay(lambda y: gap_tv.with_torch(y, mask, BANDS, ITERATIONS, step)), y)

    results: dict[str, Tensor] = {}

    def keeping(name: str) -> Callable[[], None]:
        return lambda: results.update({name: runs[name]()})

    # The contenders start from different guesses, so their scores are compared and not their cubes.
    rounds = 5 * EAGER_CALLS if is_gpu(device) else 3
    comparison = compare(
        work, {name: keeping(name) for name in runs}, targets=targets, tolerance=None, min_rounds=rounds
    )
    scores = {name: round(float(cf.metrics.psnr(cube.cpu(), truth)), 2) for name, cube in results.items()}
    if not scores[OURS] >= max(scores.values()) - PSNR_SLACK:
        raise AssertionError(f"{work}: {OURS} is less accurate than a peer: {scores} dB")
    comparison.notes = {"scene": name, "PSNR, dB": scores}
    return comparison


def cases(device: torch.device, compiled: bool) -> Cases:
    return {
        f"{method}, {ITERATIONS} iterations, {size[0]} × {size[1]} × {BANDS}": functools.partial(
            measure, method=method, size=size, targets=targets, device=device, compiled=compiled
        )
        for method, size, targets in WORK["cuda" if is_gpu(device) else "cpu"]
    }
