"""The training-free methods. Their defaults were tuned on four CAVE scenes, with and without shot noise."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from cassi_fast.ops import total_variation

from .solver import Method, Problem, State

# Four of Chambolle's steps of size 1/4: what scikit-image does in the "5 iterations" that GAP-TV is usually run with.
CHAMBOLLE = (0.25,) * 4
# Two cycles of fast explicit diffusion (Grewenig, Weickert and Bruhn, 2010) smooth as far as eight of those steps.
# An even number of cycles flips the sign of no frequency, which momentum would turn into oscillation.
DIFFUSION_CYCLES = (0.132, 0.205, 0.664) * 2


def data_step(problem: Problem, v: Tensor, carried: Tensor, bound: Tensor | None = None, gain: float = 1) -> Tensor:
    """The denoiser's input in ADMM, v + Φᵀr; updates ``carried``.

    ADMM's multiplier is Φᵀr for a detector image r, which follows r ← (ΦΦᵀr + y − Φ(2v − v_before)) / (ΦΦᵀ + penalty).
    ``carried`` holds the terms of that from the iteration before. Without a penalty this is accelerated GAP.
    A ``bound`` on r turns the data term into an L1 norm for large residuals.
    """
    excess = problem.camera(v).sub_(problem.y)
    multiplier = carried.sub_(excess, alpha=2) * problem.inverse
    if bound is not None:
        multiplier.clamp_(-bound, bound)
    torch.addcmul(excess, problem.gram, multiplier, out=carried)
    return problem.camera.adjoint(multiplier if gain == 1 else gain * multiplier).add_(v)


@dataclass(frozen=True, kw_only=True)
class GAPTV(Method):
    """Accelerated generalised alternating projection with total variation on each band (Yuan, ICIP 2016)."""

    def start(self, problem: Problem, guess: Tensor) -> State:
        return guess, torch.zeros_like(problem.y)

    def step(self, problem: Problem, state: State, weights: Tensor) -> State:
        v, carried = state
        return self.denoise(data_step(problem, v, carried), weights, out=v), carried

    def denoise(self, cube: Tensor, weights: Tensor, out: Tensor) -> Tensor:
        return total_variation.denoise(cube, weights, CHAMBOLLE, out=out)


@dataclass(frozen=True, kw_only=True)
class ADMMTV(GAPTV):
    """ADMM on ½‖y − Φx‖² + penalty · weight · TV(x), which leaves some of the noise unexplained."""

    penalty: float = 0.3


@dataclass(frozen=True, kw_only=True)
class PlugAndPlay(GAPTV):
    """ADMM with ``denoiser(cube, weight)`` as the prior. The cube is (1, L, H, W), with values in about [0, 1]."""

    denoiser: Callable[[Tensor, float], Tensor] | None = None
    weight: float = 0.2
    decay: float = 0.25

    replayable: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.denoiser):
            raise TypeError(f"expected a function denoiser(cube, weight) for the method 'pnp', got {self.denoiser!r}")

    def denoise(self, cube: Tensor, weights: Tensor, out: Tensor) -> Tensor:
        assert self.denoiser is not None
        result = torch.as_tensor(self.denoiser(cube[None], float(weights[0])))
        if result.shape != (1, *cube.shape):
            raise ValueError(f"expected the denoiser to return the shape {(1, *cube.shape)}, got {tuple(result.shape)}")
        return out.copy_(result[0])


@dataclass(frozen=True, kw_only=True)
class TwIST(Method):
    """Two-step iterative shrinkage (Bioucas-Dias and Figueiredo, 2007), with residuals weighted by (ΦΦᵀ)⁻¹."""

    weight: float = 0.03
    decay: float = 0.3

    SMALLEST_EIGENVALUE: ClassVar[float] = 3e-3  # that the two-step coefficients are chosen for; the largest is 1

    def start(self, problem: Problem, guess: Tensor) -> State:
        return guess, guess.clone(), torch.empty_like(guess)

    def step(self, problem: Problem, state: State, weights: Tensor) -> State:
        x, before, spare = state
        camera, smallest = problem.camera, self.SMALLEST_EIGENVALUE
        alpha = 2 * (1 + smallest) / (1 + math.sqrt(smallest)) ** 2
        beta = 2 * alpha / (1 + smallest)
        descended = camera.adjoint((problem.y - camera(x)).mul_(problem.inverse)).add_(x)
        shrunk = total_variation.denoise(descended, weights, CHAMBOLLE, out=spare)
        # (1 − α) before + (α − β) x + β shrunk
        return before.lerp_(shrunk.lerp_(x, 1 - beta / alpha), alpha), x, spare


@dataclass(frozen=True, kw_only=True)
class SpectralTV(Method):
    """Total variation on each cosine component of the spectra, heavier for faster ones, and no negative light.

    Real spectra are smooth, so most of a scene lies in a few components. The data step is accelerated GAP with momentum
    and an L1 data term, which fits a clean frame closely and does not chase noise or outliers.
    """

    weight: float = 0.047
    decay: float = 0.18

    MOMENTUM: ClassVar[float] = 0.8
    GAIN: ClassVar[float] = 0.8  # with momentum, whole data steps would oscillate
    PULL: ClassVar[float] = 40.0  # the hardest that a detector pixel pulls on the cube, in units of the weight
    GROWTH: ClassVar[float] = 0.6  # component k has the weight times (1 + k)^GROWTH
    SHRINKAGE: ClassVar[float] = 7e-5  # and is divided by 1 + SHRINKAGE · k²

    def weights(self, bands: int) -> Tensor:
        return super().weights(bands).mul_(torch.arange(1, bands + 1) ** self.GROWTH)

    def start(self, problem: Problem, guess: Tensor) -> State:
        return guess, guess.clone(), torch.empty_like(guess), torch.zeros_like(problem.y)

    def step(self, problem: Problem, state: State, weights: Tensor) -> State:
        x, ahead, spare, carried = state
        analysis, synthesis = _cosine_transforms(len(x), self.SHRINKAGE, x.device)
        cube = data_step(problem, ahead, carried, self.PULL * weights[0] * problem.inverse.sqrt(), self.GAIN)
        torch.mm(analysis, cube.flatten(1), out=spare.flatten(1))
        total_variation.denoise(spare, weights, DIFFUSION_CYCLES, out=cube)
        torch.mm(synthesis, cube.flatten(1), out=spare.flatten(1)).clamp_min_(0)
        return spare, torch.lerp(x, spare, 1 + self.MOMENTUM, out=ahead), x, carried


@functools.cache
def _cosine_transforms(bands: int, shrinkage: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """The orthonormal DCT-II along the bands, and its inverse after shrinking each component."""
    k = torch.arange(bands, dtype=torch.float64)
    analysis = torch.nn.functional.normalize(torch.cos(math.pi / bands * k[:, None] * (k + 0.5)))
    return analysis.to(device, torch.float32), (analysis.T / (1 + shrinkage * k**2)).to(device, torch.float32)
