"""Runs a model for inference, and keeps what lets repeated calls of `reconstruct` replay it on a GPU."""

import functools
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cassi_fast.models import checkpoints
from cassi_fast.models.interface import cubes_from, evaluating, is_replayable, serves_any_camera
from cassi_fast.ops.gpu import guard
from cassi_fast.ops.replay import Replay, tensors_of
from cassi_fast.physics.camera import CASSI
from cassi_fast.solvers.problem import Camera, View, geometry_of, tensor_of, with_tensor

# A GPU is given as many frames at once as make this many voxels. Beyond it, launches no longer count.
GPU_VOXELS = 2**25


class Inference:
    """A model in evaluation mode. It keeps neither the model nor any mask alive."""

    def __init__(self, model: nn.Module) -> None:
        self._model: Any = weakref.ref(model)
        self._geometries: list[object] = []

    def __call__(self, views: Sequence[View], start: Tensor | None = None) -> Tensor:
        """The float32 cubes for a batch. Only a network for any camera gets more than the first view's frames."""
        model, (camera, y, _) = self._model(), views[0]
        self._set_up([view.camera for view in views])
        dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
        is_pure = is_replayable(model)
        forward = self._replayed if is_pure and y.numel() * camera.bands <= 2 * GPU_VOXELS else self._forward
        tensors = [part for view in views for part in (tensor_of(view.camera), view.y.to(dtype), view.valid)]
        call = functools.partial(forward, *tensors, *([] if start is None else [start]))
        with evaluating(model):
            return (guard.repeatably(call) if is_pure else call()).float()

    def _set_up(self, cameras: Sequence[Camera]) -> None:
        """A graph reads the present masks, but holds on to the rest of the cameras."""
        if (geometries := [*map(geometry_of, cameras)]) != self._geometries:
            hollow = [with_tensor(camera, tensor_of(camera).detach().to("meta")) for camera in cameras]
            self._geometries, self._forward = [*geometries], functools.partial(_cubes, alive := self._model, hollow)
            self._replayed = Replay(self._forward, reads=lambda: tensors_of(alive()))


def _cubes(alive: Any, geometries: Sequence[Camera], *tensors: Tensor) -> Tensor:
    """``tensors`` are each view's mask or response, measurement and valid pixels, and then any start."""
    model, count = alive(), 3 * len(geometries)
    masks, ys, valids = (tensors[part:count:3] for part in range(3))
    first, *others = map(with_tensor, geometries, masks)
    assert isinstance(first, CASSI)
    if serves_any_camera(model):
        return model(ys, [first, *others], valid=valids, start=next(iter(tensors[count:]), None))
    return cubes_from(model, ys[0], first)


class Fresh:
    """Where a `Reconstructor` gets its model and its graphs: they are its own."""

    def model(self, path: str | os.PathLike[str], stages: int | None, device: torch.device) -> nn.Module:
        return checkpoints.load(path, stages).to(device)

    def inference(self, model: nn.Module) -> Inference:
        return Inference(model)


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

    def inference(self, model: nn.Module) -> Inference:
        return self._inferences.setdefault(model, Inference(model))


@functools.lru_cache(maxsize=1)
def _last_file(path: Path, version: tuple[int, ...], stages: int | None, device: torch.device) -> nn.Module:
    with torch.inference_mode(False):  # weights made in that mode could not be replayed
        return Fresh().model(path, stages, device)
