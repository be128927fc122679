"""The methods and a training step on sizes that nothing was tuned to, against their plain PyTorch definitions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import cassi_fast as cf
from benchmarks.suites import Cases
from benchmarks.timing import OURS, Comparison, compare

SIZES = [(8, 64, 64), (31, 333, 517), (100, 256, 256), (28, 810, 810), (28, 1024, 1024)]
MOST_PLAIN_PIXELS = 200_000  # beyond this the plain definitions take minutes, and their gradients exhaust the memory
ITERATIONS = 20


def solver(method: str, camera: cf.CASSI, truth: Tensor) -> Callable[[], Tensor]:
    y = camera(truth)
    return lambda: cf.reconstruct(y, camera, method=method, iterations=ITERATIONS, device=y.device)


def network(make: Callable[..., Any], camera: cf.CASSI, truth: Tensor) -> Callable[[], Tensor]:
    y, model = camera(truth), make(bands=camera.bands).to(truth.device)
    return lambda: cf.reconstruct(y, camera, weights=model)


def gradients(camera: cf.CASSI, truth: Tensor) -> Callable[[], Any]:
    y, model, noise = camera(truth), cf.LDMDUN(bands=camera.bands).to(truth.device), torch.randn(16, 256).to(truth)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return lambda: torch.autograd.grad(model.loss(y, camera, truth, noise=noise), trained)


def measure(work: str, *, prepare: Callable[..., Any], size: tuple[int, int, int], device: torch.device) -> Comparison:
    torch.manual_seed(0)
    camera = cf.CASSI(cf.random_mask(size[1:]), size[0]).to(device)
    truth = torch.nn.functional.interpolate(torch.rand(1, 1, 3, 8, 8), size, mode="trilinear")[0].to(device)
    runs = {OURS: prepare(camera, truth)}
    if size[1] * size[2] <= MOST_PLAIN_PIXELS:
        runs["plain PyTorch"] = cf.backend("torch")(runs[OURS])
    comparison = compare(work, runs, tolerance=1e-2 if device.type == "cuda" else 1e-3, seconds=0.5, min_rounds=1)
    comparison.notes["ns a voxel"] = round(1e9 * comparison.seconds[OURS]["median"] / truth.numel())
    return comparison


def cases(device: torch.device, compiled: bool) -> Cases:
    features: dict[str, Callable[..., Any]] = {
        **{f"{name}, {ITERATIONS} iterations": functools.partial(solver, name) for name in ("spectral-tv", "gap-tv")},
        "LDM-DUN": functools.partial(network, cf.LDMDUN),
        "TEP-net": functools.partial(network, cf.TEPNet),
        "LDM-DUN's gradients": gradients,
    }
    return {
        f"{name}, {size[1]} × {size[2]} × {size[0]}": functools.partial(
            measure, prepare=prepare, size=size, device=device
        )
        for name, prepare in features.items()
        for size in SIZES
        if prepare is not gradients or size[1] * size[2] <= MOST_PLAIN_PIXELS
    }
