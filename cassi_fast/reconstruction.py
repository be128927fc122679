"""From measurements to cubes, by any method, at any exposure."""

import contextlib
import copy
import dataclasses
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

import cassi_fast
from cassi_fast import solvers
from cassi_fast.ops.replay import Replay, tensors_of
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.checks import four_axes
from cassi_fast.solvers import Progress, Solver
from cassi_fast.solvers.exposure import TYPICAL_BRIGHTNESS, brightness, divisor, peak, usual_peak

Array = TypeVar("Array", Tensor, np.ndarray)
Weights = str | os.PathLike[str] | nn.Module

# By name, so that training-free methods do not import the models.
NETWORKS = {"ldm-dun": "LDMDUN", "tep-net": "TEPNet"}
METHODS = (*NETWORKS, *solvers.METHODS)
PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
STARTER_WEIGHTS = Path(__file__).parent / "weights" / "starter.safetensors"

# What networks meet in training. Input within these ranges reaches a caller's network unchanged.
TRAINED_MASK_PEAKS = (0.5, 1.5)
TRAINED_BRIGHTNESS = (0.08, 1.1)
# A pixel that a solver misses by this share of the frame's brightest value is hot or dead.
OUTLIER = 0.1
# A GPU is given as many frames at once as make this many voxels. Beyond it, launches no longer count.
GPU_VOXELS = 2**25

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

    The arguments are those of `Reconstructor` and of calling one.

    >>> camera = CASSI(torch.rand(16, 16), bands=4)
    >>> reconstruct(camera(torch.ones(4, 16, 16)), camera, method="gap-tv").shape
    torch.Size([4, 16, 16])
    """
    reconstructor = Reconstructor(camera, method=method, weights=weights, stages=stages, **options)
    return reconstructor(y, valid=valid, progress=progress)


class Reconstructor:
    """A method that is set up once for a camera, and then called on any number of measurements.

    Args:
        camera: later changes to its mask are followed.
        method: one of `METHODS`. By default the network in ``weights``; without them the starter weights if they fit
            the camera and no ``options`` are given; and otherwise "spectral-tv".
        weights: a checkpoint's path, or a model. Later changes to a model that is on ``device`` are followed.
        stages: for published checkpoints that do not record their number of stages.
        device: where to compute. By default a given model's device, or else a GPU if there is one.
        precision: "float32", "float16" or "bfloat16", for a network or denoiser. By default, as autocast says.
        options: the settings of a training-free method, such as ``iterations`` and ``weight``.
    """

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
        if method is not None and method not in METHODS:
            raise ValueError(f"expected one of the methods {', '.join(METHODS)}, got {method!r}")
        if precision not in (None, *PRECISIONS, *PRECISIONS.values()):
            raise ValueError(f"expected one of the precisions {', '.join(PRECISIONS)}, got {precision!r}")
        self.camera = camera
        self.device = _device(device, camera, weights)
        self._precision = PRECISIONS[precision] if isinstance(precision, str) else precision

        # Built-in methods have no published scores to reproduce, so they give one result at every exposure.
        self._as_published = weights is not None
        self.model = _network(camera, method, weights, stages, options, self.device)
        if self.model is None:
            self.method = method or solvers.DEFAULT_METHOD
            self._solver = Solver(_settings(self.method, options), camera)
        else:
            self.method = _method_of(self.model)
            self._solver = Solver(_settings(solvers.DEFAULT_METHOD, {}), camera)  # see `_run_network`
            model = self.model
            self._forward = lambda y, mask: model(y, camera.with_mask(mask))
            self._replayed = Replay(self._forward, reads=lambda: tensors_of(model))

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
        frames, usable = _checked_frames(y, valid, self.camera)
        masks, mask_scales = self._scaled_masks(len(frames))
        cubes = frames.new_empty(len(frames), self.camera.bands, *self.camera.scene_shape)
        steps = 1 if self.model else self._solver.method.iterations
        together = max(1, GPU_VOXELS // cubes.shape[1:].numel()) if self.model and self.device.type != "cpu" else 1

        def report_from(frame: int, done: int, _: int) -> None:
            if progress:
                progress(frame * steps + done, len(frames) * steps)

        for first in range(0, len(frames), together):
            part = slice(first, first + together)
            mask_part = part if len(masks) > 1 else slice(1)
            report = functools.partial(report_from, first)
            arguments = frames[part].to(self.device), masks[mask_part], usable[part].to(self.device)
            with self._autocast():
                result = self._run_network(*arguments) if self.model else self._solve(*arguments, report)[0]
            if not result.div_(mask_scales[mask_part]).sum((2, 3)).isfinite().all():
                raise ValueError(f"expected finite values from {self.method}, got NaN or infinity")
            cubes[part] = result
            if self.model:
                report(len(result), 1)

        cubes = cubes if y.ndim == 3 else cubes[0]
        return cubes if isinstance(y, Tensor) else cubes.numpy()

    def _scaled_masks(self, frames: int) -> tuple[Tensor, Tensor]:
        """The camera's present masks within the method's range, with four axes, and what they were divided by."""
        masks = four_axes(self.camera.mask).to(self.device, torch.float32)
        if len(masks) not in (1, frames):
            raise ValueError(f"expected a measurement for each of {len(masks)} masks, got {frames}")
        if not masks.isfinite().all():
            raise ValueError("expected a finite mask, got NaN or infinity")
        peaks = usual_peak(self.camera.with_mask(masks).window_mask())
        if not (peaks > 0).all():
            raise ValueError("expected a mask that lets light through, got one with no positive value")
        scales = divisor(peaks, 1, TRAINED_MASK_PEAKS if self._as_published else None)
        return masks / scales, scales

    def _solve(self, y: Tensor, mask: Tensor, valid: Tensor, progress: Progress | None = None) -> tuple[Tensor, bool]:
        """One frame, with a batch axis, and whether the method suited it."""
        level = brightness(y, self.camera.with_mask(mask), valid)[0]
        scale = divisor(level, TYPICAL_BRIGHTNESS)
        cube, suited = self._solver.solve(
            y[0] / scale, mask[0] if mask.shape[1] > 1 else mask[0, 0], valid[0], progress
        )
        return cube.mul_(scale * (level > 0))[None], suited

    def _run_network(self, y: Tensor, mask: Tensor, valid: Tensor) -> Tensor:
        if self._as_published and valid.all():
            return self._infer(y, mask)
        # A network cannot skip pixels, and their neighbours saw other parts of the mask, so a solver predicts them.
        samples = zip(y.split(1), mask.expand(len(y), -1, -1, -1).split(1), valid.split(1), strict=True)
        solved, suited = zip(*(self._solve(*sample) for sample in samples), strict=True)
        predicted = self.camera.with_mask(mask)(torch.cat(solved))
        if self._as_published:
            return self._infer(torch.where(valid, y, predicted), mask)

        # The starter weights have met neither outliers nor spectral lines, both of which the solver copes with.
        valid = valid & ((y - predicted).abs() <= OUTLIER * peak(predicted))
        cubes = self._infer(torch.where(valid, y, predicted), mask)
        for cube, fallback, is_smooth in zip(cubes, solved, suited, strict=True):
            if not is_smooth:
                log.warning("a frame has sharp spectral lines, so gap-tv takes the place of the starter weights")
                cube.copy_(fallback[0])
        return cubes

    def _infer(self, y: Tensor, mask: Tensor) -> Tensor:
        assert self.model is not None
        camera = self.camera.with_mask(mask)
        by_peak = self.model.config.scaling == "peak"  # type: ignore[union-attr]
        level = peak(y.abs()) if by_peak else brightness(y, camera, torch.ones_like(y, dtype=torch.bool))
        accepted = TRAINED_BRIGHTNESS if self._as_published else None
        scale = divisor(level, 1) if by_peak else divisor(level, TYPICAL_BRIGHTNESS, accepted)
        y = y / scale
        forward = self._replayed if y.numel() * camera.bands <= 2 * GPU_VOXELS else self._forward
        cubes = forward(y.to(next(self.model.parameters()).dtype), mask).float()
        if by_peak:  # the network never saw the exposure, so the gain that explains y best restores it
            explained = camera(cubes)
            fit, energy = ((explained * other).sum((1, 2), keepdim=True) for other in (y, explained))
            scale = scale * fit / divisor(energy, 1)
        return cubes.mul_((scale * (level > 0))[:, None])

    @contextlib.contextmanager
    def _autocast(self) -> Iterator[None]:
        if self._precision is None:
            yield
        else:
            half = self._precision != torch.float32
            with torch.autocast(self.device.type, self._precision if half else None, enabled=half):
                yield


def _checked_frames(y: Any, valid: Any, camera: CASSI) -> tuple[Tensor, Tensor]:
    """The frames in float32, 0 at the pixels left out, and the map of the others; both (B, H, W')."""
    frames, detector = _float32(y, "the measurement"), camera.detector_shape
    if frames.ndim not in (2, 3) or frames.shape[-2:] != detector:
        raise ValueError(
            f"expected a measurement of shape {detector}, with or without a batch, for a {camera.scene_shape} scene "
            f"with {camera.bands} bands, got {tuple(frames.shape)}"
        )
    usable = torch.ones_like(frames, dtype=torch.bool)
    if valid is not None:
        given = _float32(valid, "valid")
        if given.shape not in (detector, frames.shape):
            raise ValueError(f"expected valid to have the measurement's shape {detector}, got {tuple(given.shape)}")
        usable &= given.to(frames.device) > 0
    if np.ma.is_masked(y):
        usable &= torch.from_numpy(~np.ma.getmaskarray(y))
    frames, usable = frames.masked_fill(~usable, 0).reshape(-1, *detector), usable.reshape(-1, *detector)
    if not usable.flatten(1).any(1).all():
        raise ValueError("expected valid to keep some pixels of each frame, got a frame with none")
    if count := int((~frames.isfinite()).sum()):
        raise ValueError(
            f"expected a finite measurement, got NaN or infinity at {count} pixels; valid= leaves them out"
        )
    return frames, usable


def _float32(array: Any, name: str) -> Tensor:
    if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
        return torch.from_numpy(np.array(array, np.float32, order="C"))
    if isinstance(array, Tensor) and not array.is_complex():
        return array.float().contiguous()
    raise TypeError(
        f"expected {name} to be a real array or tensor, got {getattr(array, 'dtype', type(array).__name__)}"
    )


def _device(device: torch.device | str | None, camera: CASSI, weights: Weights | None) -> torch.device:
    if device is None and isinstance(weights, nn.Module):
        return next(weights.parameters(), camera.mask).device
    if device is None:
        device = "cuda" if camera.mask.is_cpu and torch.cuda.is_available() else camera.mask.device
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # CPU-only builds of torch assert
        raise ValueError(f"expected a device that this machine has, such as 'cpu', got {str(device)!r}") from error


def _settings(method: str, options: dict[str, Any]) -> solvers.Method:
    known = [field.name for field in dataclasses.fields(solvers.METHODS[method])]
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"expected options of {method} ({', '.join(known)}), got {', '.join(unknown)}")
    return solvers.METHODS[method](**options)


