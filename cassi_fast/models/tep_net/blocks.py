"""A stage of TEP-net, and the channel attention in its prior."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cassi_fast.models.parameters import bias_for, kernel
from cassi_fast.models.projections import GAPProjection
from cassi_fast.ops.network.channel_attention import first_block, next_block, prior_output
from cassi_fast.ops.network.convolution import convolution
from cassi_fast.physics.camera import CASSI

from .config import FREQUENCIES, GRID, TEPNetConfig

NEIGHBOURS = 5


class DCTBasis(nn.Module):
    """The weights that average an image to a 7 × 7 grid and take one orthonormal DCT-II coefficient of that.

    Each sixteenth of the channels has its own frequency.
    """

    cosines: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        cells = torch.arange(GRID, dtype=torch.float64)
        cosines = F.normalize(torch.cos(math.pi / GRID * cells[:, None] * (cells + 0.5)))
        frequencies = torch.tensor(FREQUENCIES).T.repeat_interleave(width // len(FREQUENCIES), 1)
        self.register_buffer("cosines", cosines[frequencies].float(), persistent=False)  # (2, C, 7)

    def forward(self, batch: int, height: int, width: int) -> tuple[Tensor, Tensor]:
        """Their two factors (B, C, H, W): one varies along the rows, and the other along the columns."""
        shape = batch, -1, height, width
        return self._waves(1, width)[:, None].expand(shape), self._waves(0, height)[..., None].expand(shape)

    def _waves(self, axis: int, size: int) -> Tensor:
        """Adaptive average pooling and the DCT along one axis: (C, size)."""
        cell, pixel = (torch.arange(count, device=self.cosines.device) for count in (GRID, size))
        overlap = ((pixel + 1) * GRID > cell[:, None] * size) & (pixel * GRID < (cell[:, None] + 1) * size)
        return self.cosines[axis] @ (overlap.to(self.cosines.dtype) / overlap.sum(1, keepdim=True))


class AttentionBlock(nn.Module):
    """The weights and the gate of a residual shuffled multi-spectral channel attention block."""

    def __init__(self, width: int, shuffle_groups: int) -> None:
        super().__init__()
        self.shuffle_groups = shuffle_groups
        self.first, self.second = kernel(width, width, 3), kernel(width, width, 3)
        self.first_bias, self.second_bias = bias_for(self.first), bias_for(self.second)
        # Before a dense layer the shuffle would only permute weights, so each gate sees just its neighbours.
        self.correlate = nn.Conv1d(1, 1, NEIGHBOURS, padding=NEIGHBOURS // 2)

    @property
    def layers(self) -> tuple[Tensor, ...]:
        return self.first, self.first_bias, self.second, self.second_bias

    def forward(self, descriptors: Tensor) -> Tensor:
        """The gate (B, C)."""
        shuffled = descriptors.to(self.first.dtype).flatten(1).unflatten(1, (self.shuffle_groups, -1)).mT
        mixed = convolution(shuffled.flatten(1)[:, None, None], self.correlate.weight[None], self.correlate.bias)
        return mixed.sigmoid().reshape(shuffled.shape).mT.flatten(1)


class Stage(nn.Module):
    def __init__(self, config: TEPNetConfig) -> None:
        super().__init__()
        self.project = GAPProjection(penalised=True)
        self.embedding = kernel(config.bands, config.width)
        self.blocks = nn.ModuleList(AttentionBlock(config.width, config.shuffle_groups) for _ in range(config.blocks))
        self.mapping = nn.Parameter(torch.zeros(config.bands, config.width, 1, 1))

    def forward(self, v: Tensor, y: Tensor, camera: CASSI, basis: tuple[Tensor, Tensor]) -> Tensor:
        x = self.project(v, y, camera)
        blocks: list[Any] = list(self.blocks)
        t, features, descriptors = first_block(x, self.embedding, *basis, *blocks[0].layers)
        for before, block in itertools.pairwise(blocks):
            t, features, descriptors = next_block(t, features, before(descriptors), *basis, *block.layers)
        return prior_output(t, features, blocks[-1](descriptors), x, self.mapping)
