"""What runs when no method is named. It is the only runner that chooses, and it does so for each frame."""

import logging
from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import avg_pool2d

from cassi_fast.physics.camera import CASSI
from cassi_fast.solvers import GAPTV, Progress, SpectralTV, View
from cassi_fast.solvers.exposure import PATCH

from .runners import Runner, TrainingFree
from .starter import Starter

UNEXPLAINED = 0.05  # of a frame's light; real captures of ordinary scenes stay below 0.045
COHERENT = 8.0  # and below 5

log = logging.getLogger(__name__)


class Default(Runner):
    """Spectral TV, and after it the starter weights if there are any; but GAP-TV where that shows spectral lines."""

    def __init__(self, camera: CASSI, usual: SpectralTV | Starter) -> None:
        self._starter = usual if isinstance(usual, Starter) else None
        self.takes_views = self.takes_start = self.takes_optics = self._starter is None
        if isinstance(usual, Starter):
            self._first, self.method, self.model = usual.solve, usual.method, usual.model
            settings: SpectralTV = usual.settings
            lines = GAPTV()  # no network follows, so it gets its own defaults
        else:
            self._first, self.method, self.steps = TrainingFree(usual), usual.name, usual.iterations
            settings = usual
            lines = GAPTV(iterations=usual.iterations, tolerance=usual.tolerance, penalty=usual.penalty)
        self._drops_components = settings.components is None and settings.kept(camera.bands) < camera.bands
        self._for_lines = TrainingFree(lines)

    def __call__(
        self, views: Sequence[View], start: Tensor | None = None, progress: Progress | None = None
    ) -> tuple[Tensor, str]:
        cube, _ = self._first(views, start, None if self._starter else progress)
        if self._drops_components and _shows_lines(views[0], cube):
            del cube
            log.warning("a frame has sharp spectral lines, so %s takes the place of %s", GAPTV.name, self.method)
            return self._for_lines(views)
        return self._starter.finish(views[0], cube) if self._starter else cube, self.method


def _shows_lines(view: View, cube: Tensor) -> bool:
    """Lines, such as a laser's, do not fit into slow components. They leave a residual with one band's mask pattern."""
    camera, y, valid = view
    excess = (camera(cube) - y).mul_(valid)
    if excess.abs().sum() <= UNEXPLAINED * y.abs().sum():
        return False
    spread = camera.adjoint(excess.div_(excess.abs().max()))[0]
    patches = avg_pool2d(spread, PATCH, ceil_mode=True, divisor_override=1)
    coherence = patches.square().sum((1, 2)) / spread.square_().sum((1, 2))  # about 1 for noise
    return bool((coherence > COHERENT).any())
