"""`reconstruct`, and its pipeline: check the input, scale the masks, check the cameras, align, run a method, report."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from cassi_fast.calibration import Finding
from cassi_fast.ops.backends import existing_device
from cassi_fast.ops.replay import tensors_of
from cassi_fast.physics.camera import CASSI
from cassi_fast.solvers import Progress, View
from cassi_fast.solvers.problem import Camera

from .alignment import Aligner, Follower
from .checking import Check, Checker
from .checks import scaled_masks
from .choosing import Weights, choose_runner
from .default import Default
from .inference import Fresh, Kept
from .reports import Report
from .runners import Learned
from .views import checked_cameras, checked_views

Array = TypeVar("Array", Tensor, np.ndarray)
Valid = Tensor | np.ndarray | Sequence[Tensor | np.ndarray | None] | None

PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def reconstruct(
    y: Array | Sequence[Array],
    camera: CASSI | Sequence[Camera],
    *,
    method: str | None = None,
    weights: Weights | None = None,
    stages: int | None = None,
    check: Check = None,
    valid: Valid = None,
    progress: Progress | None = None,
    **options: Any,
) -> Array:
    """The cube x behind the measurement ``y``, in its units: ``camera(x) ≈ y``. NumPy in, NumPy out.

    Lists of measurements and cameras are views of one scene, such as ``[y1, y2, rgb]`` and ``[coded1, coded2, side]``.
    The arguments are those of `Reconstructor` and of calling one. The last file's model is kept for the next call.

    >>> camera = CASSI(torch.rand(16, 16), bands=4)
    >>> reconstruct(camera(torch.ones(4, 16, 16)), camera, method="gap-tv").shape
    torch.Size([4, 16, 16])
    """
    reconstructor = _OneCall(camera, method=method, weights=weights, stages=stages, check=check, **options)
    return reconstructor(y, valid=valid, progress=progress)


class Reconstructor:
    """A method that is set up once for a camera, and then called on any number of measurements.

    Args:
        camera: or a list of them for several views of each scene, of which the first is a `CASSI`. Later changes to
            the masks are followed.
        method: "spectral-tv", "gap-tv", "admm-tv", "twist", "pnp" or a network's name. By default the network in
            ``weights``; without them the built-in "anycam"; and with ``options`` "spectral-tv". Unless they are named,
            those two give way to "gap-tv" for a frame that it clearly predicts better.
        weights: a checkpoint's path, or any module with ``forward(y, camera)``. It runs in evaluation mode. Later
            changes to a model that is on ``device`` are followed.
        stages: for published checkpoints that do not record their number of stages.
        check: whether to check the camera against each frame, correct it where the evidence is clear, and raise
            `CameraMismatch` if it does not belong to the frame. By default that is done unless a method, or weights of
            another network than "anycam", are named. With "once", optics that one frame has shown are kept for all
            later ones that they fit.
        despike: whether to leave out each frame's hot and dead pixels. A lone point of one band looks like one.
        sequence: whether the frames, within a batch and from call to call, are one recording. The camera is then
            checked against the first of them only.
        temporal: such a sequence, in which each frame also builds on the cube of the last, unless there is a cut.
        device: where to compute. By default a given model's device, or else a GPU if there is one.
        precision: "float32", "float16" or "bfloat16", for a network or denoiser. By default, as autocast says.
        options: the settings of a training-free method, such as ``iterations`` and ``weight``.

    Attributes:
        method: the method that was chosen.
        reports: a `Report` on each cube of the last call.
    """

    _store = Fresh()

    def __init__(
        self,
        camera: CASSI | Sequence[Camera],
        *,
        method: str | None = None,
        weights: Weights | None = None,
        stages: int | None = None,
        check: Check = None,
        despike: bool = True,
        sequence: bool = False,
        temporal: bool = False,
        device: torch.device | str | None = None,
        precision: str | torch.dtype | None = None,
        **options: Any,
    ) -> None:
        self._cameras = first, *others = checked_cameras(camera)
        assert isinstance(first, CASSI)
        if precision not in (None, *PRECISIONS, *PRECISIONS.values()):
            raise ValueError(f"expected one of the precisions {', '.join(PRECISIONS)}, got {precision!r}")
        if check not in (None, True, False, "once"):
            raise ValueError(f"expected check to be True, False or 'once', got {check!r}")
        self.camera, self._first, self._temporal = camera, first, temporal
        self.device = _device(device, first, weights)
        self._precision = PRECISIONS[precision] if isinstance(precision, str) else precision
        self._runner = choose_runner(first, method, weights, stages, options, self.device, self._store)
        self.method, self.model = self._runner.method, self._runner.model
        if others and not self._runner.takes_views:
            raise ValueError(f"expected one view for {self.method}, which takes no more, got {1 + len(others)}")
        if temporal and not self._runner.takes_start:
            raise ValueError(f"expected a method that can build on the last frame, got {self.method}")

        is_default = method is None and (weights is None or isinstance(self._runner, Default))
        checks, sequence = is_default if check is None else check, sequence or temporal
        level = logging.WARNING if check is None else logging.INFO  # nobody asked for a correction
        optics = self._runner.takes_optics
        self._checkers = [
            Checker(checks, despike=despike, sequence=sequence, optics=optics, level=level) for _ in self._cameras
        ]
        self._aligner = Aligner(trusted=check is False, remembers=sequence or check == "once")
        self._follower = Follower()
        self._together = 1 if checks or others or temporal else self._runner.frames_at_once(self.device)
        self.reports: list[Report] = []
        chosen: dict[str, Any] = {"method": method, "weights": None if weights is None else self.model, "check": check}
        chosen |= {"sequence": sequence, "temporal": temporal, "precision": precision, "device": self.device}
        self._arguments = {"camera": camera, "despike": despike, **chosen, **options}

    @property
    def methods_used(self) -> list[str]:
        """The method behind each cube of the last call. The default gives a few frames to "gap-tv"."""
        return [report.method for report in self.reports]

    def restart(self) -> None:
        """Makes the next frame the first of a new sequence."""
        self._follower = Follower()
        for checker in self._checkers:
            checker.restart()

    @torch.no_grad()
    def __call__(self, y: Array | Sequence[Array], *, valid: Valid = None, progress: Progress | None = None) -> Array:
        """The float32 cubes (B, L, H, W), on the device that ``y`` is on.

        Args:
            y: plain band sums (B, H, W') of any real dtype, in any units. The batch may be left out. For a list of
                cameras this is a list too, in which a side camera has images (B, C, h, w) of any size.
            valid: false at detector pixels to leave out, such as dead or saturated ones: (H, W') or (B, H, W').
                For a list of cameras it is a list, with None for a view that has no such pixels.
            progress: called as ``progress(done, total)``.
        """
        as_list = isinstance(self.camera, list | tuple)
        batches = checked_views(y, valid, self._cameras, as_list)
        count, steps = len(batches[0].y), self._runner.steps
        masks = [
            scaled_masks(camera, count, self._runner.mask_peaks, self.device) if isinstance(camera, CASSI) else None
            for camera in self._cameras
        ]
        cubes = batches[0].y.new_empty(count, self._first.bands, *self._first.scene_shape)
        reports: list[Report] = []

        def advance_from(frame: int, done: int, total: int) -> None:
            if progress:
                progress(frame * steps + done * steps // total, count * steps)

        for first in range(0, count, self._together):
            part, advance = slice(first, first + self._together), functools.partial(advance_from, first)
            scaled = [_scaled(batch, own, part, self.device) for batch, own in zip(batches, masks, strict=True)]
            views, units = zip(*scaled, strict=True)
            cubes[part], more = self._run(views, units, advance, cubes.device)
            reports += more
            if self.model is not None:
                advance(len(more), 1)

        self.reports = reports
        given: Any = y[0] if as_list else y
        cubes = cubes if given.ndim == 3 else cubes[0]
        return cubes if isinstance(given, Tensor) else cubes.numpy()  # type: ignore[return-value]

    def _run(
        self, views: Sequence[View], units: Sequence[Tensor], progress: Progress, home: torch.device
    ) -> tuple[Tensor, list[Report]]:
        """The pipeline, for views whose masks were divided by ``units``. The reports' residuals go ``home``."""
        findings: Sequence[Finding | None]
        checked = zip(self._checkers, views, strict=True)
        views, findings = zip(*(checker(view) for checker, view in checked), strict=True)
        with torch.autocast(self.device.type, enabled=False):
            start = self._follower.start(views[0]) if self._temporal else None
            aligned = self._aligner(views, units, start)
        views = [views[0], *(view for view, _ in aligned)]
        with self.autocast():
            cubes, method = self._runner(views, start, progress)
        if not (cubes.sum((2, 3), keepdim=True) / units[0]).isfinite().all():
            raise ValueError(f"expected finite values from {method}, got NaN or infinity")
        if self._temporal:
            self._follower.keep(cubes)

        def reported(index: int, **more: Any) -> list[Report]:
            camera, y, valid = views[index]
            residuals = (y - camera(cubes)).mul_(valid).to(home)
            return [Report.of(method, findings[index], *pair, **more) for pair in zip(y, residuals, strict=True)]

        others = tuple(reported(index, alignment=alignment)[0] for index, (_, alignment) in enumerate(aligned, 1))
        reports = reported(0, followed=start is not None, others=others)
        return cubes.div_(units[0]), reports

    @torch.no_grad()
    def as_published(self, y: Tensor) -> Tensor:
        """A network's own cube for one frame: the benchmark's protocol does not adjust the exposure of dark scenes."""
        if not isinstance(self._runner, Learned) or self._runner.scales_by_peak:
            return self(y)
        with self.autocast():
            frame, camera = y[None].to(self.device), self._first.with_mask(self._first.mask.to(self.device))
            return self._runner.inference([View(camera, frame, torch.ones_like(frame, dtype=torch.bool))])[0].to(
                y.device
            )

    def __getstate__(self) -> dict[str, Any]:
        return self._arguments

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        """A copy is set up afresh, since CUDA graphs belong to their own tensors."""
        Reconstructor.__init__(self, **arguments)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """The context that gives ``precision``."""
        if self._precision is None:
            return contextlib.nullcontext()
        half = self._precision != torch.float32
        return torch.autocast(self.device.type, self._precision if half else None, enabled=half)


class _OneCall(Reconstructor):
    """Nobody gets to see or change its model, so that can be kept."""

    _store = Kept()


def _scaled(batch: View, masks: tuple[Tensor, Tensor] | None, part: slice, device: torch.device) -> tuple[View, Tensor]:
    """Some of a batch on the device, through its scaled ``masks`` if it has any, and what those were divided by."""
    view = View(batch.camera, batch.y[part].to(device), batch.valid[part].to(device))
    if masks is None:
        return view, view.y.new_ones(())
    mask, unit = (tensor[part] if len(tensor) > 1 else tensor for tensor in masks)
    return view._replace(camera=batch.shot.with_mask(mask)), unit


def _device(device: torch.device | str | None, camera: CASSI, weights: Weights | None) -> torch.device:
    if device is not None:
        return existing_device(device)
    if isinstance(weights, nn.Module):
        return next(iter(tensors_of(weights)), camera.mask).device
    return existing_device("cuda") if camera.mask.is_cpu and torch.cuda.is_available() else camera.mask.device
