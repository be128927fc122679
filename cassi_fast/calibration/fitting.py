"""Gauss-Newton on the errors at left-out pixels, which keeps only what the evidence supports."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .correction import Correction
from .left_out import Trial

ROUNDS = 3
SETTLED = 0.01  # a round that gains less is the last
CERTAIN = 3.0  # standard errors
WORTHWHILE = 0.01  # the least gain for which a parameter is kept
TINY = 0.6  # nudges; a right camera can seem to be off by nearly that
SPREADS = (0.0, 1.5)
GEOMETRY = "across", "along", "turn", "scale", "tilt"  # the cube takes up too much of the others for a rough slope
SOFT = 0.5  # the correlation of a mask's neighbouring pixels, from which on its slopes say what a shift does


class Fit(NamedTuple):
    correction: Correction
    errors: Tensor

    @classmethod
    def of(cls, trial: Trial, correction: Correction) -> "Fit":
        return cls(correction, trial.errors(correction))


class Gain(NamedTuple):
    """About the share by which errors have fallen, and its standard error."""

    share: float
    error: float

    def exceeds(self, least: float, errors: float = CERTAIN) -> bool:
        return self.share > max(least, errors * self.error)


def gain(before: Tensor, after: Tensor) -> Gain:
    """By Cauchy's loss, so that hot pixels and sharp edges do not outvote the rest."""
    usual = _usual(torch.minimum(before.abs(), after.abs()))
    gains = ((usual**2 + before**2) / (usual**2 + after**2)).log().mean(0)
    return Gain(float(gains.mean()), float(gains.std()) / math.sqrt(len(gains)))


def nudges(trial: Trial) -> dict[str, float]:
    """For each parameter, a change that is small but stands out from the solver's own unsteadiness."""
    sizes = {
        "across": 0.12,
        "along": 0.12,
        "turn": math.degrees(0.2 / (max(trial.frame.mask.shape[1:]) / 2)),
        "scale": 0.2 / (max(trial.frame.mask.shape[1:]) / 2),
        "spread_across": 0.08,
        "spread_along": 0.08,
        "pedestal": 0.01 * float(trial.y.abs().mean()),
    }
    if (extent := max(trial.frame.offsets)) >= 12:  # over fewer pixels, a tilt moves nothing
        sizes["tilt"] = math.degrees(0.2 / (extent / 2))
    return sizes


def fitted(trial: Trial, start: Fit, but: str | None = None) -> Fit:
    """All parameters ``but`` one, from a start that is within about half a pixel."""
    names = [name for name in nudges(trial) if name != but]
    rough = _is_soft(trial.frame.mask[0])
    fit = refined(trial, start, names, rough=rough)
    # Light that falls between two bands' places may belong to either, or to both, and each reading is a minimum.
    found = fit.correction
    between = min(abs(found.along) + found.spread_along, 1.0)
    readings = [replace(found, along=side * between, spread_along=0.0) for side in (-1, 1)]
    readings += [replace(found, along=-found.along), replace(found, along=0.0, spread_along=between)]
    fit = best(trial, fit, readings)
    fit = best(trial, fit, [moved(fit.correction, {"across": change}) for change in (-0.25, 0.25)])
    fit = refined(trial, fit, names, rough=rough)
    # In a small bright area a turn and a tilt can cancel, so that neither can be dropped alone.
    fit = best(trial, fit, [replace(fit.correction, turn=0.0, tilt=0.0, scale=0.0)])
    return polished(trial, pruned(trial, fit, names[::-1]))


def refined(trial: Trial, fit: Fit, names: Collection[str], rounds: int = ROUNDS, *, rough: bool = False) -> Fit:
    for _ in range(rounds):
        step = direction(trial, fit, names, rough=rough)
        before, fit = fit, best(trial, fit, [moved(fit.correction, step)])
        fit = best(trial, fit, [moved(before.correction, step, 0.4 if fit is before else 2.2)])
        if gain(before.errors, fit.errors).share < SETTLED:
            break
    return fit


def direction(trial: Trial, fit: Fit, names: Collection[str], *, rough: bool = False) -> dict[str, float]:
    """The Gauss-Newton step. The cube adapts to the camera, so each slope takes a solve, unless it is ``rough``."""
    now, guesses = vars(fit.correction), trial.rough_slopes(fit.correction) if rough else {}
    sizes, slopes = {name: size for name, size in nudges(trial).items() if name in names}, {}
    for name in sizes:
        if rough and name in GEOMETRY:
            slopes[name] = sizes[name] * guesses[name]
        else:
            sizes[name] *= _side(trial, fit.correction, name, sizes[name])
            slopes[name] = trial.errors(moved(fit.correction, {name: sizes[name]})) - fit.errors
    while slopes:
        counts = _step(fit.errors, [*slopes.values()]).tolist()
        step = {name: count * sizes[name] for name, count in zip(slopes, counts, strict=True)}
        blocked = [name for name in step if "spread" in name and now[name] <= SPREADS[0] and step[name] < 0]
        if not blocked:
            return step
        del slopes[blocked[0]]
    return {}


