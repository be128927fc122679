"""The U-shaped denoiser of one stage."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from cassi_fast.models.padding import cropped, reflect_to_multiple
from cassi_fast.models.parameters import depthwise, kernel
from cassi_fast.ops.fused import fused
from cassi_fast.ops.fused.steps import concat, convolve, downsample, gelu, shuffle, sigmoid, unshuffle, upsample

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

    @fused
    def forward(self, x: Tensor) -> Tensor:
        return convolve(convolve(unshuffle(x), self.depthwise), self.project)


class UpAndFuse(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = depthwise(width // 2)
        self.project = kernel(width // 2, width)
        self.fusion = kernel(2 * width, width, 3)

    @fused
    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        up = convolve(convolve(shuffle(coarse), self.depthwise), self.project)
        return convolve(concat(up, skip), self.fusion)


class BlockInteraction(nn.Module):
    """Mixes the three encoder levels into the skip connection of level 0 or 1."""

    def __init__(self, width: int, level: int) -> None:
        super().__init__()
        self.level = level
        outputs = width * 2**level
        self.gather = kernel(width + 2 * width + 4 * width, outputs)
        self.local = kernel(outputs, outputs, 3)

    @fused
    def forward(self, e1: Tensor, e2: Tensor, e3: Tensor) -> Tensor:
        resized = (e1, upsample(e2), upsample(upsample(e3))) if self.level == 0 else (downsample(e1), e2, upsample(e3))
        return convolve(gelu(convolve(concat(*resized), self.gather)), self.local)


class StageInteraction(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.of_encoded = kernel(width, width)
        self.of_decoded = kernel(width, width)
        self.gain = depthwise(width)
        self.offset = depthwise(width)

    @fused
    def forward(self, t: Tensor, encoded: Tensor, decoded: Tensor) -> Tensor:
        """``t``, modulated by the previous stage's features."""
        h = gelu(convolve(encoded, self.of_encoded) + convolve(decoded, self.of_decoded))
        return sigmoid(convolve(h, self.gain)) * t + convolve(h, self.offset)


class Denoiser(nn.Module):
    def __init__(self, config: LDMDUNConfig, *, first: bool, with_prior: bool) -> None:
        super().__init__()
        width = config.width
        self.embedding = kernel(config.bands, width)
        merge = "two-step" if config.merge == "two-step-gelu" and config.phase == 1 else config.merge
        self.blocks = nn.ModuleList(
            TridentBlock(width * 2**level, 2**level, merge if with_prior else None) for level in BLOCK_LEVELS
        )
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
        denoised, features = self.u_net(reflect_to_multiple(x, 8), priors, previous)
        return cropped(denoised, x), features

    @fused
    def u_net(self, x: Tensor, priors: Sequence[Tensor | None], previous: Features | None) -> tuple[Tensor, Features]:
        def block(index: int, t: Tensor) -> Tensor:
            t = self.blocks[index](t, priors[BLOCK_LEVELS[index]])
            return t if previous is None else self.stage_interactions[index](t, *previous.for_block(index))

        e1 = block(0, convolve(x, self.embedding))
        e2 = block(1, self.downs[0](e1))
        e3 = block(2, self.downs[1](e2))
        k1, k2 = (mix(e1, e2, e3) for mix in self.block_interactions)
        d2 = block(3, self.ups[0](e3, k2))
        d1 = block(4, self.ups[1](d2, k1))
        return x + convolve(d1, self.mapping), Features(k1, k2, e3, d2, d1)
