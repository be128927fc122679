"""Compares each backend that this machine has with the plain definitions in float64."""

import copy
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from cassi_fast.models.ldm_dun import LDMDUN
from cassi_fast.ops import backends, total_variation
from cassi_fast.ops.physics.launch import cuda_module_problem
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.gap import GAPStep

BANDS, HEIGHT, WIDTH = 28, 24, 40
TOLERANCE, TF32_TOLERANCE = 1e-4, 3e-3  # rounding to TF32 costs the network about 5e-4

Work = Callable[[Tensor, CASSI], list[Tensor]]


class Check(NamedTuple):
    work: str
    kernels: str
    error: float  # the largest among the results, each relative to its own norm
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def _camera(cube: Tensor, camera: CASSI) -> list[Tensor]:
    cube = cube.clone().requires_grad_()
    y = camera(cube)
    results = [y, camera.adjoint(y), camera.shear(cube), GAPStep()(cube.flip(1), y, camera, 0.1)]
    return [*results, *torch.autograd.grad(torch.stack([result.square().sum() for result in results]).sum(), cube)]


def _total_variation(cube: Tensor, camera: CASSI) -> list[Tensor]:
    return [total_variation.denoise(cube[0], cube.new_full((BANDS,), 0.1), [0.25] * 5, out=torch.empty_like(cube[0]))]


def _network(gradients: bool) -> Work:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        weights = LDMDUN(stages=2, bands=BANDS)

    def run(cube: Tensor, camera: CASSI) -> list[Tensor]:
        model = copy.deepcopy(weights).to(cube.device, cube.dtype).requires_grad_(gradients)
        result = model(camera(cube), camera)
        if not gradients:
            return [result]
        (result - cube).square().sum().backward()
        return [result, torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])]

    return run


def _run(work: Work, device: str, dtype: torch.dtype, backend: backends.Backend) -> list[Tensor]:
    values = torch.rand(2, BANDS + 1, HEIGHT, WIDTH, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    with backends.backend(backend):
        results = work(values[:, 1:].contiguous(), CASSI(values[0, 0], BANDS))
    return [result.detach().cpu().double() for result in results]


def run_checks(*, training: bool = False) -> Iterator[Check]:
    """``training`` adds the network's gradients, whose kernels take a GPU minutes to compile."""
    network = _network(training)
    works = {"camera": _camera, "total variation": _total_variation, "network": network}
    for name, work in works.items():
        places: list[tuple[str, str, backends.Backend]] = [("C++", "cpu", "native")]
        if torch.cuda.is_available() and work is _camera and not cuda_module_problem(torch.cuda.current_device()):
            places.append(("CUDA", "cuda", "native"))
        if torch.cuda.is_available() and find_spec("triton"):
            places.append(("Triton", "cuda", "triton"))
        expected = _run(work, "cpu", torch.float64, "torch")
        for kernels, device, backend in places:
            pairs = zip(_run(work, device, torch.float32, backend), expected, strict=True)
            error = torch.stack([(actual - truth).norm() / truth.norm() for actual, truth in pairs]).max()
            # The network runs as it would for the user, which on a GPU is by default in TF32.
            is_rounded = work is network and device == "cuda"
            yield Check(name, kernels, float(error), TF32_TOLERANCE if is_rounded else TOLERANCE)
