"""The mistakes that are too large to refine away: a mask that is mixed up or far off, and a wrong dispersion."""

import functools
import math
from dataclasses import replace

import numpy as np

from .correction import MIX_UPS, Correction
from .left_out import Frame
from .pattern import Match, Pattern
from .spread import Spread, spread_of

FOUND = 7.0  # standard deviations; the best of all the places tried reaches 5 by chance
CLEARER = 1.25  # times the correlation, for a place to be preferred to a simpler one
COMB = 0.35  # the share of a frame's light in a comb, from which on that is its dispersion
SHORTEST_COMB = 18  # pixels: ten teeth at the finest pitch that can be seen
BEYOND, SPILL = 0.08, 3  # the share of the light that may land more than so many pixels beyond the bands
REACH = 8  # rows by which a mask may be off. Further, too much of it is unknown
TURN = 1.5  # degrees, likewise


class CameraMismatch(ValueError):
    """The frame was not taken through this camera, and it is not clear what would put that right."""

    def __str__(self) -> str:
        return f"{super().__str__()}; --no-check, or check=False, takes the camera as given"


def located(frame: Frame) -> Correction | None:
    """The mask's orientation, angle and place to the nearest pixel, or None if the frame does not show its pattern."""
    pattern, (height, width) = Pattern(frame.y, frame.valid), frame.mask.shape[1:]

    @functools.cache
    def match(correction: Correction) -> Match:
        return pattern.match(frame.flat(correction), (height - 1) // 2)

    def turned(plain: Correction) -> tuple[Correction, Match]:
        pitch = math.degrees(1.5 / max(height, width))
        for most in 1, int(TURN / pitch):  # a clear peak needs no look beyond its neighbours
            strongest = max((replace(plain, turn=pitch * n) for n in range(-most, most + 1)), key=match)
            if match(plain).strength > CLEARER * FOUND and strongest == plain:
                break
        chosen = strongest if match(strongest).strength > CLEARER * match(plain).strength else plain
        return chosen, match(chosen)

    correction, found = turned(Correction())
    if found.strength < 3 * FOUND:  # an inverted mask leaves weaker echoes beside its place
        fitting = [Correction(mix_up=name) for name, undo in MIX_UPS.items() if undo(frame.mask).shape[1] == height]
        likeliest = max(fitting, key=match)
        is_settled = not correction.turn and found.strength > CLEARER * max(FOUND, match(likeliest).strength)
        other, other_found = (correction, found) if is_settled else turned(likeliest)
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
    pattern, flat = Pattern(frame.y, frame.valid), frame.flat(Correction())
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


def checked_spread(frame: Frame, correction: Correction, rows: int) -> Spread | None:
    """The light along the dispersion, from about that many ``rows``. Refuses a frame that has another dispersion."""
    if len(frame.mask) > 1:
        return None
    extent = max(frame.offsets)
    spread = _spread(frame, correction, near := extent / 2 + 4 * SPILL, rows)
    if spread is None or spread.between(-SPILL, extent + SPILL)[0] < 1 - BEYOND:
        far = min(2 * extent + 4 * SPILL, max(frame.mask.shape[2] / 2, near))
        spread = _spread(frame, correction, far, 3 * rows) or spread
    if spread is not None:
        _refuse_another_step(spread, np.array(frame.offsets))
        _refuse_light_beyond(spread, extent)
    return spread


def _refuse_another_step(spread: Spread, offsets: np.ndarray) -> None:
    """A finer step is no contradiction, since real spectra are continuous. A comb of another pitch is."""
    (pitch, share), extent = spread.comb(), offsets.max()
    is_another = not 0.8 < pitch * (len(offsets) - 1) / max(extent, 1) < 1.25
    if (
        extent >= SHORTEST_COMB
        and is_another
        and share > COMB
        and abs(np.exp(2j * np.pi * offsets / pitch).mean()) < COMB
    ):
        raise CameraMismatch(
            f"expected a frame of {len(offsets)} bands at step {extent / (len(offsets) - 1):.3g}, got one of about "
            f"{round(extent / pitch) + 1} bands at step {pitch:.2g}: the step or the number of bands is probably wrong"
        )


def _refuse_light_beyond(spread: Spread, extent: float) -> None:
    """Light that lands where the camera has no band would be shared out among the bands that it has."""
    low, high = spread.lit(-SPILL, extent + SPILL)
    sides = spread.between(low - 2, -SPILL - 0.01), spread.between(extent + SPILL + 0.01, high + 2)
    share, error = sides[0][0] + sides[1][0], math.hypot(sides[0][1], sides[1][1])
    if share > BEYOND + 3 * error and max(-low, high - extent) > 2 * SPILL:
        raise CameraMismatch(
            f"expected a frame whose light is dispersed by 0 to {extent:g} pixels, got {share:.0%} of it outside that, "
            f"within {low:+.0f} to {high:+.0f}: the bands are probably too few or their step too small, or the frame "
            "is cropped elsewhere along the dispersion"
        )


def _spread(frame: Frame, correction: Correction, reach: float, rows: int) -> Spread | None:
    sharp = replace(correction, along=0.0, tilt=0.0, spread_across=0.0, spread_along=0.0)
    cut, tilt = frame.camera.optics.cut or 0, correction.tilt + (frame.camera.optics.tilt or 0)
    y, mask = (frame.y - correction.pedestal) * frame.valid, sharp.rows_of(frame.mask, frame.offsets)[0]
    spread = spread_of(y, frame.valid, mask, round(max(frame.offsets) / 2) - cut, math.ceil(reach), tilt, rows)
    return spread and spread._replace(places=spread.places + cut - correction.along)
