"""Starts a network from a training-free reconstruction, so that it has only that one's errors left to learn."""

import math
import sys
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from cassi_fast.models.inputs import checked_measurement, scaled_band_sum
from cassi_fast.models.interface import Network
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.checks import four_axes
from cassi_fast.solvers.methods import SpectralTV
from cassi_fast.solvers.problem import View
from cassi_fast.solvers.solver import Solver, constant


@dataclass(frozen=True, kw_only=True)
class WarmStart(SpectralTV):
    """Spectral TV for a fixed number of iterations."""

    weight: float = 0.08
    decay: float = 0.06
    tolerance: float = 0.0

    # Checkpoints depend on these three, and do not record them.
    TINTED: ClassVar[bool] = False
    KEEPS_CUBES: ClassVar[bool] = True
    MOST: ClassVar[int] = sys.maxsize

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tolerance:
            raise ValueError(f"expected no tolerance, as a warm start runs all its iterations, got {self.tolerance}")


@dataclass(frozen=True, kw_only=True)
class _InModel(WarmStart):
    """It never waits for a GPU, so it replays as part of the model."""

    device: torch.device

    ROUND: ClassVar[int] = sys.maxsize
    replayable: ClassVar[bool] = False
    BRIGHTEST: ClassVar[float] = math.inf  # a model's frames come in any units

    @constant  # equal settings share one entry
    def weights(self, bands: int, done: int = 0) -> Tensor:
        return super().weights(bands, done).to(self.device)


class WarmStarted(Network):
    """``network``, started from the result of "spectral-tv". No gradient flows through that.

    ``solver`` are that method's settings, such as ``iterations``. A checkpoint records all of them.

    >>> from cassi_fast import LDMDUN
    >>> network = LDMDUN(stages=1, bands=8, projection="gap", prior="none").begin_nearly_linear()
    >>> camera = CASSI(torch.rand(16, 16), bands=8)
    >>> WarmStarted(network, iterations=20)(camera(torch.rand(8, 16, 16)), camera).shape
    torch.Size([8, 16, 16])
    """

    def __init__(self, network: Network, **solver: Any) -> None:
        super().__init__()
        if not isinstance(network, Network):
            raise TypeError(f"expected one of the package's networks or a subclass, got {type(network).__name__}")
        self.network, self.solver = network, WarmStart(**solver)

    @property
    def config(self) -> Any:
        return self.network.config

    def forward(self, y: Tensor, camera: CASSI, *, start: Tensor | None = None, **more: Any) -> Tensor:
        """``start`` is the solver's result, if the caller already has it."""
        return self.network(y, camera, start=self.start(y, camera) if start is None else start, **more)

    def loss(self, y: Tensor, camera: CASSI, truth: Tensor, **more: Any) -> Tensor:
        return self.network.loss(y, camera, truth, start=self.start(y, camera), **more)

    def start(self, y: Tensor, camera: CASSI) -> Tensor:
        """The solver's cubes (B, L, H, W) in the measurement's units. It sees the frames as the stages do."""
        y, unit = scaled_band_sum(checked_measurement(y, camera, self.config, next(self.parameters())), self.config)
        # As a decorator, `disable` would import the compiler, which adds a second to every command.
        is_compiling = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
        solve = torch.compiler.disable(_solve) if is_compiling else _solve
        cubes = solve(y.detach(), camera, self.solver) if len(y) else camera.adjoint(y)
        return cubes if unit is None else cubes / unit

    def training_phase(self) -> Literal[1, 2] | None:
        return self.network.training_phase()

    def start_phase_two(self) -> Self:
        return type(self)(self.network.start_phase_two(), **asdict(self.solver))

    def extra_repr(self) -> str:
        return repr(self.solver)


@torch.no_grad()
def _solve(y: Tensor, camera: CASSI, settings: WarmStart) -> Tensor:
    solver, frames = Solver(_InModel(**asdict(settings), device=y.device)), y.float().split(1)
    masks = four_axes(camera.mask).float().expand(len(y), -1, -1, -1).split(1)
    valid = torch.ones_like(frames[0], dtype=torch.bool)
    with torch.autocast(y.device.type, enabled=False):
        views = (View(camera.with_mask(mask), frame, valid) for frame, mask in zip(frames, masks, strict=True))
        return torch.stack([solver([view]) for view in views]).to(y.dtype)
