"""The check of a camera against one frame: a quick look, and only if that finds fault, a search and a fit."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cassi_fast.ops.backends import backend
from cassi_fast.physics.camera import CASSI

from .correction import Correction, laid_lengthwise, lengthwise, whole_step
from .fitting import Fit, direction, fitted, gain, moved, nudges, promise, pruned, refined
from .left_out import STRIP, Frame, Trial
from .pattern import local_mean
from .searching import checked_spread, located, refuse_if_absent
from .spread import Spread

SMALLEST = 32  # rows and columns of a scene that can tell anything
FEWEST = 100  # left-out pixels, likewise
LOOK_PIXELS, FIT_PIXELS = 7_500, 24_000
PLAIN = 0.05  # a mask with less contrast has no pattern to go by
GLARE = 3.0  # times the 99th percentile: such pixels would upset the scale, and are no loss
SHALLOW = 0.7  # a pattern with less of its contrast is out of place, or blurred
UNBLURRED = 0.9  # and one with more is not blurred
CONTINUOUS = 0.2  # a spectrum of which a smaller share lies in the comb of the bands
PROMISING = 0.006  # the gain that a small change has to promise, to be tried
SUSPICIOUS = 0.02  # and that it has to give then
SHARPER = 0.015  # or the share by which it has to raise the pattern's correlation
CLEAR = 0.04  # the gain for which a correction is made


@dataclass(frozen=True)
class Finding:
    """A ``correction``, and the mean error at left-out pixels ``before`` and ``after`` it, over the frame's mean."""

    correction: Correction
    before: float
    after: float

    def __str__(self) -> str:
        if not self.correction:
            return f"nothing to correct (left-out pixels are missed by {self.after:.1%})"
        return f"{self.correction} (left-out pixels are missed by {self.after:.1%} instead of {self.before:.1%})"


def check_camera(y: Tensor, valid: Tensor, camera: CASSI, known: Correction | None = None) -> Finding | None:
    """What one frame (H, W'), 0 where it is not ``valid``, says about a camera with one mask of peak 1.

    ``known`` optics, from an earlier frame, are kept if they fit. None means that there is too little to go by.
    """
    # Hundreds of small steps, each of which decides the next, would leave a GPU waiting.
    with backend(None), torch.autocast("cpu", enabled=False):
        if (scaled := frame_of(y, valid, camera)) is None:
            return None
        frame, unit = scaled
        finding = _checked(frame, known or Correction())
    if finding is None:
        return None
    return replace(finding, correction=replace(finding.correction, pedestal=finding.correction.pedestal * unit))


