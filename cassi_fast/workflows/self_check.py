"""Compares each backend that this machine has with the plain definitions in float64."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cassi_fast.models.registry import NETWORKS, build, find_network, keywords_of
from cassi_fast.ops import backends, total_variation
from cassi_fast.ops.gpu import guard
from cassi_fast.ops.physics.launch import cuda_module_problem
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.gap import GAPStep

BANDS, HEIGHT, WIDTH = 28, 24, 40
TOLERANCE, TF32_TOLERANCE = 1e-4, 3e-3  # rounding to TF32 costs LDM-DUN about 5e-4

Work = Callable[[Tensor, CASSI], list[Tensor]]


class Check(NamedTuple):
    work: str
    kernels: str
    passed: bool
    finding: str


def _camera(cube: Tensor, camera: CASSI) -> list[Tensor]:
    cube = cube.clone().requires_grad_()
    y = camera(cube)
    results = [y, camera.adjoint(y), camera.shear(cube), GAPStep()(cube.flip(1), y, camera, 0.1)]
    other, blurred = camera.with_mask(1 - camera.mask), camera.replaced(blur=0.5, tilt=2)
    results += [GAPStep()(cube.flip(1), [y, other(cube)], [camera, other], 0.1), blurred.adjoint(blurred(cube))]
    return [*results, *torch.autograd.grad(torch.stack([result.square().sum() for result in results]).sum(), cube)]


def _total_variation(cube: Tensor, camera: CASSI) -> list[Tensor]:
    return [total_variation.denoise(cube[0], cube.new_full((BANDS,), 0.1), [0.25] * 5, out=torch.empty_like(cube[0]))]


def _network(name: str, gradients: bool) -> Work:
    network = find_network(name)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        weights = build(network, {"bands": BANDS} | ({"stages": 2} if "stages" in keywords_of(network) else {}))

    def run(cube: Tensor, camera: CASSI) -> list[Tensor]:
        model = copy.deepcopy(weights).to(cube.device, cube.dtype).requires_grad_(gradients)
        result = model(camera(cube), camera)
        if not gradients:
            return [result]
        (result - cube).square().sum().backward()
        return [result, torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])]

    return run


def _run(work: Work, device: torch.device, dtype: torch.dtype, backend: backends.Backend | None) -> list[Tensor]:
    values = torch.rand(2, BANDS + 1, HEIGHT, WIDTH, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    with backends.backend(backend):
        results = work(values[:, 1:].contiguous(), CASSI(values[0, 0], BANDS))
    return [result.detach().cpu().double() for result in results]


def gpu() -> torch.device | None:
    try:
        return backends.existing_device("cuda")
    except ValueError:
        return None


def _checks(name: str, work: Work, gpu_tolerance: float) -> Iterator[Check]:
    cpu, card = torch.device("cpu"), gpu()
    expected = _run(work, cpu, torch.float64, "torch")

    def compared(kernels: str, device: torch.device, backend: backends.Backend, tolerance: float) -> Check:
        pairs = zip(_run(work, device, torch.float32, backend), expected, strict=True)
        error = float(torch.stack([(actual - truth).norm() / truth.norm() for actual, truth in pairs]).max())
        return Check(name, kernels, error <= tolerance, f"relative error {error:.1g}")

    yield compared("C++", cpu, "native", TOLERANCE)
    if card is None:
        return
    guards = guard.prepare(lambda: _run(work, card, torch.float32, None))
    if problems := {one.operation.name: one.problem for one in guards if one.problem}:
        yield from (Check(operation, "GPU", False, problem) for operation, problem in problems.items())
        return
    if work is _camera and not cuda_module_problem(card.index or 0):
        yield compared("CUDA", card, "native", gpu_tolerance)
    if guard.has_triton():
        yield compared("Triton", card, "triton", gpu_tolerance)


def run_checks(*, training: bool = False, networks: Sequence[str] | None = None) -> Iterator[Check]:
    """On a GPU, first each operation by itself. ``training`` adds the gradients of the ``networks``."""
    yield from _checks("camera", _camera, TOLERANCE)
    yield from _checks("total variation", _total_variation, TOLERANCE)
    for name in networks or NETWORKS:
        yield from _checks(name, _network(name, training), TF32_TOLERANCE)  # on a GPU it runs in TF32 by default
