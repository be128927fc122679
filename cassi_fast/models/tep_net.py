"""TEP-net (Jin, Wei and Xiao, ACCV 2022): half-quadratic splitting with a prior of multi-spectral channel attention."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cassi_fast.models.config import ModelConfig
from cassi_fast.models.inputs import charbonnier, checked_measurement, checked_truth, first_estimate, scaled_band_sum
from cassi_fast.models.ldm_dun.projections import GAPProjection
from cassi_fast.models.parameters import bias_for, kernel
from cassi_fast.ops.network.channel_attention import first_block, next_block, prior_output
from cassi_fast.ops.network.convolution import convolution
from cassi_fast.physics.camera import CASSI

GRID = 7
# FcaNet's sixteen best frequencies (row, column) on that grid (Qin, Zhang, Wu and Li, ICCV 2021).
FREQUENCIES = (
    (0, 0), (0, 1), (6, 0), (0, 5), (0, 2), (1, 0), (1, 2), (4, 0),
    (5, 0), (1, 6), (3, 0), (0, 4), (0, 6), (0, 3), (3, 5), (2, 2),
)  # fmt: skip
NEIGHBOURS = 5


@dataclass(frozen=True, kw_only=True)
class TEPNetConfig(ModelConfig):
    """Only the sixteen frequency groups and g = 16 are the paper's. The other defaults are our own.

    Attributes:
        stages: how many times a data step and a prior follow each other.
        blocks: the residual attention blocks in each stage's prior.
        width: their channels, a multiple of 16.
        shuffle_groups: g of the channel shuffle, which divides ``width``. 1 leaves the order as it is.
    """

    stages: int = 6
    blocks: int = 2
    width: int = 32
    shuffle_groups: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("stages", "blocks", "width", "shuffle_groups"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise ValueError(f"expected {name} to be a positive integer, got {value!r}")
        if self.width % len(FREQUENCIES) or self.width % self.shuffle_groups:
            raise ValueError(f"expected a width divisible by 16 and by g = {self.shuffle_groups}, got {self.width}")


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


class TEPNet(nn.Module):
    """TEP-net, for scenes of any size and any camera. Its result is in the measurement's units.

    Takes the geometry as `CASSI` does (``bands``, ``step`` or ``offsets``, ``axis``, ``wavelengths``), and the fields
    of `TEPNetConfig`.

    >>> camera = CASSI(torch.rand(16, 16), bands=8)
    >>> TEPNet(stages=2, bands=8)(camera(torch.rand(1, 8, 16, 16)), camera).shape
    torch.Size([1, 8, 16, 16])
    """

    def __init__(self, stages: int = TEPNetConfig.stages, **settings: Any) -> None:
        super().__init__()
        self.config = TEPNetConfig.create(stages=stages, **settings)
        self.stages = nn.ModuleList(Stage(self.config) for _ in range(stages))
        self.basis = DCTBasis(self.config.width)

    def forward(self, y: Tensor, camera: CASSI) -> Tensor:
        """The cube (B, L, H, W) for the plain band sum ``y`` (B, H, W'). The batch may be left out."""
        x, unit = self._unfold(y, camera)
        x = x if unit is None else x / unit
        return x if y.ndim == 3 else x[0]

    def loss(self, y: Tensor, camera: CASSI, truth: Tensor) -> Tensor:
        """The Charbonnier loss on the cube."""
        x, unit = self._unfold(y, camera)
        return charbonnier(x - checked_truth(truth, x, unit))

    def _unfold(self, y: Tensor, camera: CASSI) -> tuple[Tensor, Tensor | None]:
        y, unit = scaled_band_sum(checked_measurement(y, camera, self.config, next(self.parameters())), self.config)
        x = first_estimate(y, camera)
        basis = self.basis(len(y), *camera.scene_shape)
        for stage in self.stages:
            x = stage(x, y, camera, basis)
        return x, unit
