"""Networks as a researcher would bring them."""

import random

import numpy as np
import torch
from torch import nn

import cassi_fast as cf


class Plain(nn.Module):
    def __init__(self, bands):
        super().__init__()
        self.mix = nn.Conv2d(bands, bands, 3, padding=1)

    def forward(self, y, camera):
        x = camera.adjoint(y / camera.gram().clamp_min(0.1))
        return x + self.mix(x)


class Awkward(nn.Module):
    """Batch statistics, a tied weight, weights that are never or seldom used, and three sources of randomness."""

    def __init__(self, bands=4, width=16):
        super().__init__()
        self.config = "none of our business"
        self.first, self.last = nn.Conv2d(bands, width, 3, padding=1), nn.Conv2d(width, bands, 1)
        self.mix, self.tied, self.seldom, self.never = (nn.Conv2d(width, width, 3, padding=1) for _ in range(4))
        self.tied.weight = self.mix.weight
        self.norm, self.dropout = nn.BatchNorm2d(width), nn.Dropout(0.1)
        self.to(memory_format=torch.channels_last)

    def forward(self, y, camera):
        x = camera.adjoint(y / camera.gram().clamp_min(0.1))
        t = self.dropout(self.norm(self.first(x)).relu())
        if self.training and random.random() < 0.3:
            t = t + np.random.rand() * self.seldom(t)
        return x + self.last(self.tied(self.mix(t).relu()))


class Brighter(cf.LDMDUN):
    def __init__(self, stages=1, gain=2, **settings):
        super().__init__(stages, **settings)
        self.gain = gain

    def forward(self, y, camera, **more):
        return self.gain * super().forward(y, camera, **more)
