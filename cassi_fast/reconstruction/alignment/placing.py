"""Where a scene lies in pictures of it, such as a side camera's or the last cube's.

A *placement* (2, 3) takes the scene's (x, y, 1) to the picture's (x, y), with the edges of both at ±1.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, interpolate, pad

from .strips import Fit, Strips, centres, least_squares

MOST_STEPS = 5  # at each level of detail
SETTLED = 0.04  # of a level's pixel
SEARCHED = 40  # pixels across
SHARES = [1.25 * 0.95**step for step in range(30)]  # of the picture's height or width that the scene may fill


def stretched(device: torch.device) -> Tensor:
    """The scene fills the picture."""
    return torch.eye(2, 3, device=device)


def in_pixels(placement: Tensor, scene: Sequence[int], picture: Sequence[int]) -> Tensor:
    """The same map between (x, y) in pixels from the middles."""
    return placement * placement.new_tensor(picture[::-1])[:, None] / placement.new_tensor([*scene[::-1], 2])


def scale_of(placement: Tensor, scene: Sequence[int], picture: Sequence[int]) -> float:
    """The picture's pixels to one of the scene."""
    return float(in_pixels(placement, scene, picture)[:, :2].det().abs().sqrt())


def sampled(pictures: Tensor, placement: Tensor, points: Tensor, mode: str = "bicubic") -> Tensor:
    """Pictures (P, h, w) at the scene's ``points``. Beyond their edge they go on as they end."""
    return grid_sample(pictures[None], (points @ placement.T)[None], mode, "border", align_corners=False)[0]


def coverage(valid: Tensor, placement: Tensor, points: Tensor) -> Tensor:
    """Which of the scene's ``points`` lie among a picture's ``valid`` pixels (h, w)."""
    return grid_sample(valid[None, None].float(), (points @ placement.T)[None], align_corners=False)[0, 0] > 0.9


def resized(pictures: Tensor, factor: float) -> Tensor:
    size = [max(2, round(factor * length)) for length in pictures.shape[1:]]
    return interpolate(pictures[None], size, mode="bilinear", antialias=True)[0]


def fit_at(strips: Strips, pictures: Tensor, valid: Tensor, placement: Tensor) -> Fit:
    return strips.fit(sampled(pictures, placement, strips.points), coverage(valid, placement, strips.points))


def refined(
    strips: Strips, pictures: Tensor, valid: Tensor, placement: Tensor, coarsest: float, *, rigid: bool = True
) -> Tensor:
    """Gauss-Newton steps on the frame's prediction, first with pixels of ``coarsest`` times the scene's size.

    If it is ``rigid``, the scene is only shifted, turned and scaled.
    """
    moves = _rigid_moves(placement, strips.scene_shape) if rigid else torch.eye(6, device=placement.device)
    scale = scale_of(placement, strips.scene_shape, pictures.shape[1:])
    for level in range(max(0, round(math.log2(coarsest))), -1, -1):
        smooth = resized(pictures, 1 / (2**level * scale)) if 2**level * scale > 1.5 else pictures
        below, right = torch.gradient(smooth, spacing=[2 / length for length in smooth.shape[1:]], dim=(1, 2))
        for _ in range(MOST_STEPS):
            slopes = sampled(torch.cat([right, below]), placement, strips.points, "bilinear").unflatten(0, (2, -1))
            step = _step(strips, fit_at(strips, smooth, valid, placement), slopes, moves)
            reach = float(step.abs().sum(1) @ step.new_tensor(smooth.shape[:0:-1])) / 2  # in this level's pixels
            placement = placement + step / max(1, reach / 3)
            if reach < SETTLED * (4 if level else 1):
                break
    return placement


def _rigid_moves(placement: Tensor, scene: tuple[int, int]) -> Tensor:
    """Four changes of a placement, as columns."""
    aspect = scene[0] / scene[1]
    moves = [[0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1], [1, 0, 0, 0, 1, 0], [0, -aspect, 0, 1 / aspect, 0, 0]]
    return (placement[:, :2] @ placement.new_tensor(moves).view(4, 2, 3)).flatten(1).T


