"""`reconstruct`, and the `Reconstructor` that takes a batch of frames through a method."""

import contextlib
import functools
import logging
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from cassi_fast.ops.backends import existing_device
from cassi_fast.ops.replay import tensors_of
from cassi_fast.physics.camera import CASSI
from cassi_fast.solvers import Progress

from .checks import checked_frames, scaled_masks
from .choosing import Weights, choose_runner
from .inference import Fresh, Kept
from .runners import Learned

Array = TypeVar("Array", Tensor, np.ndarray)

PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

log = logging.getLogger(__name__)


def reconstruct(
    y: Array,
    camera: CASSI,
    *,
    method: str | None = None,
    weights: Weights | None = None,
    stages: int | None = None,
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
    reconstructor = _OneCall(camera, method=method, weights=weights, stages=stages, **options)
    return reconstructor(y, valid=valid, progress=progress)


class Reconstructor:
    """A method that is set up once for a camera, and then called on any number of measurements.

    Args:
        camera: later changes to its mask are followed.
        method: "ldm-dun", "tep-net", "spectral-tv", "gap-tv", "admm-tv", "twist" or "pnp". By default the network in
            ``weights``; without them the starter weights if they fit the camera and no ``options`` are given; and
            otherwise "spectral-tv".
        weights: a checkpoint's path, or any module with ``forward(y, camera)``. It runs in evaluation mode. Later
            changes to a model that is on ``device`` are followed.
        stages: for published checkpoints that do not record their number of stages.
        device: where to compute. By default a given model's device, or else a GPU if there is one.
        precision: "float32", "float16" or "bfloat16", for a network or denoiser. By default, as autocast says.
        options: the settings of a training-free method, such as ``iterations`` and ``weight``.

    Attributes:
        method: the method that was chosen.
        methods_used: the method behind each cube of the last call. A frame with sharp spectral lines gets "gap-tv" in
            place of "spectral-tv" or the starter weights.
    """

    _store = Fresh()

    def __init__(
        self,
        camera: CASSI,
        *,
        method: str | None = None,
        weights: Weights | None = None,
        stages: int | None = None,
        device: torch.device | str | None = None,
        precision: str | torch.dtype | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(camera, CASSI):
            raise TypeError(f"expected the camera to be a cassi_fast.CASSI, got {type(camera).__name__}")
        if 0 in camera.mask.shape:
            raise ValueError(f"expected a mask with pixels, got one of shape {tuple(camera.mask.shape)}")
        if precision not in (None, *PRECISIONS, *PRECISIONS.values()):
            raise ValueError(f"expected one of the precisions {', '.join(PRECISIONS)}, got {precision!r}")
        self.camera = camera
        self.device = _device(device, camera, weights)
        self._precision = PRECISIONS[precision] if isinstance(precision, str) else precision
        self._runner = choose_runner(camera, method, weights, stages, options, self.device, self._store)
        self.method, self.model = self._runner.method, self._runner.model
        self.methods_used: list[str] = []
        chosen: dict[str, Any] = {"method": self.method} if weights is None else {"weights": self.model}
        self._arguments = {"camera": camera, "precision": precision, "device": self.device, **chosen, **options}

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
        steps, together = self._runner.steps, self._runner.frames_at_once(self.device)
        methods_used: list[str] = []

        def report_from(frame: int, done: int, _: int) -> None:
            if progress:
                progress(frame * steps + done, len(frames) * steps)

        for first in range(0, len(frames), together):
            part = slice(first, first + together)
            mask_part = part if len(masks) > 1 else slice(1)
            report = functools.partial(report_from, first)
            with self.autocast():
                arguments = frames[part].to(self.device), masks[mask_part], usable[part].to(self.device)
                result, method = self._runner(*arguments, report)
            if method != self.method:
                log.warning("a frame has sharp spectral lines, so %s takes the place of %s", method, self.method)
            if not result.div_(mask_scales[mask_part]).sum((2, 3)).isfinite().all():
                raise ValueError(f"expected finite values from {method}, got NaN or infinity")
            cubes[part] = result
            methods_used += [method] * len(result)
            if self.model is not None:
                report(len(result), 1)

        self.methods_used = methods_used
        cubes = cubes if y.ndim == 3 else cubes[0]
        return cubes if isinstance(y, Tensor) else cubes.numpy()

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
