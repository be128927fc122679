"""Two ways to hold the iterates of a method that smooths a few spectral components. Both give the same numbers.

An iteration clamps the smoothed components' bands at zero, and goes on from a point *ahead* of that estimate.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cassi_fast.ops import band_mixing
from cassi_fast.physics.camera import CASSI

from .problem import Problem
from .solver import State


class Transforms(NamedTuple):
    analysis: Tensor  # (K, L)
    synthesis: Tensor  # (L, K)


class AsCubes(NamedTuple):
    """For any views, on any device."""

    estimate: Tensor
    ahead: Tensor
    spare: Tensor
    components: Tensor

    @classmethod
    def start(cls, problem: Problem, transforms: Transforms, guess: Tensor) -> State:
        return guess, guess.clone(), torch.empty_like(guess), torch.empty_like(guess[: len(transforms.analysis)])

    @property
    def smoothed(self) -> Tensor:
        return self.spare[: len(self.components)]

    def excesses(self, problem: Problem) -> list[Tensor]:
        return [term.excess(self.ahead) for term in problem.terms]

    def pulled(self, problem: Problem, transforms: Transforms, images: Sequence[Tensor]) -> Tensor:
        """The components of the point ahead plus Φᵀimages."""
        cube = problem.back_project(self.ahead, images, out=self.spare)
        return band_mixing.mix(transforms.analysis, cube, out=self.components)

    def advance(self, problem: Problem, transforms: Transforms, momentum: float) -> None:
        estimate, ahead = self.estimate, self.ahead
        band_mixing.mix_and_extrapolate(transforms.synthesis, self.smoothed, momentum, estimate=estimate, ahead=ahead)

    def settle(self, transforms: Transforms) -> None:
        """Brings ``estimate`` up to date."""


class AsComponents(NamedTuple):
    """For one plain shot on a CPU. All but the clamp is linear, so the cubes' components and frames are enough."""

    estimate: Tensor
    latest: Tensor
    ahead: Tensor
    smoothed: Tensor
    frame: Tensor  # of the estimate,
    frame_ahead: Tensor  # and of the point ahead

    @classmethod
    def start(cls, problem: Problem, transforms: Transforms, guess: Tensor) -> State:
        latest = band_mixing.mix(transforms.analysis, guess, out=torch.empty_like(guess[: len(transforms.analysis)]))
        frame = problem.terms[0].camera(guess)
        return guess, latest, latest.clone(), torch.empty_like(latest), frame, frame.clone()

    def excesses(self, problem: Problem) -> list[Tensor]:
        return [self.frame_ahead.sub_(problem.terms[0].y)]

    def pulled(self, problem: Problem, transforms: Transforms, images: Sequence[Tensor]) -> Tensor:
        shot = _mask_and_offsets(problem)
        image = images[0].contiguous()[None]
        band_mixing.back_project_components(transforms.analysis, image, *shot, self.ahead)
        return self.ahead

    def advance(self, problem: Problem, transforms: Transforms, momentum: float) -> None:
        given = transforms.synthesis, transforms.analysis, self.smoothed, *_mask_and_offsets(problem), momentum
        self.frame_ahead.copy_(self.frame)
        results = self.frame[None], self.latest, self.ahead
        band_mixing.measure_components(*given, *results)
        self.frame_ahead.lerp_(self.frame, 1 + momentum)

    def settle(self, transforms: Transforms) -> None:
        band_mixing.mix(transforms.synthesis, self.smoothed, out=self.estimate).clamp_min_(0)


def form_for(problem: Problem) -> type[AsCubes | AsComponents]:
    (camera, y, *_), *others = problem.terms
    is_plain = isinstance(camera, CASSI) and camera.axis == "width" and not (camera.optics or camera.sheared or others)
    is_native = type(y) is Tensor and band_mixing.is_native(y) and not torch.compiler.is_compiling()
    return AsComponents if is_plain and is_native and _mask_and_offsets(problem)[0].stride(2) == 1 else AsCubes


def _mask_and_offsets(problem: Problem) -> tuple[Tensor, Sequence[float]]:
    camera = problem.terms[0].camera
    assert isinstance(camera, CASSI)
    return camera.window_mask()[0].expand(camera.bands, -1, -1), camera.offsets
