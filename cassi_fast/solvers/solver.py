"""The loop that every training-free method runs in: progress, the convergence stop and replay on a GPU."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from cassi_fast.ops.replay import Replay

from .problem import (
    Camera,
    Problem,
    Term,
    View,
    first_guess,
    geometry_of,
    tensor_of,
    terms_of,
    tinted_guess,
    with_tensor,
)

Result = TypeVar("Result")
Progress = Callable[[int, int], object]
State = tuple[Tensor, ...]  # the estimate (L, H, W) comes first

FOLLOWING = 0.2  # of the iterations are left for a frame that builds on the last
TRUST = 0.99  # in a start. The prior sees the rest of it, so that errors do not pile up over many frames.
GROUND = 0.25


def tuned(value: Any) -> Any:
    """A setting that is no option of `cassi_fast.reconstruct`, but that a model which starts from the method saves."""
    return field(default=value, repr=False)


def constant(make: Callable[..., Result]) -> Callable[..., Result]:
    """``functools.cache`` for tensors. Those made for an export have no values, so they are not kept."""
    cached = functools.cache(make)
    return functools.wraps(make)(lambda *key: make(*key) if torch.compiler.is_exporting() else cached(*key))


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
    TINTED: ClassVar[bool] = False  # its first guess
    replayable: ClassVar[bool] = True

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

    def weights(self, bands: int, done: int = 0) -> Tensor:
        """The prior's weight for each plane, in each iteration of the round that follows ``done`` of them."""
        count, last = min(self.ROUND, self.iterations - done), max(self.iterations - 1, 1)
        shares = torch.linspace(done / last, (done + count - 1) / last, count, dtype=torch.float32)
        return (self.weight * self.decay**shares)[:, None].repeat(1, bands)

    def guided(self) -> Self:
        """The settings for a scene with a side image."""
        return self

    def following(self) -> Self:
        """The settings for a cube's difference from a start that is nearly right."""
        return replace(self, iterations=math.ceil(FOLLOWING * self.iterations), weight=self.weight * self.decay**0.3)

    @abstractmethod
    def start(self, problem: Problem, guess: Tensor) -> State: ...

    @abstractmethod
    def step(self, problem: Problem, state: State, weights: Tensor) -> State:
        """One iteration. It reuses the state's memory: fresh cubes would cost more in page faults than the work."""

    def settle(self, problem: Problem, state: State) -> None:  # noqa: B027
        """Puts the estimate into the state's first tensor, if `step` does not keep it there."""


class Solver:
    """Runs a method on one scene after another."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self._geometries: list[object] = []
        self._advance: Callable[..., State]

    def __call__(self, views: Sequence[View], start: Tensor | None = None, progress: Progress | None = None) -> Tensor:
        """The cube (L, H, W) behind views of one sample. Only the first guess reads pixels that are not valid.

        With a ``start``, the prior judges only the cube's difference from that, so all that it knew is kept.
        The weights suit masks with a peak of 1 and a scene in about [0, 1]; `cassi_fast.reconstruct` sees to both.
        """
        method, bands = self.method, views[0].camera.bands
        terms = terms_of(views, method.penalty, method.dim)
        self._set_up([term.camera for term in terms])
        if start is None:
            guess, base = (tinted_guess if method.TINTED else first_guess)(views[0], method.dim), None
        else:  # the difference is solved for on a grey ground, since priors expect light
            base = TRUST * start - GROUND
            guess, terms = start - base, [term._replace(y=term.excess(base).neg_()) for term in terms]
        state = method.start(Problem(terms), guess)
        previous = state[0].clone()
        tensors = [tensor for camera, *images in terms for tensor in (tensor_of(camera), *images)]
        for before in range(0, method.iterations, method.ROUND):
            weights = method.weights(bands, before).to(previous.device)
            state = self._advance(weights, *tensors, *state)
            done = before + len(weights)
            if method.tolerance and previous.sub_(state[0]).norm() <= method.tolerance * state[0].norm():
                done = method.iterations
            if progress:
                progress(done, method.iterations)
            if done == method.iterations:
                break
            previous.copy_(state[0])
        return state[0] if base is None else base.add_(state[0]).clamp_min_(0)

    def _set_up(self, cameras: Sequence[Camera]) -> None:
        """A graph reads the present masks, but holds on to the rest of the cameras."""
        if (geometries := [*map(geometry_of, cameras)]) != self._geometries:
            iterate = functools.partial(_iterate, self.method, cameras)  # a bound method would make a cycle
            self._geometries, self._advance = [*geometries], Replay(iterate) if self.method.replayable else iterate


def _iterate(method: Method, cameras: Sequence[Camera], weights: Tensor, *tensors: Tensor) -> State:
    """``tensors`` are those of each term, and then the state."""
    rest = iter(tensors)
    terms = [Term(with_tensor(camera, next(rest)), next(rest), next(rest), next(rest)) for camera in cameras]
    state = tuple(rest)
    problem = Problem(terms, torch.empty_like(state[0]) if len(terms) > 1 else None)
    if torch.compiler.is_exporting():
        return _as_one_loop(method, problem, weights, state)
    for row in weights:
        state = method.step(problem, state, row)
    method.settle(problem, state)
    return state


def _as_one_loop(method: Method, problem: Problem, weights: Tensor, state: State) -> State:
    """Written out, the iterations would take minutes to export. A loop's body may not change or return its inputs."""

    def body(done: Tensor, *state: Tensor) -> State:
        after = method.step(problem, tuple(part.clone() for part in state), weights.index_select(0, done[None])[0])
        return done + 1, *(part.clone() for part in after)

    first = torch.zeros((), dtype=torch.int64, device=weights.device), *(part.clone() for part in state)
    return tuple(torch.while_loop(lambda done, *_: done < len(weights), body, first)[1:])