def _method_of(model: nn.Module) -> str:
    for method, name in NETWORKS.items():
        if isinstance(model, getattr(cassi_fast, name)):
            return method
    raise TypeError(f"expected the weights to be a path, an LDMDUN or a TEPNet, got {type(model).__name__}")


def _network(
    camera: CASSI,
    method: str | None,
    weights: Weights | None,
    stages: int | None,
    options: dict[str, Any],
    device: torch.device,
) -> nn.Module | None:
    """The model that the arguments ask for, on ``device``; None if they ask for a training-free method."""
    if weights is None and stages is not None:
        raise ValueError(f"expected weights to go with stages={stages}, got none")
    if weights is None and (method in solvers.METHODS or (method is None and options)):
        return None
    if method in solvers.METHODS:
        raise ValueError(f"expected no weights for {method}, which is training-free, but got some")
    if options:
        raise TypeError(f"expected no options of training-free methods for a network, got {', '.join(options)}")
    if weights is None:
        starter = _starter(camera) if method or _bands_share_a_pattern(camera) else None
        if method is not None and (starter is None or _method_of(starter) != method):
            raise ValueError(f"expected weights for {method}, got none, and none that fit this camera are built in")
        return starter and starter.to(device)

    model: Any = cassi_fast.load(weights, stages=stages) if isinstance(weights, str | os.PathLike) else weights
    found = _method_of(model)
    if method not in (None, found):
        raise ValueError(f"expected weights for {method}, got weights for {found}")
    if stages not in (None, model.config.stages):
        raise ValueError(f"expected a model with {stages} stages, got one with {model.config.stages}")
    if found == "ldm-dun" and model.config.phase == 1 and model.config.prior != "none":
        raise ValueError("expected phase-2 weights, got a phase-1 model, which takes its prior from the true cube")
    model.config.check(camera)
    if isinstance(weights, nn.Module) and next(model.parameters()).device != device:
        model = copy.deepcopy(model)  # the caller's stays where it is
    return model.to(device)


def _bands_share_a_pattern(camera: CASSI) -> bool:
    """The starter weights know only such masks, and fall behind the solver on others."""
    windows = camera.window_mask().detach().float()
    return bool(windows.var(1, correction=0).mean() <= windows.var(correction=0) / 2)


def _starter(camera: CASSI) -> nn.Module | None:
    """The built-in model, if it is made for this camera."""
    model = cassi_fast.load(STARTER_WEIGHTS)
    try:
        model.config.check(camera)
    except ValueError:
        return None
    return model
