"""A network of one layer, twice, that takes the place of LDM-DUN and its reference."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.shifts import LOOPS
from cassi_fast.ops.fused import Image, Weight, fused
from cassi_fast.ops.fused.steps import convolve


@fused
def mix(x: Image, weight: Weight) -> Image:
    return convolve(x, weight)


class Ours(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(0, 0.01, 28 * 28).view(28, 28, 1, 1))

    def forward(self, y, camera, noise=None):
        return mix(camera.adjoint(y), self.weight)

    def loss(self, y, camera, truth, noise=None):
        return F.mse_loss(self(y, camera, noise), truth)


class Reference(Ours):
    shifts = LOOPS

    def forward(self, y, phi, noise):
        return F.conv2d(self.shifts.unshear(phi * y[:, None], 2), self.weight)
