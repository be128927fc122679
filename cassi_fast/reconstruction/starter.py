"""The built-in weights. They have met no outliers, so their warm start looks out for those."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

from cassi_fast.models.warm_start import WarmStart, WarmStarted
from cassi_fast.physics.camera import CASSI
from cassi_fast.solvers import Progress
from cassi_fast.solvers.exposure import explained
from cassi_fast.solvers.solver import Problem

from .inference import Fresh, Inference
from .runners import Learned

STARTER_WEIGHTS = Path(__file__).parents[1] / "weights" / "starter.safetensors"


@dataclass(frozen=True, kw_only=True)
class _WatchfulStart(WarmStart):
    """On a frame without outliers, this is exactly the model's own warm start."""

    def revised(self, problem: Problem, estimate: Tensor, done: int) -> Problem:
        if done < self.iterations / 2:  # too early to tell an outlier from detail that is yet to be resolved
            return problem
        return problem._replace(inverse=problem.inverse * explained(problem.y, problem.camera(estimate)))


class Starter(Learned):
    mask_peaks = brightnesses = None

    def __init__(self, model: WarmStarted, camera: CASSI, inference: Inference) -> None:
        self.settings = _WatchfulStart(**asdict(model.solver))
        super().__init__(model, camera, inference, self.settings)

    def frames_at_once(self, device: torch.device) -> int:
        return 1

    def __call__(self, y: Tensor, mask: Tensor, valid: Tensor, progress: Progress | None = None) -> tuple[Tensor, str]:
        return self.finish(y, mask, valid, self.solve(y, mask, valid)[0]), self.method

    def finish(self, y: Tensor, mask: Tensor, valid: Tensor, start: Tensor) -> Tensor:
        """The network's cube, from the one that ``solve`` gave."""
        predicted = self._camera.with_mask(mask)(start)
        return self._infer(torch.where(valid & explained(y, predicted), y, predicted), mask, start)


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
