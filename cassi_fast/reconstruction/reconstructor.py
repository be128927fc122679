"""`reconstruct`, and its pipeline: check the input, scale the mask, check the camera, run the method, report."""

import contextlib
import functools
import logging
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from cassi_fast.calibration import Correction, Finding, check_camera, without_bad_pixels
from cassi_fast.ops.backends import existing_device
from cassi_fast.ops.replay import tensors_of
from cassi_fast.physics.camera import CASSI
from cassi_fast.solvers import Progress, View

from .checks import check_is_camera, checked_frames, scaled_masks
from .choosing import Weights, choose_runner
from .inference import Fresh, Kept
from .reports import Report
from .runners import Learned

Array = TypeVar("Array", Tensor, np.ndarray)
Check = bool | Literal["once"] | None

PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

log = logging.getLogger(__name__)


def reconstruct(
    y: Array,
    camera: CASSI,
    *,
    method: str | None = None,
    weights: Weights | None = None,
    stages: int | None = None,
    check: Check = None,
    valid: Tensor | np.ndarray | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Array:
    """The cube x behind the measurement ``y``, in its units: ``camera(x) ≈ y``. NumPy in, NumPy out.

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
        camera: later changes to its mask are followed.
        method: "spectral-tv", "gap-tv", "admm-tv", "twist", "pnp" or a network's name. By default the network in
            ``weights``; without them the starter weights if they fit the camera and no ``options`` are given; and
            otherwise "spectral-tv".
        weights: a checkpoint's path, or any module with ``forward(y, camera)``. It runs in evaluation mode. Later
            changes to a model that is on ``device`` are followed.
        stages: for published checkpoints that do not record their number of stages.
        check: whether to check the camera against each frame, correct it where the evidence is clear, and raise
            `CameraMismatch` if it does not belong to the frame. By default that is done unless a method or weights are
            named. With "once", optics that one frame has shown are kept for all later ones that they fit.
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
        camera: CASSI,
        *,
        method: str | None = None,
        weights: Weights | None = None,
        stages: int | None = None,
        check: Check = None,
        device: torch.device | str | None = None,
        precision: str | torch.dtype | None = None,
        **options: Any,
    ) -> None:
        check_is_camera(camera)
        if precision not in (None, *PRECISIONS, *PRECISIONS.values()):
            raise ValueError(f"expected one of the precisions {', '.join(PRECISIONS)}, got {precision!r}")
        if check not in (None, True, False, "once"):
            raise ValueError(f"expected check to be True, False or 'once', got {check!r}")
        self.camera = camera
        self._check = method is None and weights is None if check is None else check
        self._known = Correction()
        self.device = _device(device, camera, weights)
        self._precision = PRECISIONS[precision] if isinstance(precision, str) else precision
        self._runner = choose_runner(camera, method, weights, stages, options, self.device, self._store)
        self.method, self.model = self._runner.method, self._runner.model
        self.reports: list[Report] = []
        chosen = {"method": method, "weights": None if weights is None else self.model, "check": check}
        self._arguments = {"camera": camera, "precision": precision, "device": self.device, **chosen, **options}

    @property
    def methods_used(self) -> list[str]:
        """The method behind each cube of the last call. The default gives a frame with spectral lines to "gap-tv"."""
        return [report.method for report in self.reports]

    @torch.no_grad()
    def __call__(
        self, y: Array, *, valid: Tensor | np.ndarray | None = None, progress: Progress | None = None
    ) -> Array:
        """The float32 cubes (B, L, H, W), on the device that ``y`` is on.

        Args:
            y: plain band sums (B, H, W') of any real dtype, in any units. The batch may be left out.
            valid: false at detector pixels to leave out, such as dead or saturated ones: (H, W') or (B, H, W').
            progress: called as ``progress(done, total)``.
        """
        frames, usable = checked_frames(y, valid, self.camera)
        masks, mask_scales = scaled_masks(self.camera, len(frames), self._runner.mask_peaks, self.device)
        cubes = frames.new_empty(len(frames), self.camera.bands, *self.camera.scene_shape)
        steps, together = self._runner.steps, 1 if self._check else self._runner.frames_at_once(self.device)
        reports: list[Report] = []

        def advance_from(frame: int, done: int, _: int) -> None:
            if progress:
                progress(frame * steps + done, len(frames) * steps)

        for first in range(0, len(frames), together):
            part = slice(first, first + together)
            mask_part = part if len(masks) > 1 else slice(1)
            advance = functools.partial(advance_from, first)
            frame, kept = frames[part].to(self.device), usable[part].to(self.device)
            frame, kept, camera, finding = self._corrected(frame, kept, self.camera.with_mask(masks[mask_part]))
            with self.autocast():
                result, method = self._runner([View(camera, frame, kept)], None, advance)
            residuals = (frame - camera(result)).mul_(kept).to(frames.device)
            if not result.div_(mask_scales[mask_part]).sum((2, 3)).isfinite().all():
                raise ValueError(f"expected finite values from {method}, got NaN or infinity")
            cubes[part] = result
            reports += [Report.of(method, finding, *pair) for pair in zip(frame, residuals, strict=True)]
            if self.model is not None:
                advance(len(result), 1)

        self.reports = reports
        cubes = cubes if y.ndim == 3 else cubes[0]
        return cubes if isinstance(y, Tensor) else cubes.numpy()

    def _corrected(self, y: Tensor, valid: Tensor, camera: CASSI) -> tuple[Tensor, Tensor, CASSI, Finding | None]:
        """The frame without its pedestal, its usable pixels, the camera that really took it, and the evidence."""
        y, valid = without_bad_pixels(y, valid, camera)
        finding = check_camera(y[0], valid[0], camera, self._known) if self._check else None
        if finding is None or not (correction := finding.correction):
            return y, valid, camera, finding
        was_asked_for = self._arguments["check"] is not None
        log.log(logging.INFO if was_asked_for else logging.WARNING, "the camera was corrected: %s", finding)
        if self._check == "once":
            self._known = correction.optics
        camera = correction.applied_to(camera) if self._runner.takes_optics else correction.folded_into(camera)
        valid = valid if camera.blind is None else valid & ~camera.blind
        return (y - correction.pedestal).mul_(valid), valid, camera, finding

    @torch.no_grad()
    def as_published(self, y: Tensor) -> Tensor:
        """A network's own cube for one frame: the benchmark's protocol does not adjust the exposure of dark scenes."""
        if not isinstance(self._runner, Learned) or self._runner.scales_by_peak:
            return self(y)
        with self.autocast():
            return self._runner.inference(y[None].to(self.device), self.camera.mask.to(self.device))[0].to(y.device)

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


def _device(device: torch.device | str | None, camera: CASSI, weights: Weights | None) -> torch.device:
    if device is not None:
        return existing_device(device)
    if isinstance(weights, nn.Module):
        return next(iter(tensors_of(weights)), camera.mask).device
    return existing_device("cuda") if camera.mask.is_cpu and torch.cuda.is_available() else camera.mask.device
