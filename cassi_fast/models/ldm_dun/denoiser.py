"""The U-shaped denoiser of one stage."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cassi_fast.models.padding import reflect_to_multiple
from cassi_fast.models.parameters import depthwise, kernel
from cassi_fast.ops.fused import computed, joining
from cassi_fast.ops.network import interactions
from cassi_fast.ops.network.convolution import convolution
from cassi_fast.ops.network.folds import compose

from .config import LDMDUNConfig
from .trident import TridentBlock

BLOCK_LEVELS = (0, 1, 2, 1, 0)


class Features(NamedTuple):
    """What a denoiser hands to the next stage's."""

    k1: Tensor
    k2: Tensor
    e3: Tensor
    d2: Tensor
    d1: Tensor

    def for_block(self, index: int) -> tuple[Tensor, Tensor]:
        return ((self.k1, self.d1), (self.k2, self.d2), (self.e3, self.e3))[BLOCK_LEVELS[index]]


class Down(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = depthwise(4 * width)
        self.project = kernel(4 * width, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        return interactions.downsample(x, self.depthwise, self.project)


class UpAndFuse(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = depthwise(width // 2)
        self.project = kernel(width // 2, width)
        self.fusion = kernel(2 * width, width, 3)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        of_coarse, of_skip = self.fusion.chunk(2, 1)
        return interactions.upsample_and_fuse(skip, coarse, self.depthwise, compose(of_coarse, self.project), of_skip)


class BlockInteraction(nn.Module):
    """Mixes the three encoder levels into the skip connection of level 0 or 1."""

    up: Tensor
    down: Tensor

    def __init__(self, width: int, level: int) -> None:
        super().__init__()
        self.level = level
        self.widths = [width, 2 * width, 4 * width]
        outputs = self.widths[level]
        self.gather = kernel(sum(self.widths), outputs)
        self.local = kernel(outputs, outputs, 3)
        taps = torch.tensor([0.25, 0.75, 0.75, 0.25])
        self.register_buffer("up", torch.outer(taps, taps).repeat(outputs, 1, 1, 1), persistent=False)
        self.register_buffer("down", torch.full((width, 1, 2, 2), 0.25), persistent=False)

    def forward(self, e1: Tensor, e2: Tensor, e3: Tensor) -> Tensor:
        of_1, of_2, of_3 = self.gather.split(self.widths, 1)
        if self.level == 0:
            return interactions.mix_to_level_1(e1, e2, e3, of_1, of_2, of_3, self.up, self.local)
        return interactions.mix_to_level_2(e1, e2, e3, of_1, of_2, of_3, self.down, self.up, self.local)


class StageInteraction(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.of_encoded = kernel(width, width)
        self.of_decoded = kernel(width, width)
        self.gain = depthwise(width)
        self.offset = depthwise(width)

    def forward(self, t: Tensor, encoded: Tensor, decoded: Tensor) -> Tensor:
        return interactions.stage_interaction(
            t, encoded, decoded, self.of_encoded, self.of_decoded, self.gain, self.offset
        )


class Denoiser(nn.Module):
    def __init__(self, config: LDMDUNConfig, *, first: bool, with_prior: bool) -> None:
        super().__init__()
        width = config.width
        self.embedding = kernel(config.bands, width)
        self.blocks = nn.ModuleList(TridentBlock(config, level, with_prior) for level in BLOCK_LEVELS)
        self.downs = nn.ModuleList([Down(width), Down(2 * width)])
        self.block_interactions = nn.ModuleList([BlockInteraction(width, 0), BlockInteraction(width, 1)])
        self.ups = nn.ModuleList([UpAndFuse(2 * width), UpAndFuse(width)])
        self.stage_interactions = nn.ModuleList(
            [] if first else [StageInteraction(width * 2**level) for level in BLOCK_LEVELS]
        )
        self.mapping = kernel(width, config.bands)
        if config.projection != "learned":
            nn.init.zeros_(self.mapping)  # so that training starts from the projections alone

    def forward(self, x: Tensor, priors: Sequence[Tensor | None], previous: Features | None) -> tuple[Tensor, Features]:
        def block(index: int, t: Tensor) -> Tensor:
            t = self.blocks[index](t, priors[BLOCK_LEVELS[index]])
            return t if previous is None else self.stage_interactions[index](t, *previous.for_block(index))

        padded = reflect_to_multiple(x, 8)
        with joining(x):
            e1 = computed(block(0, convolution(padded, self.embedding)))
            e2 = computed(block(1, self.downs[0](e1)))
            e3 = computed(block(2, self.downs[1](e2)))
            k1, k2 = computed(*[mix(e1, e2, e3) for mix in self.block_interactions])
            d2 = computed(block(3, self.ups[0](e3, k2)))
            d1 = block(4, self.ups[1](d2, k1))
            d1, result = computed(d1, convolution(d1, self.mapping, residual=padded))
        return result[..., : x.shape[2], : x.shape[3]], Features(k1, k2, e3, d2, d1)
