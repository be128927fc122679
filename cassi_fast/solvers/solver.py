"""The loop that every training-free method runs in: progress, the convergence stop and replay on a GPU."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from cassi_fast.ops.replay import Replay
from cassi_fast.physics.camera import CASSI, as_seen, flat_field

from .exposure import usual_peak

Result = TypeVar("Result")
Progress = Callable[[int, int], object]
State = tuple[Tensor, ...]  # the estimate (L, H, W) comes first


def tuned(value: Any) -> Any:
    """A setting that is no option of `cassi_fast.reconstruct`, but that a model which starts from the method saves."""
    return field(default=value, repr=False)


def constant(make: Callable[..., Result]) -> Callable[..., Result]:
    """``functools.cache`` for tensors. Those made for an export have no values, so they are not kept."""
    cached = functools.cache(make)
    return functools.wraps(make)(lambda *key: make(*key) if torch.compiler.is_exporting() else cached(*key))


class Problem(NamedTuple):
    """One frame to explain."""

    camera: CASSI
    y: Tensor
    gram: Tensor  # ΦΦᵀ, or a diagonal bound on it
    inverse: Tensor  # (ΦΦᵀ + penalty)⁻¹, limited at dim pixels and 0 at those left out

    def excess(self, cube: Tensor) -> Tensor:
        """Φcube − y."""
        return self.camera(cube).sub_(self.y)

    def back_project(self, cube: Tensor, image: Tensor, *, out: Tensor) -> Tensor:
        """cube + Φᵀimage."""
        return self.camera.back_project(cube[None], image[None], out=out[None])[0]


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A method's settings, which are the options of `cassi_fast.reconstruct`, and its iteration."""

    iterations: int = 100
    tolerance: float = 5e-4
    weight: float = 0.3
    decay: float = 1.0
    penalty: float = 0.0
    dim: float = tuned(0.015)  # pixels with less than this share of the largest ΦΦᵀ are mostly noise, and count less

    name: ClassVar[str]
    ROUND: ClassVar[int] = 10  # iterations between two looks at the estimate, each of which waits for a GPU
    replayable: ClassVar[bool] = True
    resists_outliers: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._require("iterations", whole=True)
        self._require("weight")
        self._require("decay")
        self._require("tolerance", zero=True)
        self._require("penalty", zero=True)

    def _require(self, name: str, *, whole: bool = False, zero: bool = False) -> None:
        value = getattr(self, name)
        is_number = isinstance(value, Integral if whole else Real) and math.isfinite(value)
        if not is_number or value < 0 or (value == 0 and not zero):
            kind = f"{'non-negative' if zero else 'positive'} {'integer' if whole else 'number'}"
            raise ValueError(f"expected {name} to be a {kind}, got {value!r}")

    def weights(self, bands: int) -> Tensor:
        """The prior's weight in each iteration and plane, (iterations, L)."""
        schedule = self.weight * self.decay ** torch.linspace(0, 1, self.iterations, dtype=torch.float32)
        return schedule[:, None].repeat(1, bands)

    @abstractmethod
    def start(self, problem: Problem, guess: Tensor) -> State: ...

    @abstractmethod
    def step(self, problem: Problem, state: State, weights: Tensor) -> State:
        """One iteration. It reuses the state's memory: fresh cubes would cost more in page faults than the work."""

    def revised(self, problem: Problem, estimate: Tensor, done: int) -> Problem:
        """The problem for the next round, after ``done`` iterations."""
        return problem


class Solver:
    """Runs a method on one frame after another, for cameras with the geometry of ``camera``."""

    def __init__(self, method: Method, camera: CASSI) -> None:
        self.method = method
        self._geometry = camera
        iterate = functools.partial(_iterate, method, camera)  # a bound method would tie the graphs into a cycle
        self._advance = Replay(iterate) if method.replayable else iterate

    def __call__(self, y: Tensor, mask: Tensor, valid: Tensor, progress: Progress | None = None) -> Tensor:
        """The cube (L, H, W) behind ``y``, of which only the first guess reads the pixels that are not ``valid``.

        ``mask`` has four axes. The weights suit a mask with a peak of 1 and a scene in about [0, 1];
        `cassi_fast.reconstruct` sees to both.
        """
        method, camera = self.method, self._geometry.with_mask(mask)
        gram = camera.gram_bound()[0]
        inverse = valid / (gram + method.penalty).clamp_min(_dim_level(gram, method.dim))
        problem = Problem(camera, y, gram, inverse)

        state = method.start(problem, _first_guess(camera, y, method.dim))
        previous = state[0].clone()
        done, current = 0, problem
        for weights in method.weights(camera.bands).to(y.device).split(method.ROUND):
            state = self._advance(mask, y, gram, current.inverse, weights, *state)
            done += len(weights)
            if method.tolerance and previous.sub_(state[0]).norm() <= method.tolerance * state[0].norm():
                done = method.iterations
            if progress:
                progress(done, method.iterations)
            if done == method.iterations:
                break
            previous.copy_(state[0])
            current = method.revised(problem, state[0], done)
        return state[0]


def _iterate(
    method: Method,
    geometry: CASSI,
    mask: Tensor,
    y: Tensor,
    gram: Tensor,
    inverse: Tensor,
    weights: Tensor,
    *state: Tensor,
) -> State:
    problem = Problem(geometry.with_mask(mask), y, gram, inverse)
    if torch.compiler.is_exporting():
        return _as_one_loop(method, problem, weights, state)
    for row in weights:
        state = method.step(problem, state, row)
    return state


def _as_one_loop(method: Method, problem: Problem, weights: Tensor, state: State) -> State:
    """Written out, the iterations would take minutes to export. A loop's body may not change or return its inputs."""

    def body(done: Tensor, *state: Tensor) -> State:
        after = method.step(problem, tuple(part.clone() for part in state), weights.index_select(0, done[None])[0])
        return done + 1, *(part.clone() for part in after)

    first = torch.zeros((), dtype=torch.int64, device=weights.device), *(part.clone() for part in state)
    return tuple(torch.while_loop(lambda done, *_: done < len(weights), body, first)[1:])


def _dim_level(light: Tensor, share: float) -> Tensor:
    return share * usual_peak(light[None])[0]


def _first_guess(camera: CASSI, y: Tensor, dim: float) -> Tensor:
    """Each voxel takes the grey level that its detector pixel reports. Unlike Φᵀy, this shows no mask pattern."""
    flat = flat_field(camera)[0]
    return as_seen(camera, y / flat.clamp_min(_dim_level(flat, dim)))