def frame_of(y: Tensor, valid: Tensor, camera: CASSI) -> tuple[Frame, float] | None:
    """The frame on the CPU and without highlights or saturated pixels, and its divisor; None if it is tiny or empty."""
    if min(camera.scene_shape) < SMALLEST:
        return None
    y, valid = (lengthwise(part, camera).cpu().contiguous() for part in (y, valid))
    if (unit := float(y.flatten()[:: 1 + y.numel() // 50_000].abs().quantile(0.99))) == 0:
        return None
    saturated = local_mean((y == y.max()).float()) > 0.75  # such areas show no pattern
    valid = valid & ~saturated & (y.abs() < GLARE * unit)
    return Frame(y * valid / unit, valid, laid_lengthwise(camera).cpu()), unit


def _checked(frame: Frame, known: Correction) -> Finding | None:
    if (frame.mask[0] - local_mean(frame.mask[0])).std() <= PLAIN * frame.mask[0].mean():
        return None
    look = Trial(frame, rows_for(frame, min(max(LOOK_PIXELS, frame.y.numel() // 12), FIT_PIXELS), fewest=2))
    if look.count < FEWEST or not look.y.any():
        return None
    given = Fit.of(look, Correction())
    if known and _depth_of(look, known) > SHALLOW / 2:  # a pedestal that is yet to be found flattens the pattern
        kept = Fit.of(look, known)
        if gain(given.errors, kept.errors).share > 0:
            return finding_of(look, given, _with_pedestal(look, kept))

    is_shallow = _depth_of(look, Correction()) < SHALLOW
    smear = Correction() if is_shallow else _smear(look, given, checked_spread(frame, Correction(), len(look.y)))
    if not (is_shallow or smear or _is_suspicious(look, given)):
        return finding_of(look, given, given)

    trial = Trial(frame, rows_for(frame, FIT_PIXELS, fewest=4))
    given, start = Fit.of(trial, Correction()), located(frame) if is_shallow else smear
    if start is None:
        checked_spread(frame, Correction(), len(trial.y))
        refuse_if_absent(frame)
        return finding_of(trial, given, given)
    fit = Fit.of(trial, start) if start else given
    if not (is_shallow or smear):  # a look at few pixels is often wrong, which the fit's first round shows
        fit = refined(trial, fit, nudges(trial), rounds=1)
    if is_shallow or gain(given.errors, fit.errors).exceeds(SUSPICIOUS / 2, errors=2):
        fit = fitted(trial, fit)
        checked_spread(frame, fit.correction, len(trial.y))
    if not pattern_agrees(trial, fit.correction, bool(smear)):
        fit = _with_pedestal(trial, given)
    # The comb has shown a continuous spectrum already, and the solver hides much of what that costs.
    return finding_of(trial, given, if_clear(trial, given, fit, SUSPICIOUS if smear else CLEAR))


def _smear(look: Trial, given: Fit, spread: Spread | None) -> Correction:
    """The bands' width, if the camera has lines a step apart and the frame has as much light between them."""
    camera, step = look.frame.camera, whole_step(look.frame.camera)
    if spread is None or step < 2 or camera.optics.band_width or any(offset % step for offset in camera.offsets):
        return Correction()
    share, error = spread.wave(step)
    smear = moved(Correction(), {"spread_along": step**2 / 12 + 1 / 6})
    is_continuous = share + 3 * error < CONTINUOUS and gain(given.errors, look.errors(smear)).exceeds(SUSPICIOUS)
    return smear if is_continuous else Correction()


def _is_suspicious(look: Trial, given: Fit) -> bool:
    """Whether a small change helps. The pattern and the rough slopes clear most frames without a further solve."""
    sizes, likeness = nudges(look), look.likeness(given.correction)
    gains = {
        name: max(look.likeness(moved(given.correction, {name: sizes[name]}, side)) for side in (1, -1)) - likeness
        for name in ("across", "turn", "scale", "tilt")
        if name in sizes
    }
    is_sharper = max(gains.values()) > SHARPER * abs(likeness)
    names, slopes = [*(name for name in gains if gains[name] > 0), "along", "pedestal"], look.rough_slopes(Correction())
    if not is_sharper and promise(given.errors, [slopes[name] for name in names]) < PROMISING:
        return False
    step = direction(look, given, names)
    gained = gain(given.errors, look.errors(moved(given.correction, step)))
    return gained.exceeds(SUSPICIOUS / 2, errors=1) if is_sharper else gained.exceeds(SUSPICIOUS, errors=2)


def pattern_agrees(trial: Trial, correction: Correction, is_smeared: bool = False) -> bool:
    """Where a scene defeats the solver, a fainter mask makes its errors fainter. That does not fool the pattern."""
    is_only_blur = not replace(correction.optics, spread_across=0.0, spread_along=0.0)
    if is_only_blur and not is_smeared and _depth_of(trial, Correction()) > UNBLURRED:
        return False
    # A shift along the dispersion hardly changes the flat field of a coarse mask, so a tie has to count.
    return trial.likeness(correction) >= 0.99 * trial.likeness(Correction())


def _with_pedestal(trial: Trial, fit: Fit) -> Fit:
    return if_clear(trial, fit, pruned(trial, refined(trial, fit, ["pedestal"]), ["pedestal"]), least=0)


def if_clear(trial: Trial, given: Fit, fit: Fit, least: float = CLEAR) -> Fit:
    """A camera that predicts no better than the neighbouring pixels do has only been fitted to noise."""
    is_clear = gain(given.errors, fit.errors).exceeds(least) and gain(trial.blind_errors(), fit.errors).exceeds(0)
    return fit if is_clear else given


def _depth_of(trial: Trial, correction: Correction) -> float:
    """As much of the pattern's contrast as the frame may have."""
    depth = trial.pattern.depth(trial.flat(correction))
    return depth.share + 2 * depth.error


def rows_for(frame: Frame, pixels: int, fewest: int) -> int:
    return STRIP * max(fewest, round(pixels / frame.y.shape[1] / STRIP))


def finding_of(trial: Trial, given: Fit, fit: Fit) -> Finding:
    before, after = (float(errors.abs().mean() / trial.y.abs().mean()) for errors in (given.errors, fit.errors))
    return Finding(fit.correction, before, after)
