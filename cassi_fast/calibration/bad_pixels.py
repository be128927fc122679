"""Finds a frame's hot and dead pixels, without solving for the scene.

Such a pixel is far from what its row leads one to expect, and it is alone in that. Light from the scene is not: the
disperser draws even one point out into a streak.
"""

import logging
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d, pad

from cassi_fast.physics.camera import CASSI, flat_field
from cassi_fast.physics.checks import four_axes
from cassi_fast.solvers.exposure import PATCH

from .correction import lengthwise, whole_step
from .pattern import local_mean

CELL = 16  # pixels across, of a square whose usual deviation is measured
USUAL = 14  # the rank in a cell of that deviation: one that so many pixels reach is the scene's or the noise's
FAR = 4.0  # times the usual deviation, which makes 6 σ for Gaussian noise
NEAR = 3  # bands or rows within which a pixel's companions lie
ALIKE = 0.2  # the share of its deviation that a companion has
MOST_NEEDED = 3  # companions
PASSES = 6  # the hottest pixels hide milder ones

log = logging.getLogger(__name__)


def without_bad_pixels(y: Tensor, valid: Tensor, camera: CASSI) -> tuple[Tensor, Tensor]:
    """Frames (B, H, W') that are 0 at their hot and dead pixels too, and the pixels that are still ``valid``."""
    cameras = map(camera.with_mask, four_axes(camera.mask).expand(len(y), -1, -1, -1).split(1))
    bad = torch.stack([bad_pixels(*frame) for frame in zip(y, valid, cameras, strict=True)])
    if not (count := int(bad.sum())):
        return y, valid
    log.info("left out %d hot or dead pixel%s", count, "s" * (count > 1))
    return y.masked_fill(bad, 0), valid & ~bad


@torch.no_grad()
def bad_pixels(y: Tensor, valid: Tensor, camera: CASSI) -> Tensor:
    """True at the hot and dead pixels among the ``valid`` ones of a frame (H, W'), for a camera with one mask."""
    y, valid, flat = (lengthwise(image, camera).contiguous() for image in (y, valid, flat_field(camera)[0].abs()))
    if min(y.shape) < CELL:  # too few pixels to tell what is usual
        return lengthwise(torch.zeros_like(valid), camera)
    step, kept = whole_step(camera), valid
    for _ in range(PASSES):
        y, flat = y * kept, flat * kept
        deviations = _deviations(y, flat, [step * count for count in range(1, NEAR + 2)], 1)
        usual = _usual(deviations)
        # Beside a dead pixel the others seem too bright, so the hot ones wait for the next pass.
        if not (found := _dead(y, flat, deviations, usual)).any():
            found = _hot(y, flat, deviations, usual, camera)
        if not found.any():
            break
        kept = kept & ~found
    return lengthwise(valid & ~kept, camera)


def _hot(y: Tensor, flat: Tensor, deviations: Tensor, usual: Tensor, camera: CASSI) -> Tensor:
    if not (hot := deviations > FAR * usual).any():
        return hot
    rows, columns = hot.nonzero().T
    # A streak stands out from its column, and a line across the dispersion from its row.
    in_column = _deviations(y, flat, range(1, NEAR + 1), 0)
    along = _around(in_column, rows, columns, _streak(camera))
    across = _around(deviations.T, columns, rows, range(1, NEAR + 1))
    around = torch.cat([along, across], 1)
    companions = around > torch.maximum(ALIKE * deviations[hot], 2 * usual[hot])[:, None]
    needed = _beyond_chance(companions, y.numel())
    # Of many hot pixels some find faint companions in the scene's detail, but a streak outshines each of its pixels.
    is_faint = (needed == MOST_NEEDED) & ((around * companions).sum(1) < 1.5 * deviations[hot])
    hot[rows, columns] = (companions.sum(1) < needed) | is_faint
    hot &= (in_column > deviations / 2) | (in_column == 0)  # else it is its row that is dark
    # A narrow band that comes through a sparse mask lights lone pixels too, but in crowds.
    crowd = local_mean(hot.float(), 2 * CELL + 1, mode="constant")
    hot &= crowd < 3 * hot.float().mean() + 3.5 / (2 * CELL + 1) ** 2
    # Single photons stand alone too, as do points of one band. But then so does the rest of the light, if there is any.
    rest, excess = (y * ~hot).double(), (deviations * ~hot).clamp_min(0).double()
    light = (rest.sum() - 3 * excess.norm()).clamp_min(0)
    hot &= deviations * light > 1.5 * FAR * (rest * excess).sum().abs()
    if max(camera.offsets) == 0:  # no point leaves a streak, and a hot pixel harms no other unless by the exposure
        hot &= y > avg_pool2d(rest[None], PATCH, ceil_mode=True, divisor_override=1).max()
    return hot


