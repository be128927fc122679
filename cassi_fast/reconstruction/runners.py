"""Brings frames into the range that a solver or a network expects, runs it, and restores their units."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cassi_fast.models.interface import config_of, uncompiled
from cassi_fast.models.registry import NETWORKS
from cassi_fast.models.warm_start import WarmStarted
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.side_camera import SideCamera
from cassi_fast.solvers import DEFAULT_METHOD, METHODS, Method, Progress, Solver, View
from cassi_fast.solvers.exposure import TYPICAL_BRIGHTNESS, Range, brightness, divisor, eased_divisor, filled, peak

from .inference import GPU_VOXELS, Inference


class Runner(ABC):
    method: str
    model: nn.Module | None = None
    steps = 1  # what one frame counts in the progress
    # Masks with such a peak and frames of such a brightness are not scaled. Built-in methods have no published scores
    # to reproduce, so they scale everything and give one result at every exposure.
    mask_peaks: Range | None = None
    brightnesses: Range | None = None
    takes_views = False  # several of them
    takes_start = False
    takes_optics = False  # else a correction's blur and tilt go into the mask, which any network reads

    def frames_at_once(self, device: torch.device) -> int:
        return 1

    @abstractmethod
    def __call__(
        self, views: Sequence[View], start: Tensor | None = None, progress: Progress | None = None
    ) -> tuple[Tensor, str]:
        """The cubes (B, L, H, W) behind a batch of scenes, and the method that they came from.

        The first view is coded. In each, ``camera(cubes) ≈ y`` where that is valid, and y is 0 elsewhere.
        ``start`` are the cubes of the frames before, moved to where the scene now is. They may be overwritten.
        """


class TrainingFree(Runner):
    takes_views = takes_start = takes_optics = True

    def __init__(self, settings: Method) -> None:
        self.method, self.steps, self._settings = settings.name, settings.iterations, settings
        self._solvers: dict[tuple[bool, bool], Solver] = {}

    def _solver(self, is_guided: bool, follows: bool) -> Solver:
        settings = self._settings.guided() if is_guided else self._settings
        return self._solvers.setdefault((is_guided, follows), Solver(settings.following() if follows else settings))

    def __call__(
        self, views: Sequence[View], start: Tensor | None = None, progress: Progress | None = None
    ) -> tuple[Tensor, str]:
        camera, (_, y, valid) = views[0].shot, views[0]
        level = brightness(y, camera, valid)[0]
        scale = divisor(level, TYPICAL_BRIGHTNESS)
        scaled = [view._replace(y=view.y / scale) for view in (View(camera, filled(y, valid), valid), *views[1:])]
        solver = self._solver(any(isinstance(view.camera, SideCamera) for view in views), start is not None)
        cube = solver(scaled, None if start is None else start[0].div_(scale), progress)
        return cube.mul_(scale * (level > 0))[None], self.method


def method_name(model: nn.Module) -> str:
    """The name of one of our networks, or else that of the model's class."""
    model = uncompiled(model)
    model = model.network if isinstance(model, WarmStarted) else model
    return next((name for name, network in NETWORKS.items() if isinstance(model, network)), type(model).__name__)


class AnyCamera(Runner):
    """A network that takes the views as they are."""

    REFRESH = 10  # every so many frames of a sequence are half solved afresh, or the prior's bias would add up
    takes_views = takes_start = takes_optics = True

    def __init__(self, model: nn.Module, inference: Inference) -> None:
        self.model, self.method, self._inference = model, method_name(model), inference
        self._followed = 0

    def __call__(
        self, views: Sequence[View], start: Tensor | None = None, progress: Progress | None = None
    ) -> tuple[Tensor, str]:
        cubes, self._followed = self._inference(views, start), 0 if start is None else self._followed + 1
        if self._followed and not self._followed % self.REFRESH:
            cubes = cubes.lerp(self._inference(views), 0.5)
        return cubes, self.method


class Learned(Runner):
    """Input like that of the published training reaches the model unchanged."""

    model: nn.Module
    mask_peaks: Range | None = (0.5, 1.5)
    brightnesses: Range | None = (0.08, 1.1)

    def __init__(self, model: nn.Module, camera: CASSI, inference: Inference) -> None:
        self.model, self.method, self.inference = model, method_name(model), inference
        self._camera, self._solve = camera, TrainingFree(METHODS[DEFAULT_METHOD]())
        self.scales_by_peak = (config := config_of(model)) is not None and config.scaling == "peak"

    def frames_at_once(self, device: torch.device) -> int:
        height, width = self._camera.scene_shape
        return 1 if device.type == "cpu" else max(1, GPU_VOXELS // (self._camera.bands * height * width))

    def __call__(
        self, views: Sequence[View], start: Tensor | None = None, progress: Progress | None = None
    ) -> tuple[Tensor, str]:
        camera, ((_, y, valid),) = views[0].shot, views
        if not valid.all():
            # A network cannot skip pixels, and their neighbours saw other parts of the mask: a solver predicts them.
            cameras = map(camera.with_mask, camera.mask.expand(len(y), -1, -1, -1).split(1))
            solved = [
                self._solve([View(*sample)])[0] for sample in zip(cameras, y.split(1), valid.split(1), strict=True)
            ]
            y = torch.where(valid, y, camera(torch.cat(solved)))
        return self._infer(y, camera), self.method

    def _infer(self, y: Tensor, camera: CASSI) -> Tensor:
        by_peak, whole = self.scales_by_peak, torch.ones_like(y, dtype=torch.bool)
        level = peak(y.abs()) if by_peak else brightness(y, camera, whole)
        scale = divisor(level, 1) if by_peak else eased_divisor(level, TYPICAL_BRIGHTNESS, self.brightnesses)
        y = y / scale
        cubes = self.inference([View(camera, y, whole)])
        if by_peak:  # the network never saw the exposure, so the gain that explains y best restores it
            predicted = camera(cubes)
            fit, energy = ((predicted * other).sum((1, 2), keepdim=True) for other in (y, predicted))
            scale = scale * fit / divisor(energy, 1)
        return cubes * (scale * (level > 0))[:, None]  # not in place: a model may return a view of anything
