"""Blocks in the style of four published networks, layer by layer in ordinary PyTorch. Images are (B, C, H, W).

`benchmarks/blocks.py` computes the same from these modules' weights with ``@fused``.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WINDOW = 8


def depthwise(channels: int, *, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=bias)


class ChannelNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)


def channel_attention(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor) -> Tensor:
    """Each channel is a token. ``temperature`` is (heads, 1, 1)."""
    queries, keys, values = (x.flatten(2).unflatten(1, (len(temperature), -1)) for x in (q, k, v))
    lengths = queries.norm(dim=-1, keepdim=True) * keys.norm(dim=-1, keepdim=True).mT
    weights = (queries @ keys.mT / lengths * temperature).softmax(-1)
    mixed = weights @ values if v.is_contiguous() else (values.mT @ weights.mT).mT  # in v's memory format
    return mixed.flatten(1, 2).unflatten(2, v.shape[2:])


class FeedForward(nn.Module):
    """As in MST and DAUHST."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = ChannelNorm(channels)
        self.expand = nn.Conv2d(channels, 4 * channels, 1, bias=False)
        self.local = depthwise(4 * channels)
        self.project = nn.Conv2d(4 * channels, channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.project(F.gelu(self.local(F.gelu(self.expand(self.norm(x))))))


class MST(nn.Module):
    """Spectral self-attention with a convolutional position embedding, and a feed-forward (Cai et al., CVPR 2022)."""

    def __init__(self, channels: int, heads: int = 1) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Conv2d(channels, channels, 1, bias=False) for _ in range(3))
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.project = nn.Conv2d(channels, channels, 1)
        self.position_in, self.position_out = depthwise(channels), depthwise(channels)
        self.feed_forward = FeedForward(channels)

    def forward(self, x: Tensor) -> Tensor:
        v = self.v(x)
        attended = self.project(channel_attention(self.q(x), self.k(x), v, self.temperature))
        return self.feed_forward(x + attended + self.position_out(F.gelu(self.position_in(v))))


class DAUHST(nn.Module):
    """Half-shuffle attention and a feed-forward (Cai et al., NeurIPS 2022).

    Half of the heads attend within each 8 × 8 window, and the others among the pixels at one place in all windows.
    """

    def __init__(self, channels: int, height: int, width: int, heads: int = 2) -> None:
        super().__init__()
        windows = height * width // WINDOW**2
        self.norm = ChannelNorm(channels)
        self.local_qkv, self.shuffled_qkv = (nn.Conv2d(channels, 3 * channels // 2, 1, bias=False) for _ in range(2))
        self.local_position = nn.Parameter(torch.randn(heads // 2, WINDOW**2, WINDOW**2))
        self.shuffled_position = nn.Parameter(torch.randn(heads // 2, windows, windows))
        self.project = nn.Conv2d(channels, channels, 1)
        self.feed_forward = FeedForward(channels)

    def forward(self, x: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        grid = batch, height // WINDOW, WINDOW, width // WINDOW, WINDOW

        def attend(qkv: Tensor, position: Tensor, order: tuple[int, ...]) -> Tensor:
            pixels = qkv.movedim(1, -1).reshape(*grid, -1).permute(*order, 5)
            q, k, v = pixels.flatten(3, 4).flatten(0, 2).unflatten(2, (3, len(position), -1)).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v, position[None]).transpose(1, 2)
            return mixed.reshape(*pixels.shape[:5], -1).movedim((0, 1, 2, 3, 4), order)

        u = self.norm(x)
        local = attend(self.local_qkv(u), self.local_position, (0, 1, 3, 2, 4))
        shuffled = attend(self.shuffled_qkv(u), self.shuffled_position, (0, 2, 4, 1, 3))
        both = torch.cat([local, shuffled], -1).reshape(batch, height, width, -1).movedim(-1, 1)
        return self.feed_forward(x + self.project(both))


class Restormer(nn.Module):
    """Transposed attention on depthwise features, and a gated feed-forward (Zamir et al., CVPR 2022)."""

    def __init__(self, channels: int, heads: int = 1) -> None:
        super().__init__()
        hidden = int(2.66 * channels)
        self.attention_norm, self.norm = ChannelNorm(channels), ChannelNorm(channels)
        self.qkv, self.qkv_local = nn.Conv2d(channels, 3 * channels, 1, bias=False), depthwise(3 * channels)
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.merge = nn.Conv2d(channels, channels, 1, bias=False)
        self.expand, self.local = nn.Conv2d(channels, 2 * hidden, 1, bias=False), depthwise(2 * hidden)
        self.project = nn.Conv2d(hidden, channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv_local(self.qkv(self.attention_norm(x))).chunk(3, 1)
        x = x + self.merge(channel_attention(q, k, v, self.temperature))
        gate, value = self.local(self.expand(self.norm(x))).chunk(2, 1)
        return x + self.project(F.gelu(gate) * value)


class NAFNet(nn.Module):
    """Two products of halves in place of activations, and a simplified channel attention (Chen et al., ECCV 2022)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = ChannelNorm(channels), ChannelNorm(channels)
        self.first_expand, self.second_expand = (nn.Conv2d(channels, 2 * channels, 1) for _ in range(2))
        self.local = depthwise(2 * channels, bias=True)
        self.attention = nn.Linear(channels, channels)
        self.first_project, self.second_project = (nn.Conv2d(channels, channels, 1) for _ in range(2))
        self.first_gain, self.second_gain = (nn.Parameter(torch.rand(channels)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        gated = torch.mul(*self.local(self.first_expand(self.first_norm(x))).chunk(2, 1))
        attended = gated * self.attention(gated.mean((2, 3)))[..., None, None]
        x = x + self.first_project(attended) * self.first_gain[:, None, None]
        gated = torch.mul(*self.second_expand(self.second_norm(x)).chunk(2, 1))
        return x + self.second_project(gated) * self.second_gain[:, None, None]
