"""One correction for several frames of a rig."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cassi_fast.ops.backends import backend
from cassi_fast.physics.camera import CASSI

from .checking import FIT_PIXELS, Finding, check_camera, finding_of, frame_of, if_clear, pattern_agrees, rows_for
from .correction import Correction
from .fitting import Fit, best, fitted
from .left_out import Trial

MOST_FRAMES = 8  # more take longer, and seven numbers need no more


class _Pool(Trial):
    """The trials of several frames as one."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self._trials, self.frame, self.y = trials, trials[0].frame, torch.cat([trial.y for trial in trials])

    def errors(self, correction: Correction) -> Tensor:
        return torch.cat([trial.errors(correction) for trial in self._trials])

    def rough_slopes(self, correction: Correction) -> dict[str, Tensor]:
        slopes = [trial.rough_slopes(correction) for trial in self._trials]
        return {name: torch.cat([own[name] for own in slopes]) for name in slopes[0]}

    def blind_errors(self) -> Tensor:
        return torch.cat([trial.blind_errors() for trial in self._trials])

    def likeness(self, correction: Correction) -> float:
        return sum(trial.likeness(correction) for trial in self._trials) / len(self._trials)


def pooled(frames: Tensor, valid: Tensor, camera: CASSI) -> Finding | None:
    """The optics that frames (B, H, W') show together, or None if none shows the mask. Otherwise as `check_camera`."""
    chosen = torch.linspace(0, len(frames) - 1, min(len(frames), MOST_FRAMES)).round().long().tolist()
    starts, trials = [], []
    with backend(None), torch.autocast("cpu", enabled=False):
        for y, kept in zip(frames[chosen], valid[chosen], strict=True):
            if (finding := check_camera(y, kept, camera)) and (scaled := frame_of(y, kept, camera)):
                frame, unit = scaled
                frame = frame._replace(y=(frame.y - finding.correction.pedestal / unit) * frame.valid)
                trial = Trial(frame, rows_for(frame, 4 * FIT_PIXELS // min(len(chosen), 4), fewest=4))
                if trial.shows_pattern(finding.correction):
                    starts.append(finding.correction.optics)
                    trials.append(trial)
        if not trials:
            return None
        pool = _Pool(trials)
        given = Fit.of(pool, Correction())
        fit = fitted(pool, best(pool, given, starts), but="pedestal")
        is_smeared = any(start.spread_along for start in starts)
        agrees = any(pattern_agrees(trial, fit.correction, is_smeared) for trial in trials)
        return finding_of(pool, given, if_clear(pool, given, fit) if agrees else given)
