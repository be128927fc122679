"""A stage of TEP-net, and the channel attention in its prior."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cassi_fast.models.parameters import bias_for, kernel
from cassi_fast.models.projections import GAPProjection
from cassi_fast.ops.fused import fused
from cassi_fast.ops.fused.steps import between, convolve, gelu, gram, sigmoid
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
        with torch.autocast(overlap.device.type, enabled=False):
            return self.cosines[axis] @ (overlap.to(self.cosines.dtype) / overlap.sum(1, keepdim=True))


def _shuffled(channels: Tensor, groups: int) -> Tensor:
    """ShuffleNet's order of each sample's values, as one row of an image."""
    return channels.reshape(channels.shape[0], groups, -1).mT.flatten(1)[:, None, None]


class AttentionBlock(nn.Module):
    """A residual shuffled multi-spectral channel attention block."""

    def __init__(self, width: int, shuffle_groups: int) -> None:
        super().__init__()
        self.shuffle_groups = shuffle_groups
        self.first, self.second = kernel(width, width, 3), kernel(width, width, 3)
        self.first_bias, self.second_bias = bias_for(self.first), bias_for(self.second)
        # Before a dense layer the shuffle would only permute weights, so each gate sees just its neighbours.
        self.correlate = nn.Conv1d(1, 1, NEIGHBOURS, padding=NEIGHBOURS // 2)

    @fused
    def forward(self, x: Tensor, basis: tuple[Tensor, Tensor]) -> Tensor:
        (along_rows, along_columns), width, groups = basis, x.shape[1], self.shuffle_groups
        features = convolve(gelu(convolve(x, self.first, self.first_bias)), self.second, self.second_bias)
        descriptors = between(_shuffled, gram(features * along_rows, along_columns, width), groups)
        gate = sigmoid(convolve(descriptors, between(Tensor.unsqueeze, self.correlate.weight, 0), self.correlate.bias))
        return x + convolve(features, between(_shuffled, gate, width // groups).flatten(1))


class Stage(nn.Module):
    def __init__(self, config: TEPNetConfig) -> None:
        super().__init__()
        self.project = GAPProjection(penalised=True)
        self.embedding = kernel(config.bands, config.width)
        self.blocks = nn.ModuleList(AttentionBlock(config.width, config.shuffle_groups) for _ in range(config.blocks))
        self.mapping = nn.Parameter(torch.zeros(config.bands, config.width, 1, 1))

    def forward(self, v: Tensor, y: Tensor, camera: CASSI, basis: tuple[Tensor, Tensor]) -> Tensor:
        return self.prior(self.project(v, y, camera), basis)

    @fused
    def prior(self, x: Tensor, basis: tuple[Tensor, Tensor]) -> Tensor:
        t = convolve(x, self.embedding)
        for block in self.blocks:
            t = block(t, basis)
        return x + convolve(t, self.mapping)
