"""TEP-net layer by layer in ordinary PyTorch, on a `TEPNet`'s weights: the baseline, and the tests' oracle."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.shifts import LOOPS, Shifts
from cassi_fast.models.tep_net.config import FREQUENCIES, GRID

STEP = 2
_WAVES = [
    [math.cos(math.pi * k * (n + 0.5) / GRID) * math.sqrt((2 if k else 1) / GRID) for n in range(GRID)]
    for k in range(GRID)
]
BASES = torch.stack([torch.outer(*torch.tensor([_WAVES[row], _WAVES[column]])) for row, column in FREQUENCIES])


def plain_block(block: Any, x: Tensor, bases: Tensor) -> Tensor:
    hidden = F.gelu(F.conv2d(x, block.first, block.first_bias, padding=1))
    features = F.conv2d(hidden, block.second, block.second_bias, padding=1)
    descriptors = (F.adaptive_avg_pool2d(features, GRID) * bases).sum((2, 3))
    shuffled = descriptors.unflatten(1, (block.shuffle_groups, -1)).mT
    gate = block.correlate(shuffled.flatten(1)[:, None]).view(shuffled.shape).mT.flatten(1).sigmoid()
    return x + features * gate[..., None, None]


def plain_forward(model: Any, y: Tensor, mask: Tensor, bases: Tensor = BASES, shifts: Shifts = LOOPS) -> Tensor:
    """For a mask (H, W) without dark pixels, and a step of 2."""
    (shear, unshear), bases = shifts, bases.to(y).repeat_interleave(model.config.width // len(bases), 0)
    phi, y = shear(mask.expand(1, model.config.bands, -1, -1), STEP), y[:, None]
    gram = phi.square().sum(1, keepdim=True)
    x = unshear(phi * (y / phi.sum(1, keepdim=True)), STEP)
    for stage in model.stages:
        s = shear(x, STEP)
        residual = (y - (phi * s).sum(1, keepdim=True)) / (gram + F.softplus(stage.project.penalty))
        x = unshear(s + phi * residual, STEP)
        features = F.conv2d(x, stage.embedding)
        for block in stage.blocks:
            features = plain_block(block, features, bases)
        x = x + F.conv2d(features, stage.mapping)
    return x
