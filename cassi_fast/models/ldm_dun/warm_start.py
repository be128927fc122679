"""Starts the stages from a training-free reconstruction, so that they have only its errors left to learn."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.checks import four_axes
from cassi_fast.solvers.methods import SpectralTV
from cassi_fast.solvers.solver import Problem, Solver


@dataclass(frozen=True, kw_only=True)
class WarmStart(SpectralTV):
    """Saved weights depend on these settings."""

    weight: float = 0.08
    decay: float = 0.06
    tolerance: float = 0.0


@dataclass(frozen=True, kw_only=True)
class _InModel(WarmStart):
    """It never waits for a GPU, so it replays as part of the model."""

    device: torch.device

    replayable: ClassVar[bool] = False
    BRIGHTEST: ClassVar[float] = math.inf  # a model's frames come in any units

    def replacement(self, problem: Problem, estimate: Tensor) -> None:
        return None

    @functools.cache  # noqa: B019 (equal settings share one entry)
    def weights(self, bands: int) -> Tensor:
        return super().weights(bands).to(self.device)


def warm_start(y: Tensor, camera: CASSI, iterations: int) -> Tensor:
    """The cubes after that many iterations of "spectral-tv". No gradient flows through them."""
    # As a decorator, `disable` would import the compiler, which adds a second to every command.
    solve = torch.compiler.disable(_solve) if torch.compiler.is_compiling() else _solve
    return solve(y, camera, iterations)


@torch.no_grad()
def _solve(y: Tensor, camera: CASSI, iterations: int) -> Tensor:
    solver, frames = Solver(_InModel(iterations=iterations, device=y.device), camera), y.float()
    masks = four_axes(camera.mask).float().expand(len(y), -1, -1, -1).split(1)
    valid = torch.ones_like(frames[0], dtype=torch.bool)
    with torch.autocast(y.device.type, enabled=False):
        return torch.stack([solver(*sample, valid)[0] for sample in zip(frames, masks, strict=True)]).to(y.dtype)


@torch.no_grad()
def begin_nearly_linear(denoiser: nn.Module) -> None:
    """Rescales fresh weights for learning small corrections.

    A block's branches see normalised input, so at their usual size they drown the cube, and training then shuts the
    coarse levels off. Here they start small, and the path between the blocks keeps the cube's size.
    """
    for name, weight in denoiser.named_parameters():
        if name.endswith(("feed_forward.project", "exchange.mix", "spectral.project", ".gain", ".offset")):
            weight.mul_(0.02)
        elif name.startswith(("downs", "ups")) and name.endswith("depthwise"):
            weight.mul_(0.3)[..., 1, 1] += 1
        elif name.startswith(("embedding", "downs", "ups", "block_interactions")):
            weight.mul_(3**0.5)
