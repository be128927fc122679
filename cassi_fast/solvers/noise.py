"""How noisy a view is, from its smoothest patches."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

SIDE = 6  # of a patch
MOST_PATCHES = 2000
LEVELS = 4  # of brightness, each with its own noise
QUIET = 0.25  # of a level's patches are taken to have no detail,
QUIET_SHARE = 0.8  # and pure noise leaves that quantile at this share of its variance


def variance(image: Tensor, valid: Tensor, patterns: Tensor) -> Tensor:
    """The noise's variance at each pixel of an image (H, W), as it depends on the brightness there.

    Where a scene is smooth, its image is a mixture of ``patterns`` (P, H, W), of which the first is the grey one.
    """
    if min(image.shape) < SIDE:
        return torch.zeros_like(image)
    planes = torch.cat([image[None], valid[None], patterns]).unfold(1, SIDE, SIDE).unfold(2, SIDE, SIDE)
    stride = 1 + int((planes.shape[1] * planes.shape[2] / MOST_PATCHES) ** 0.5)
    values, kept, *flats = planes[:, ::stride, ::stride].flatten(3).flatten(1, 2).cpu().double()
    down, right = torch.cartesian_prod(*[torch.linspace(-1, 1, SIDE, dtype=torch.float64)] * 2).T
    slopes = [flats[0] * slope for slope in (down, right, down * down, down * right, right * right)]
    basis = torch.linalg.qr(torch.stack([*flats, *slopes], 2) * kept[..., None]).Q
    values = values * kept
    unexplained = values.square().sum(1) - (values[:, None] @ basis).square().sum((1, 2))
    whole = kept.mean(1) > 0.8
    if whole.sum() < LEVELS:
        return torch.zeros_like(image)
    means, order = (values.sum(1) / kept.sum(1))[whole].clamp_min(1e-12).sort()
    variances = (unexplained / (kept.sum(1) - basis.shape[2]))[whole][order].clamp_min(0)

    # Dark backgrounds would otherwise fill most of the levels.
    level_of = (LEVELS * means.sqrt().cumsum(0) / means.sqrt().sum()).long().clamp_max(LEVELS - 1)
    groups = [level_of == level for level in level_of.unique()]
    levels = np.array([means[group].median() for group in groups])
    found = levels * [float((variances / means)[group].quantile(QUIET)) / QUIET_SHARE for group in groups]
    # Noise neither falls as the light grows nor outgrows it. What does is detail.
    slope = np.minimum.accumulate(np.minimum.accumulate(found[::-1])[::-1] / levels)
    total, share = avg_pool2d(torch.stack([image * valid, valid.float()]), 5, 1, 2)
    light = (total / share.clamp_min(1e-3)).cpu().numpy()
    estimate = np.interp(light, levels, slope * levels) + slope[-1] * np.maximum(light - levels[-1], 0)
    return torch.from_numpy(estimate).to(image)
