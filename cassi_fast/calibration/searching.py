"""The mistakes that are too large to refine away: a mask that is mixed up or far off, and a wrong step."""

import math
from dataclasses import replace

import numpy as np

from cassi_fast.physics.dispersion import band_offsets

from .correction import MIX_UPS, Correction
from .fitting import Fit, gain
from .left_out import Frame, Trial
from .pattern import Match, Pattern, flat_of

FOUND = 7.0  # standard deviations; the best of all the places tried reaches 5 by chance
CLEARER = 1.25  # times the correlation, for a place to be preferred to a simpler one
ALIKE = 0.45  # a correlation that one line among ten bands stays below
FAR_BETTER = 0.3  # the gain at left-out pixels for which a step is refused
REACH = 8  # rows by which a mask may be off. Further, too much of it is unknown
TURN = 1.5  # degrees, likewise


class CameraMismatch(ValueError):
    """The frame was not taken through this camera, and it is not clear what would put that right."""

    def __str__(self) -> str:
        return f"{super().__str__()}; --no-check, or check=False, takes the camera as given"


def located(frame: Frame) -> Correction | None:
    """The mask's orientation, angle and place to the nearest pixel, or None if the frame does not show its pattern."""
    pattern, (height, width) = Pattern(frame.y, frame.valid), frame.mask.shape[1:]

    def match(correction: Correction) -> Match:
        return pattern.match(flat_of(correction.rows_of(frame.mask, frame.offsets), frame.offsets), (height - 1) // 2)

    def turned(plain: Correction) -> tuple[Correction, Match]:
        pitch = math.degrees(1.5 / max(height, width))
        turns = [replace(plain, turn=pitch * n) for n in range(-int(TURN / pitch), int(TURN / pitch) + 1)]
        matches = {correction: match(correction) for correction in turns}
        strongest = max(matches, key=matches.__getitem__)
        chosen = strongest if matches[strongest].strength > CLEARER * matches[plain].strength else plain
        return chosen, matches[chosen]

    correction, found = turned(Correction())
    if found.strength < 3 * FOUND:  # an inverted mask leaves weaker echoes beside its place
        fitting = [Correction(mix_up=name) for name, undo in MIX_UPS.items() if undo(frame.mask).shape[1] == height]
        other, other_found = turned(max(fitting, key=match))
        if other_found.strength > CLEARER * max(found.strength, FOUND):
            correction, found = other, other_found
    if found.strength < FOUND:
        return None
    if abs(found.across) > REACH:
        raise CameraMismatch(
            f"expected the mask within {REACH} pixels of its pattern in the frame, got one {abs(found.across):.0f} "
            "off across the dispersion: the frame and the mask are probably cropped differently"
        )
    return replace(correction, across=found.across, along=float(found.along))


def refuse_if_absent(frame: Frame) -> None:
    """For a mask that was not `located`. That is no fault if the frame is too dark, noisy or smooth to show it."""
    pattern, flat = Pattern(frame.y, frame.valid), flat_of(frame.mask, frame.offsets)
    # Fewer bands reach the detector's ends, so light that came through the mask is what the frame has above them.
    ends = frame.y[:, [0, -1]][frame.valid[:, [0, -1]]]
    pedestal = max(float(ends.median()), 0) if len(ends) else 0
    depth = pattern.depth(flat, pedestal)
    is_absent = depth.share < min(0.25 - 3.5 * depth.error, max(0.1, 3.5 * depth.error))
    if is_absent and 0.3 < pattern.contrast(flat, pedestal) < 3:
        raise CameraMismatch(
            "expected the mask's pattern in the frame, got no trace of it in any orientation: the mask is probably "
            "another camera's or at another scale, or its bands are in the wrong order"
        )


def refuse_another_step(trial: Trial, fit: Fit) -> None:
    """A finer step is no contradiction, since real spectra are continuous. A comb of another pitch is."""
    offsets, extent = trial.frame.offsets, math.ceil(max(trial.frame.offsets))
    if len(trial.frame.mask) > 1 or extent == 0:
        return
    own, plain = float(np.abs(np.diff(offsets)).mean()), replace(fit.correction, spread_along=0.0, tilt=0.0)
    # With a few spectral lines, fewer bands always predict better; but then no flat field is much alike.
    least = max(ALIKE, CLEARER * trial.likeness(plain))
    for step in (2, 3, 4):
        if extent % step or own % step == 0 or (bands := extent // step + 1) < 10:
            continue
        other = trial.with_offsets(band_offsets(bands, step))
        for correction in {plain, replace(plain, along=0.0)}:
            is_alike = other.likeness(correction) > least
            if is_alike and gain(fit.errors, other.errors(correction)).exceeds(FAR_BETTER):
                raise CameraMismatch(
                    f"expected a frame of {len(offsets)} bands at step {own:g}, got one that {bands} bands at "
                    f"step {step} predict far better: the step or the number of bands is probably wrong"
                )
