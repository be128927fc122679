"""What runs when no method is named. It is the only runner that chooses, and it does so for each frame."""

import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cassi_fast.calibration.left_out import LEFT_OUT
from cassi_fast.solvers import GAPTV, Progress, View

from .runners import Runner, TrainingFree

STRIP, PATCH = 24, 3  # pixels
UNEXPLAINED, EXPLAINED = 1e-2, 2e-5  # shares of the frame's power; ordinary frames leave something in between
CLEARLY = 0.8  # the share of the other method's squared error that GAP-TV has to stay under,
FAILED, ALIKE = 0.25, 0.02  # unless that leaves this share unexplained, or their cubes differ by less than this

log = logging.getLogger(__name__)


class Default(Runner):
    """The ``usual`` method; but GAP-TV for a frame whose left-out pixels that predicts better.

    GAP-TV expects nothing of a spectrum, so it can win where a laser stays unexplained. It also goes on to any
    precision, so it can win on a made-up scene. Elsewhere it is not tried: behind a blur it can predict well from a
    poor cube.
    """

    takes_views = takes_start = takes_optics = True

    def __init__(self, usual: Runner, rival: GAPTV) -> None:
        self._usual, self._rival = usual, TrainingFree(rival)
        self._last = usual
        self.method, self.model, self.steps = usual.method, usual.model, usual.steps

    def __call__(
        self, views: Sequence[View], start: Tensor | None = None, progress: Progress | None = None
    ) -> tuple[Tensor, str]:
        if start is not None:  # the scene is that of the last frame
            return self._last(views, start, progress)
        self._last = self._usual
        cube, method = self._usual(views, None, progress)
        camera, y, valid = view = views[0]
        misses = (camera(cube) - y).mul_(valid).square_()
        # The rows that the cube explains worst are quick to try, and only if it loses there is the whole frame tried.
        trials = [(view, misses)]
        if misses.shape[axis := 2 if view.shot.axis == "height" else 1] > 2 * STRIP:
            first = int(misses.sum(3 - axis)[0].unfold(0, STRIP, 1).sum(1).argmax())
            trials.insert(0, (_strip(view, axis, first), misses.narrow(axis, first, STRIP)))
        if not all(self._loses(*trial) for trial in trials):
            return cube, method
        del cube
        log.warning("%s predicts a frame better than %s does, and takes its place", self._rival.method, method)
        self._last = self._rival
        return self._rival(views)

    def _loses(self, view: View, misses: Tensor) -> bool:
        camera, y, valid = view
        hidden = valid & _patches(y.shape[1:]).to(y.device)
        shown, unexplained = valid & ~hidden, misses.sum() / y.square().sum()
        if not ((unexplained < EXPLAINED or unexplained > UNEXPLAINED) and hidden.any() and shown.any()):
            return False
        cubes = [runner([View(camera, y * shown, shown)])[0] for runner in (self._rival, self._usual)]
        squares = [(camera(cube) - y).square_() for cube in cubes]
        rival, usual = (part[hidden].mean().maximum(part[shown].mean()) for part in squares)
        if unexplained > UNEXPLAINED:
            return bool(rival <= (1 if unexplained > FAILED else CLEARLY) * usual)
        return bool(rival < usual and cubes[0].dist(cubes[1]) < ALIKE * cubes[1].norm())


def _patches(shape: Sequence[int]) -> Tensor:
    """Single pixels would be no test behind a blur: their neighbours give them away."""
    counts = [math.ceil(size / PATCH) for size in shape]
    chosen = torch.rand(counts, generator=torch.Generator().manual_seed(0)) < LEFT_OUT
    return chosen.repeat_interleave(PATCH, 0).repeat_interleave(PATCH, 1)[: shape[0], : shape[1]]


def _strip(view: View, axis: int, first: int) -> View:
    y, valid = (image.narrow(axis, first, STRIP).contiguous() for image in view[1:])
    return View(view.shot.with_mask(view.shot.mask.narrow(axis + 1, first, STRIP).contiguous()), y, valid)
