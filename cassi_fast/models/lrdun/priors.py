"""The two proximal networks of a stage: one for the spectra, and a U-Net for their images."""

import torch.nn.functional as F
from torch import Tensor, nn

from cassi_fast.models.padding import cropped, reflect_to_multiple
from cassi_fast.models.parameters import bias_for, depthwise, kernel, ones, zeros
from cassi_fast.ops.fused import fused
from cassi_fast.ops.fused.steps import between, concat, convolve, gelu, grow, layer_norm, pixel_mean, shrink
from cassi_fast.ops.network.folds import norm_factors

WINDOW = 11
EXPANSION = 2.66


class SpectralPrior(nn.Module):
    """Convolutions along the bands of spectra (B, width, L)."""

    def __init__(self, width: int, bands: int) -> None:
        super().__init__()
        self.norm, self.norm_bias = ones(bands), zeros(bands)
        self.expand, self.local = kernel(width, 2 * width, 1, 3), kernel(1, 2 * width, 1, 5)
        self.project = kernel(2 * width, width, 1, 3)

    def forward(self, spectra: Tensor) -> Tensor:
        normalised = F.layer_norm(spectra, self.norm.shape, self.norm, self.norm_bias)
        return spectra + self.change(normalised[:, :, None])[:, :, 0]

    @fused
    def change(self, row: Tensor) -> Tensor:
        return convolve(gelu(convolve(gelu(convolve(row, self.expand)), self.local)), self.project)


class Attention(nn.Module):
    """Each value is weighted by a wide window around it."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm, self.norm_bias = ones(channels), zeros(channels)
        self.to_weights, self.window = kernel(channels, channels), depthwise(channels, WINDOW)
        self.to_values, self.project = kernel(channels, channels), kernel(channels, channels)
        self.project_bias = bias_for(self.project)

    @fused
    def forward(self, x: Tensor) -> Tensor:
        u = layer_norm(x, self.norm, self.norm_bias)
        weighted = convolve(convolve(u, self.to_weights), self.window) * convolve(u, self.to_values)
        return x + convolve(weighted, self.project, self.project_bias)


class FeedForward(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = int(EXPANSION * channels)
        self.norm, self.norm_bias = ones(channels), zeros(channels)
        self.expand, self.local, self.project = kernel(channels, hidden), depthwise(hidden), kernel(hidden, channels)

    @fused
    def forward(self, x: Tensor) -> Tensor:
        # Unlike `instance_norm` this needs no pass of its own. It would be inexact for a channel with a large mean and
        # almost no variance, but the zeros around the image give every channel some.
        gain, shift = between(norm_factors, pixel_mean(x), pixel_mean(x * x), self.norm, self.norm_bias)
        hidden = gelu(convolve(convolve(x, gain, shift), self.expand))
        return x + convolve(gelu(convolve(hidden, self.local)), self.project)


def block(channels: int) -> nn.Sequential:
    return nn.Sequential(Attention(channels), FeedForward(channels), Attention(channels), FeedForward(channels))


class Up(nn.Module):
    """Doubles the size, and joins the result with the encoder's image of that size."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.grow = kernel(channels, 2 * channels, 2)  # transposed, so its inputs come first
        self.grow_bias = zeros(channels)
        self.fusion = kernel(2 * channels, channels)

    @fused
    def forward(self, coarse: Tensor, skipped: Tensor) -> Tensor:
        return convolve(concat(grow(coarse, self.grow, self.grow_bias, groups=1), skipped), self.fusion)


class SpatialPrior(nn.Module):
    """A U-Net of three levels, for images (B, width, H, W) of any size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = kernel(width, width, 3)
        self.blocks = nn.ModuleList(block(width * factor) for factor in (1, 2, 4, 2, 1))
        self.first_down, self.second_down = kernel(width, 2 * width, 4), kernel(2 * width, 4 * width, 4)
        self.first_up, self.second_up = Up(2 * width), Up(width)
        self.mapping = kernel(width, width, 3)

    def forward(self, images: Tensor) -> Tensor:
        return cropped(self.refined(reflect_to_multiple(images, 4)), images)

    @fused
    def refined(self, images: Tensor) -> Tensor:
        one = self.blocks[0](convolve(images, self.embedding))
        two = self.blocks[1](shrink(one, self.first_down))
        three = self.blocks[2](shrink(two, self.second_down))
        two = self.blocks[3](self.first_up(three, two))
        one = self.blocks[4](self.second_up(two, one))
        return images + convolve(one, self.mapping)