def _step(strips: Strips, fit: Fit, slopes: Tensor, moves: Tensor) -> Tensor:
    changes = torch.cat([(strips.responses(slope) @ fit.factors) * strips.places for slope in slopes], 2) @ moves
    # Less what other spectra can do as well: they may pass for a shift along the dispersion.
    changes -= fit.responses @ least_squares(fit.responses, changes, fit.weights)
    return (moves @ least_squares(*(tiles.flatten(0, 1) for tiles in (changes, fit.errors, fit.weights)))).view(2, 3)


def detail(pictures: Tensor) -> Tensor:
    return pictures - avg_pool2d(pictures, 7, 1, 3, count_include_pad=False)


def searched(scene: Tensor, picture: Tensor) -> list[Tensor]:
    """For each of its flips and quarter turns, the likeliest placement of a grey scene (1, H, W) in a grey picture."""
    pattern = detail(resized(scene, SEARCHED / math.sqrt(scene.numel())))[0]
    picture = resized(picture, min(1, 6 * SEARCHED / math.sqrt(picture.numel())))
    found = []
    for swapped in (False, True):
        for signs in ((1, 1), (-1, 1), (1, -1), (-1, -1)):
            turned = (pattern.T if swapped else pattern).flip([1 - axis for axis in (0, 1) if signs[axis] < 0])
            filling = max(turned.shape[0] / picture.shape[1], turned.shape[1] / picture.shape[2])
            matches = (_best_match(turned, detail(resized(picture, filling / share))[0]) for share in SHARES)
            likeness, sizes, middle = max(matches, key=lambda match: match[0])
            linear = torch.diag(sizes * sizes.new_tensor(signs))
            found.append((likeness, torch.cat([linear.flip(1) if swapped else linear, middle[:, None]], 1)))
    return [placement for _, placement in sorted(found, key=lambda match: -match[0])]


def _best_match(pattern: Tensor, picture: Tensor) -> tuple[float, Tensor, Tensor]:
    """The highest normalised correlation, and the (x, y) of the pattern's half size and middle in the picture there."""
    height, width = pattern.shape
    padded = pad(picture, (width // 4, width // 4, height // 4, height // 4))
    images, kernels = torch.stack([padded, padded.square()]), torch.stack([pattern, torch.ones_like(pattern)])
    sums = torch.fft.irfft2(torch.fft.rfft2(images) * torch.fft.rfft2(kernels, padded.shape).conj(), padded.shape)
    product, energy = sums[:, : max(1, len(padded) - height + 1), : max(1, padded.shape[1] - width + 1)]
    likeness = product / (energy.clamp_min(1e-3 * energy.max() + 1e-30) * pattern.square().sum() + 1e-30).sqrt()
    top, left = divmod(int(likeness.argmax()), likeness.shape[1])
    whole, size = picture.new_tensor(picture.shape[::-1]), picture.new_tensor([width, height])
    middle = picture.new_tensor([left - width // 4, top - height // 4]) + size / 2
    return float(likeness.max()), size / whole, 2 * middle / whole - 1


def registered(pictures: Tensor, valid: Tensor, placement: Tensor, scene: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The pictures on the scene's pixels, each of which is the mean over its area, and which of those they cover."""
    import scipy.ndimage

    if pictures.shape[1:] == scene and torch.equal(placement, stretched(placement.device)):
        return pictures, valid
    finer = max(1, math.floor(scale_of(placement, scene, pictures.shape[1:]) + 0.25))
    points = centres((finer * scene[0], finer * scene[1]), pictures.device)
    covered = avg_pool2d(coverage(valid, placement, points)[None].float(), finer)[0] == 1
    right, down = ((points @ placement.T + 1) * placement.new_tensor(pictures.shape[:0:-1]) / 2 - 0.5).cpu().unbind(2)
    # Bicubic interpolation would cost fine textures half a decibel.
    planes = [scipy.ndimage.map_coordinates(plane, (down, right), order=5, mode="reflect") for plane in pictures.cpu()]
    return avg_pool2d(torch.from_numpy(np.stack(planes)).to(pictures), finer), covered