def _dead(y: Tensor, flat: Tensor, deviations: Tensor, usual: Tensor) -> Tensor:
    """Holes: far darker than even the second darkest of their neighbours would make them."""
    if not (dead := deviations < -FAR * usual).any():
        return dead
    grey = pad(torch.where(flat > 0, y / flat, 0)[None], (1,) * 4, mode="reflect")[0]
    expected = grey.unfold(0, 3, 1).unfold(1, 3, 1)[dead].flatten(1).kthvalue(3).values * flat[dead]
    return dead.masked_scatter(dead, expected > 5 * y[dead].maximum(0.6 * usual[dead]))


def _deviations(y: Tensor, flat: Tensor, distances: Sequence[int], axis: int) -> Tensor:
    """Each pixel less what it would have of a grey scene as bright as at these ``distances`` on both sides."""
    both, sums = torch.stack([y, flat]), y.new_zeros(2, *y.shape)
    for distance in distances:
        if (length := y.shape[axis] - distance) > 0:
            sums.narrow(axis + 1, 0, length).add_(both.narrow(axis + 1, distance, length))
            sums.narrow(axis + 1, distance, length).add_(both.narrow(axis + 1, 0, length))
    light, expected = sums
    # Where the mask shuts the neighbours out, they say nothing of this pixel.
    return torch.where(expected >= flat, y - flat * light / expected.clamp_min(1e-20), 0)


def _usual(deviations: Tensor) -> Tensor:
    """For each pixel, the deviation that is common near it or in the frame's busy parts."""
    height, width = deviations.shape
    whole = pad(deviations[None], (0, -width % CELL, 0, -height % CELL), mode="reflect")[0]
    cells = whole.unfold(0, CELL, CELL).unfold(1, CELL, CELL).flatten(2).topk(USUAL).values[..., -1].clamp_min(0)
    busy = cells.double().square().sum() / cells.double().sum().clamp_min(1e-300)
    near = max_pool2d(cells[None], 3, 1, 1)[0].clamp_min(busy.float())
    return near.repeat_interleave(CELL, 0).repeat_interleave(CELL, 1)[:height, :width]


def _streak(camera: CASSI) -> list[int]:
    """The distances between the pixels that one point lights. A mask for each band may shut out any of them."""
    offsets = np.sort(camera.offsets)
    reach = NEAR if camera.mask.shape[-3:-2] in ((), (1,)) else camera.bands
    gaps = np.concatenate([[1], *(offsets[count:] - offsets[:-count] for count in range(1, reach + 1))])
    return sorted({int(gap) for gap in (*np.floor(gaps), *np.ceil(gaps))} - {0})


def _around(image: Tensor, rows: Tensor, columns: Tensor, distances: Sequence[int]) -> Tensor:
    """The values (N, 2 · distances) to the left and right of N pixels, and 0 beyond the image."""
    shifts = columns.new_tensor(distances)
    places = columns[:, None] + torch.cat([-shifts, shifts])
    inside = places.clamp(0, image.shape[1] - 1)
    return image[rows[:, None], inside] * (inside == places)


def _beyond_chance(companions: Tensor, pixels: int) -> int:
    """How many companions no bad pixel is likely to have, if they are scattered as densely as those without any."""
    alone = int((~companions.any(1)).sum())
    expected = alone / pixels * companions.shape[1]
    return next((count for count in (1, 2) if alone * expected**count / math.factorial(count) < 0.02), MOST_NEEDED)
