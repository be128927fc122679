"""The pipeline's step that finds bad pixels, and checks and corrects a shot's camera."""

import logging
from typing import Literal

from cassi_fast.calibration import Correction, Finding, check_camera, without_bad_pixels
from cassi_fast.physics.camera import CASSI
from cassi_fast.solvers import View

Check = bool | Literal["once"] | None

log = logging.getLogger(__name__)


class Checker:
    """For the frames of one camera. In a ``sequence``, the first finding stands until `restart`.

    Without ``optics``, a blur or tilt that it finds goes into the mask. Corrections are logged at that ``level``.
    """

    def __init__(self, check: Check, *, despike: bool, sequence: bool, optics: bool, level: int) -> None:
        self._check, self._sequence, self._optics, self._level = check, sequence, optics, level
        self._despike, self._known = despike, Correction()
        self._settled: Finding | None = None

    def restart(self) -> None:
        self._settled = None

    def __call__(self, view: View) -> tuple[View, Finding | None]:
        """The frame without its pedestal, its usable pixels and the camera that really took it; and the evidence."""
        if not isinstance(camera := view.camera, CASSI):
            return view, None
        finding = self._settled
        y, valid = without_bad_pixels(view.y, view.valid, camera) if self._despike else (view.y, view.valid)
        if self._check and finding is None:
            finding = check_camera(y[0], valid[0], camera, self._known)
            self._settled = finding if self._sequence else None
            if finding and finding.correction:
                log.log(self._level, "the camera was corrected: %s", finding)
        if finding is None or not (correction := finding.correction):
            return View(camera, y, valid), finding
        if self._check == "once":
            self._known = correction.optics
        camera = correction.applied_to(camera) if self._optics else correction.folded_into(camera)
        valid = valid if camera.blind is None else valid & ~camera.blind
        return View(camera, (y - correction.pedestal).mul_(valid), valid), finding
