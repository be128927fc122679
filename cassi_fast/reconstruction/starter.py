"""The built-in weights."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from cassi_fast.models.warm_start import WarmStarted
from cassi_fast.physics.camera import CASSI
from cassi_fast.solvers import Progress, View

from .inference import Fresh, Inference
from .runners import Learned

STARTER_WEIGHTS = Path(__file__).parents[1] / "weights" / "starter.safetensors"


class Starter(Learned):
    mask_peaks = brightnesses = None

    def __init__(self, model: WarmStarted, camera: CASSI, inference: Inference) -> None:
        self.settings = model.solver
        super().__init__(model, camera, inference, self.settings)

    def frames_at_once(self, device: torch.device) -> int:
        return 1

    def __call__(
        self, views: Sequence[View], start: Tensor | None = None, progress: Progress | None = None
    ) -> tuple[Tensor, str]:
        return self.finish(views[0], self.solve(views)[0]), self.method

    def finish(self, view: View, start: Tensor) -> Tensor:
        """The network's cube, from the one that ``solve`` gave."""
        predicted = view.camera(start)
        return self._infer(torch.where(view.valid, view.y, predicted), view.shot, start)


def starter_for(camera: CASSI, device: torch.device, store: Fresh) -> Starter | None:
    """None unless the weights are made for this camera's geometry."""
    model = store.model(STARTER_WEIGHTS, None, device)
    assert isinstance(model, WarmStarted)
    try:
        model.config.check(camera)
    except ValueError:
        return None
    return Starter(model, camera, store.inference(model, camera))


def bands_share_a_pattern(camera: CASSI) -> bool:
    """The starter weights know only such masks, and fall behind the solver on others."""
    windows = camera.window_mask().detach().float()
    return bool(windows.var(1, correction=0).mean() <= windows.var(correction=0) / 2)
