"""Runs a model for inference, and keeps what lets repeated calls of `reconstruct` replay it on a GPU."""

import functools
import os
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cassi_fast.models import checkpoints
from cassi_fast.models.interface import cubes_from, evaluating, is_replayable
from cassi_fast.ops.gpu import guard
from cassi_fast.ops.replay import Replay, tensors_of
from cassi_fast.physics.camera import CASSI
from cassi_fast.solvers.problem import geometry_of

# A GPU is given as many frames at once as make this many voxels. Beyond it, launches no longer count.
GPU_VOXELS = 2**25


class Inference:
    """A model in evaluation mode, for cameras with the optics of ``camera``. It keeps neither of the two alive."""

    def __init__(self, model: nn.Module, camera: CASSI) -> None:
        self.optics = geometry_of(camera)
        self._bands = camera.bands
        alive: Any = weakref.ref(model)
        geometry = camera.with_mask(camera.mask.detach().to("meta"))

        def forward(y: Tensor, mask: Tensor, start: Tensor | None = None) -> Tensor:
            return cubes_from(alive(), y, geometry.with_mask(mask), **({} if start is None else {"start": start}))

        self._model, self._forward = alive, forward
        self._replayed = Replay(forward, reads=lambda: tensors_of(alive()))

    def __call__(self, y: Tensor, mask: Tensor, *start: Tensor) -> Tensor:
        """The float32 cubes for a batch of frames."""
        model = self._model()
        dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
        is_pure = is_replayable(model)
        forward = self._replayed if is_pure and y.numel() * self._bands <= 2 * GPU_VOXELS else self._forward
        call = functools.partial(forward, y.to(dtype), mask, *start)
        with evaluating(model):
            return (guard.repeatably(call) if is_pure else call()).float()


class Fresh:
    """Where a `Reconstructor` gets its model and its graphs: they are its own."""

    def model(self, path: str | os.PathLike[str], stages: int | None, device: torch.device) -> nn.Module:
        return checkpoints.load(path, stages).to(device)

    def inference(self, model: nn.Module, camera: CASSI) -> Inference:
        return Inference(model, camera)


class Kept(Fresh):
    """Keeps the last file's model until that file changes, and a model's graphs for as long as the model lives."""

    def __init__(self) -> None:
        self._inferences: weakref.WeakKeyDictionary[nn.Module, Inference] = weakref.WeakKeyDictionary()

    def model(self, path: str | os.PathLike[str], stages: int | None, device: torch.device) -> nn.Module:
        if not Path(path).is_file():
            return super().model(path, stages, device)  # which says what is wrong
        status = Path(path).stat()
        version = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _last_file(Path(path), version, stages, device)

    def inference(self, model: nn.Module, camera: CASSI) -> Inference:
        known = self._inferences.get(model)
        if known is None or known.optics != geometry_of(camera):
            known = self._inferences[model] = Inference(model, camera)
        return known


@functools.lru_cache(maxsize=1)
def _last_file(path: Path, version: tuple[int, ...], stages: int | None, device: torch.device) -> nn.Module:
    with torch.inference_mode(False):  # weights made in that mode could not be replayed
        return Fresh().model(path, stages, device)