def promise(errors: Tensor, slopes: list[Tensor]) -> float:
    """The gain if errors changed in proportion to ``slopes``."""
    return gain(errors, errors + _step(errors, slopes) @ torch.stack(slopes)).share


def best(trial: Trial, fit: Fit, others: list[Correction]) -> Fit:
    for other in others:
        if gain(fit.errors, errors := trial.errors(other)).share > 0:
            fit = Fit(other, errors)
    return fit


def polished(trial: Trial, fit: Fit) -> Fit:
    """Each parameter at the lowest point of a parabola. Rough slopes stop a little short of that."""
    step = {}
    for name, size in nudges(trial).items():
        if getattr(fit.correction, name):
            sides = [moved(fit.correction, {name: size}, length) for length in (-1, 1)]
            below, above = (gain(fit.errors, trial.errors(side)).share for side in sides)
            length = (below - above) / (2 * (below + above)) if below + above < 0 else math.copysign(1, above - below)
            step[name] = size * min(max(length, -1.5), 1.5)
    return best(trial, fit, [moved(fit.correction, step, length) for length in (1, 0.5)])


def pruned(trial: Trial, fit: Fit, names: Collection[str]) -> Fit:
    """Without the parameters that are tiny or implausible, or together make no clear difference."""
    now, sizes = vars(fit.correction), nudges(trial)
    dropped = [name for name in names if abs(now[name]) < TINY * sizes[name]]
    # Too low a black level leaves pixels below zero. Without any, it only makes up for the solver's smoothing.
    if "pedestal" in names and now["pedestal"] < 0 <= trial.frame.y.min():
        dropped.append("pedestal")
    fit = Fit.of(trial, moved(fit.correction, {name: -now[name] for name in dropped}))
    whole = fit.errors
    for name in names:
        if value := getattr(fit.correction, name):
            simpler = Fit.of(trial, moved(fit.correction, {name: -value}))
            if name == "tilt":  # for light from one end of the spectrum it is the same as a shift, which is simpler
                drop = math.tan(math.radians(value)) * max(trial.frame.offsets) / 2
                shifts = [moved(simpler.correction, {"across": drop}, share) for share in (-0.8, -0.4, 0.4, 0.8)]
                simpler = best(trial, simpler, shifts)
            if not any(gain(simpler.errors, errors).exceeds(WORTHWHILE, 2) for errors in (fit.errors, whole)):
                fit = simpler
    return fit


def _is_soft(mask: Tensor) -> bool:
    return all(mask.diff(dim=axis).square().mean() < 2 * (1 - SOFT) * mask.var() for axis in (0, 1))


def _side(trial: Trial, correction: Correction, name: str, size: float) -> float:
    """Which way to nudge. Interpolation has a kink at each whole pixel, and a slope says nothing of its other side."""
    value = getattr(correction, name)
    if name not in ("across", "along", "turn", "tilt", "scale"):
        return 1
    if value % 1:
        return math.copysign(1, 0.5 - value % 1 if name in ("across", "along") else value)
    return max((1, -1), key=lambda side: trial.likeness(moved(correction, {name: size}, side)))


def _step(errors: Tensor, slopes: list[Tensor]) -> Tensor:
    """How many nudges of each parameter minimise the loss, if errors change by ``slopes`` for each."""
    matrix, errors = torch.stack(slopes).double(), errors.double()
    step = matrix.new_zeros(len(matrix))
    for _ in range(3):
        left = errors + step @ matrix
        weighted = matrix * (_usual(left) ** 2 + left**2).reciprocal().mean(0)
        normal = weighted @ matrix.T
        step = -torch.linalg.solve(normal + torch.diag(1e-3 * normal.diag() + 1e-9), weighted @ errors)
    return step.float()


def _usual(errors: Tensor) -> Tensor:
    """Two sizes (2, 1): that of the dark pixels, which show a pedestal, and that of the bright, which show the mask."""
    median, mean = errors.abs().median(), errors.abs().mean()
    return torch.stack([median / 2 + mean / 8, median + mean])[:, None] + 1e-9


def moved(correction: Correction, step: dict[str, float], length: float = 1) -> Correction:
    values = {name: getattr(correction, name) + length * change for name, change in step.items()}
    spreads = {name: min(max(value, SPREADS[0]), SPREADS[1]) for name, value in values.items() if "spread" in name}
    return replace(correction, **values | spreads)  # type: ignore[arg-type]
