"""Measures and scenes that the tests share with the benchmarks."""

import contextlib
import resource
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import cassi_fast as cf


def relative_error(actual: Any, expected: Any) -> float:
    """‖actual − expected‖ / ‖expected‖ over a tensor, an array or a sequence of them."""
    if not isinstance(expected, Sequence):
        actual, expected = [actual], [expected]
    a, b = (torch.cat([torch.as_tensor(t).detach().flatten().cpu().double() for t in ts]) for ts in (actual, expected))
    return float((a - b).norm() / b.norm())


def saved_bytes(loss: Callable[[], Tensor], model: nn.Module) -> int:
    """The memory that autograd keeps for the backward pass, weights aside."""
    storages = {}

    def record(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        result = loss()
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    del result
    return sum(storages.values())


def scene(batch: int, height: int, width: int, device: torch.device) -> tuple[cf.CASSI, Tensor, Tensor, Tensor]:
    """A camera, a measurement, its cube, and the diffusion's noise."""
    torch.manual_seed(0)
    camera = cf.CASSI(torch.rand(height, width), 28).to(device)
    truth = torch.rand(batch, 28, height, width, device=device)
    return camera, camera(truth), truth, torch.randn(batch, 16, 256, device=device)


def patchwork(bands: int, height: int, width: int) -> Tensor:
    """A shaded cube in [0, 1] of cells about 20 pixels across, each with a smooth spectrum of its own."""
    generator = torch.Generator().manual_seed(0)
    cells = max(3, height * width // 400)
    pixels = torch.cartesian_prod(torch.arange(height), torch.arange(width)).float()
    centres = torch.rand(cells, 2, generator=generator) * torch.tensor([height, width])
    cell = torch.cat([torch.cdist(part, centres).argmin(1) for part in pixels.split(4096)])
    level, colour = torch.rand(2, cells, generator=generator)
    spectra = level * (0.2 + 0.8 * (-(((torch.linspace(0, 1, bands)[:, None] - colour) / 0.3) ** 2)).exp())
    return (spectra[:, cell] * (0.85 + 0.15 * (pixels.sum(1) / 15).sin())).view(bands, height, width)


def validation_case(data: Path) -> tuple[Tensor, Tensor]:
    """The middle of CAVE's thread spools at the benchmark's wavelengths, and TSA-Net's mask."""
    scene = cf.io.read_cube(data / "cave-validation" / "thread_spools_ms", wavelengths=range(400, 701, 10))
    cube = scene.normalised().resampled(cf.io.BENCHMARK_WAVELENGTHS).data[:, 128:384, 128:384]
    return torch.from_numpy(cube).contiguous(), torch.from_numpy(cf.io.read_mask(data / "tsa" / "mask256.mat"))


@contextlib.contextmanager
def file_size_limit(size):
    """Writes past ``size`` bytes fail part of the way, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def small_anycam(**sizes):
    """Of the built-in weights' kind. The colours' weights start at 0, which would hide their part."""
    model = cf.AnyCam(**{"depth": 2, "normalised": True, "colours": True, "side_pull": True, "followed": 1} | sizes)
    for denoiser in model.denoisers:
        for weight in denoiser.colours.parameters():
            torch.nn.init.normal_(weight, std=0.1)
    return model
