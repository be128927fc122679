"""The training-free methods. Their defaults were tuned on four CAVE scenes, with and without shot noise."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from cassi_fast.ops import total_variation
from cassi_fast.physics.camera import CASSI

from .exposure import PATCH, TYPICAL_BRIGHTNESS
from .iterates import AsComponents, AsCubes, Transforms, form_for
from .problem import Problem, Term, cosines
from .solver import Method, State, constant, tuned

# Four of Chambolle's steps of size 1/4: what scikit-image does in the "5 iterations" that GAP-TV is usually run with.
CHAMBOLLE = (0.25,) * 4
# Two cycles of fast explicit diffusion (Grewenig, Weickert and Bruhn, 2010) smooth as far as eight of those steps.
# An even number of cycles flips the sign of no frequency, which momentum would turn into oscillation.
DIFFUSION_CYCLES = (0.132, 0.205, 0.664) * 2


def next_multiplier(term: Term, excess: Tensor, carried: Tensor, bound: Tensor | None = None) -> Tensor:
    """The detector image r for which v + Φᵀr is the denoiser's input in ADMM, from v's excess; updates ``carried``.

    ADMM's own multiplier is Φᵀr, so it needs no cube: r ← (ΦΦᵀr + y − Φ(2v − v_before)) / (ΦΦᵀ + penalty).
    ``carried`` holds the terms of that from the iteration before. Without a penalty this is accelerated GAP.
    A ``bound`` on r turns the data term into an L1 norm for large residuals.
    """
    multiplier = carried.sub_(excess, alpha=2) * term.inverse
    if bound is not None:
        multiplier.clamp_(-bound, bound)
    torch.addcmul(excess, term.gram, multiplier, out=carried)
    return multiplier


def _nothing_carried(problem: Problem) -> list[Tensor]:
    return [torch.zeros_like(term.y) for term in problem.terms]


@dataclass(frozen=True, kw_only=True)
class GAPTV(Method):
    """Accelerated generalised alternating projection with total variation on each band (Yuan, ICIP 2016)."""

    name: ClassVar[str] = "gap-tv"

    def start(self, problem: Problem, guess: Tensor) -> State:
        return guess, torch.empty_like(guess), *_nothing_carried(problem)

    def step(self, problem: Problem, state: State, weights: Tensor) -> State:
        v, spare, *carried = state
        pairs = zip(problem.terms, carried, strict=True)
        problem.back_project(v, [next_multiplier(term, term.excess(v), own) for term, own in pairs], out=spare)
        return self.denoise(spare, weights, out=v), spare, *carried

    def denoise(self, cube: Tensor, weights: Tensor, out: Tensor) -> Tensor:
        return total_variation.denoise(cube, weights, CHAMBOLLE, out=out)


@dataclass(frozen=True, kw_only=True)
class ADMMTV(GAPTV):
    """ADMM on ½‖y − Φx‖² + penalty · weight · TV(x), which leaves some of the noise unexplained."""

    penalty: float = 0.2

    name: ClassVar[str] = "admm-tv"


@dataclass(frozen=True, kw_only=True)
class PlugAndPlay(GAPTV):
    """ADMM with ``denoiser(cube, weight)`` as the prior. The cube is (1, L, H, W), with values in about [0, 1]."""

    denoiser: Callable[[Tensor, float], Tensor] | None = None
    weight: float = 0.2
    decay: float = 0.25

    name: ClassVar[str] = "pnp"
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

    weight: float = 0.02
    decay: float = 0.2

    name: ClassVar[str] = "twist"
    # The range that the coefficients are chosen for. The data term's ends at 1, but an inexact denoiser can overshoot,
    # and without a margin the iteration would never settle.
    EIGENVALUES: ClassVar[tuple[float, float]] = (3e-3, 1.2)

    def start(self, problem: Problem, guess: Tensor) -> State:
        return guess, guess.clone(), torch.empty_like(guess), torch.empty_like(guess)

    def step(self, problem: Problem, state: State, weights: Tensor) -> State:
        x, before, descended, shrunk = state
        low, high = self.EIGENVALUES
        alpha = 2 * (low + high) / (math.sqrt(low) + math.sqrt(high)) ** 2
        beta = 2 * alpha / (low + high)
        problem.back_project(x, [term.excess(x).mul_(term.inverse).neg_() for term in problem.terms], out=descended)
        total_variation.denoise(descended, weights, CHAMBOLLE, out=shrunk)
        # (1 − α) before + (α − β) x + β shrunk
        return before.lerp_(shrunk.lerp_(x, 1 - beta / alpha), alpha), x, descended, shrunk


@dataclass(frozen=True, kw_only=True)
class SpectralTV(Method):
    """Total variation on the slow cosine components of the spectra, heavier for faster ones, and no negative light.

    Real spectra are smooth, so a scene lies in a few ``components``; the others would mostly hold the mask's pattern.
    The data step is accelerated GAP with momentum and an L1 data term whose weight falls as the residual grows, so it
    fits a clean frame closely and does not chase noise or outliers.
    """

    weight: float = 0.047
    decay: float = 0.18
    components: int | None = None
    share: float = tuned(0.35)  # of the components are kept by default,
    fewest: int = tuned(8)  # but at least this many
    momentum: float = tuned(0.8)
    gain: float = tuned(0.8)  # with momentum, whole data steps would oscillate
    hardest_pull: float = tuned(90.0)  # of a detector pixel on the cube, in units of the weight,
    noise: float = tuned(0.005)  # and the residual that halves it,
    noise_patch: int = tuned(2 * PATCH)  # averaged over this many pixels across
    growth: float = tuned(0.6)  # component k has the weight times (1 + k)^growth
    shrinkage: float = tuned(7e-5)  # and is divided by 1 + shrinkage · k²
    cycles: tuple[float, ...] = tuned(DIFFUSION_CYCLES)

    name: ClassVar[str] = "spectral-tv"
    TINTED: ClassVar[bool] = True
    KEEPS_CUBES: ClassVar[bool] = False  # even where it could do without, which rounds differently
    MOST: ClassVar[int] = 16  # components by default. One shot settles no more, and each costs a pass over every band.
    # A hot pixel where little light falls makes a first guess far above this, which the iterations would never undo.
    BRIGHTEST: ClassVar[float] = 4 * TYPICAL_BRIGHTNESS
    # Blur weakens the data's hold on detail. Over this range of σ the momentum's loss halves, and the pull triples.
    BLURS: ClassVar[tuple[float, float]] = (0.5, 0.8)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "cycles", tuple(self.cycles))  # a file gives a list
        if self.components is not None:
            self._require("components", whole=True)

    def guided(self) -> Self:
        """The image settles most of what the prior would have to guess."""
        return replace(self, weight=0.4 * self.weight, shrinkage=0.0)

    def kept(self, bands: int) -> int:
        return min(bands, self.components or min(max(self.fewest, round(self.share * bands)), self.MOST))

    def weights(self, bands: int, done: int = 0) -> Tensor:
        kept = self.kept(bands)
        return super().weights(kept, done).mul_(torch.arange(1, kept + 1) ** self.growth)

    def start(self, problem: Problem, guess: Tensor) -> State:
        guess.clamp_(-self.BRIGHTEST, self.BRIGHTEST)
        transforms = self._transforms(guess, self.kept(len(guess)))
        form = AsCubes if self.KEEPS_CUBES else form_for(problem)
        return *form.start(problem, transforms, guess), *_nothing_carried(problem)

    def step(self, problem: Problem, state: State, weights: Tensor) -> State:
        iterates, carried = _parts(problem, state)
        transforms = self._transforms(state[0], len(iterates.smoothed))
        multipliers, blurred = [], min(map(self.blurredness, problem.terms))
        for term, excess, own in zip(problem.terms, iterates.excesses(problem), carried, strict=True):
            multipliers.append(next_multiplier(term, excess, own, weights[0] * self.pull(term, excess)).mul_(self.gain))
        components = iterates.pulled(problem, transforms, multipliers)
        total_variation.denoise(components, weights, self.cycles, out=iterates.smoothed)
        iterates.advance(problem, transforms, self.momentum + (1 - self.momentum) * blurred / 2)
        return state

    def settle(self, problem: Problem, state: State) -> None:
        iterates, _ = _parts(problem, state)
        iterates.settle(self._transforms(state[0], len(iterates.smoothed)))

    def _transforms(self, cube: Tensor, kept: int) -> Transforms:
        return Transforms(*_cosine_transforms(len(cube), kept, self.shrinkage, cube.device))

    def blurredness(self, term: Term) -> float:
        """From 0 to 1 over the range of `BLURS`."""
        blur = term.camera.optics.blur if isinstance(term.camera, CASSI) else None
        sigma, (low, high) = math.sqrt(math.prod(blur or [0])), self.BLURS
        return min((sigma - low) / (high - low), 1) if sigma > low else 0

    def pull(self, term: Term, excess: Tensor) -> Tensor:
        """The bound on each detector pixel's multiplier, in units of the weight.

        It is lower at dim pixels, which mostly see stray light, and where the neighbourhood stays unexplained.
        """
        usual = term.gram.mean()
        size = excess.abs().mul_(term.inverse.sign()).view(1, -1, *excess.shape[-2:])
        patches = avg_pool2d(size, self.noise_patch, ceil_mode=True)
        noise = interpolate(patches, excess.shape[-2:], mode="bilinear").view_as(excess)
        trust = term.gram.clamp_max(usual).sqrt_().mul_(self.hardest_pull * (1 + 2 * self.blurredness(term)) / usual)
        return trust.div_(noise.div_(self.noise * usual.sqrt()).add_(1))


def _parts(problem: Problem, state: State) -> tuple[AsCubes | AsComponents, State]:
    """The iterates, and what each term carries."""
    count = len(state) - len(problem.terms)
    return (AsCubes if count == len(AsCubes._fields) else AsComponents)(*state[:count]), state[count:]


@constant
def _cosine_transforms(bands: int, kept: int, shrinkage: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """The first rows of the orthonormal DCT-II along the bands, and the way back after shrinking each component."""
    k, analysis = torch.arange(kept, dtype=torch.float64), cosines(bands, kept, torch.device("cpu"), torch.float64)
    return analysis.to(device, torch.float32), (analysis.T / (1 + shrinkage * k**2)).to(device, torch.float32)
