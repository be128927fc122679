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
CLEARLY = 0.5  # GAP-TV's squared error has to be under this share of the other method's,
EXACT = 3e-5  # unless it is under this share of the frame's power, which only made-up scenes allow
UNSEEN = 30.0  # a method's squared error at pixels that it was not shown is at most this many times that at the others

log = logging.getLogger(__name__)


class Default(Runner):
    """The ``usual`` method; but GAP-TV for a frame whose left-out pixels that predicts clearly better.

    GAP-TV expects nothing of a spectrum and goes on to any precision, so it wins on some lasers and on made-up scenes.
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
        shown = valid & ~hidden
        if not (hidden.any() and shown.any()):
            return False

        def error(runner: Runner) -> Tensor:
            squares = (camera(runner([View(camera, y * shown, shown)])[0]) - y).square_()
            return squares[hidden].mean().maximum(squares[shown].mean())

        rival, seen = error(self._rival), misses[valid].mean()
        to_beat = rival if rival < EXACT * y[valid].square().mean() else rival / CLEARLY
        return bool(to_beat < UNSEEN * seen and to_beat < error(self._usual))


def _patches(shape: Sequence[int]) -> Tensor:
    """Single pixels would be no test behind a blur: their neighbours give them away."""
    counts = [math.ceil(size / PATCH) for size in shape]
    chosen = torch.rand(counts, generator=torch.Generator().manual_seed(0)) < LEFT_OUT
    return chosen.repeat_interleave(PATCH, 0).repeat_interleave(PATCH, 1)[: shape[0], : shape[1]]


def _strip(view: View, axis: int, first: int) -> View:
    y, valid = (image.narrow(axis, first, STRIP).contiguous() for image in view[1:])
    return View(view.shot.with_mask(view.shot.mask.narrow(axis + 1, first, STRIP).contiguous()), y, valid)
