"""The Trident Transformer block: a spatial, a cross-spectral and a cross-prior flow, then a feed-forward."""

import math
from typing import Literal, get_args

from torch import Tensor, nn

from cassi_fast.models.padding import cropped, reflect_to_multiple
from cassi_fast.models.parameters import bias_for, depthwise, kernel, ones
from cassi_fast.ops.fused import fused
from cassi_fast.ops.fused.steps import (
    between,
    concat,
    convolve,
    gated_gelu,
    gelu,
    gram,
    grow,
    halves,
    normalize,
    pixel_mean,
    shrink,
    sigmoid,
    softmax,
)
from cassi_fast.ops.network import folds

from .mobile import Mobile
from .prior import TOKEN_WIDTH

MergeForm = Literal["two-step", "two-step-gelu", "one-step"]


class SpatialFlow(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = ones(channels)
        self.mobile = Mobile(channels, 2 * channels, channels)
        self.to_map = kernel(channels, 1)

    @fused
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The flow m, and the one-channel map σ with which it modulates the cross-spectral flow."""
        m = self.mobile(normalize(x, self.norm))
        return m, convolve(m, self.to_map)


class CrossSpectralFlow(nn.Module):
    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = ones(channels)
        self.map_down = depthwise(1, 2)
        self.map_down_bias = bias_for(self.map_down)
        self.qk_down = depthwise(channels, 2)
        self.qk_expand = kernel(channels, 4 * channels)
        self.qk_local = kernel(2, 4 * channels, 3)
        self.v_expand = kernel(1, 2 * channels)
        self.v_expand_bias = bias_for(self.v_expand)
        self.v_local = kernel(2, 2 * channels, 3, 5)
        self.v_down = depthwise(2 * channels, 2)
        self.v_mix = kernel(2 * channels, 2 * channels)
        self.temperature = ones(heads, 1, 1)
        self.up = depthwise(2 * channels, 4)
        self.project = kernel(2 * channels, channels)

    @fused
    def forward(self, x: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        """The flow e, and the values v, which are also the cross-prior flow's input."""
        u = normalize(x, self.norm)
        qk = convolve(convolve(shrink(u, self.qk_down), self.qk_expand), self.qk_local)
        qk = qk * shrink(sigma, self.map_down, self.map_down_bias)
        v = convolve(convolve(u, self.v_expand, self.v_expand_bias), self.v_local) * sigma
        products, squared_norms = gram(*halves(qk), self.heads), gram(qk, qk, qk.shape[1])
        attention = between(folds.channel_attention, products, squared_norms, self.temperature, self.v_mix)
        return convolve(grow(convolve(shrink(v, self.v_down), attention), self.up), self.project), v


class Exchange(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        squeezed = max(width // 8, 1)
        self.squeeze = kernel(channels, squeezed)
        self.norm = ones(squeezed)
        self.excite = kernel(squeezed, channels)
        self.mix = kernel(channels, channels)

    @fused
    def forward(self, m: Tensor, e: Tensor) -> Tensor:
        """The spatial flow m under the gate γ that it gets from the cross-spectral flow e."""
        squeezed = normalize(convolve(pixel_mean(e, keepdim=True), self.squeeze), self.norm)
        gamma = sigmoid(convolve(gelu(squeezed), self.excite))
        return convolve(convolve(gelu(m), gamma.flatten(1)), self.mix)


class CrossPriorFlow(nn.Module):
    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_down = depthwise(2 * channels, 2)
        self.query_mix = kernel(2 * channels, 2 * channels)
        self.tokens = nn.Linear(TOKEN_WIDTH, 4 * channels)
        self.temperature = ones(heads, 1, 1)
        self.up = depthwise(2 * channels, 4)
        self.project = kernel(2 * channels, channels)

    @fused
    def forward(self, v: Tensor, tokens: Tensor) -> Tensor:
        """The flow p: what each pixel of v takes from the prior's tokens (B, T, 256)."""
        weights = self.tokens.weight, self.tokens.bias, self.temperature, self.query_mix
        keys, values = between(folds.token_keys_values, tokens, *weights)
        attention = softmax(convolve(shrink(v, self.query_down), keys), self.heads)
        return convolve(grow(convolve(attention, values), self.up), self.project)


def _joined(a: Tensor, b: Tensor, width: int) -> Tensor:
    return a + b if a.shape[1] == width else concat(a, b)


class Merge(nn.Module):
    def __init__(self, channels: int, width: int, form: MergeForm) -> None:
        super().__init__()
        self.activated = form == "two-step-gelu"
        self.first = None if form == "one-step" else kernel(width, width)
        self.first_bias = None if self.first is None else bias_for(self.first)
        self.last = kernel((2 * channels if self.first is None else width) + channels, width)
        self.last_bias = bias_for(self.last)

    @fused
    def forward(self, a: Tensor, b: Tensor, p: Tensor) -> Tensor:
        """The three flows as one."""
        if self.first is None:
            return convolve(concat(a, b, p), self.last, self.last_bias)
        t = self._activate(convolve(_joined(a, b, len(self.first)), self.first, self.first_bias))
        return self._activate(convolve(concat(t, p), self.last, self.last_bias))

    def _activate(self, t: Tensor) -> Tensor:
        return gelu(t) if self.activated else t


class FeedForward(nn.Module):
    """x + project(gelu(gate) · value), where [gate, value] = depthwise(expand(norm(x))), for images (B, C, H, W).

    >>> import torch
    >>> FeedForward(8)(torch.rand(1, 8, 5, 7)).shape
    torch.Size([1, 8, 5, 7])
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = int(2.66 * channels)
        self.norm = ones(channels)
        self.expand = kernel(channels, 2 * hidden)
        self.depthwise = depthwise(2 * hidden)
        self.project = kernel(hidden, channels)

    @fused
    def forward(self, x: Tensor) -> Tensor:
        hidden = convolve(convolve(normalize(x, self.norm), self.expand), self.depthwise)
        return x + convolve(gated_gelu(hidden), self.project)


class TridentBlock(nn.Module):
    """The Trident Transformer block of LDM-DUN, for images (B, C, H, W) of any size.

    With several ``heads`` each flow takes half of the channels. With a form of ``merge`` the block has the cross-prior
    flow too, and takes the prior's tokens (B, T, 256).

    >>> import torch
    >>> TridentBlock(16)(torch.rand(1, 16, 5, 7)).shape
    torch.Size([1, 16, 5, 7])
    """

    def __init__(self, channels: int, heads: int = 1, merge: MergeForm | None = None) -> None:
        super().__init__()
        if heads < 1 or channels < 1 or (heads > 1 and channels % math.lcm(2, heads)):
            raise ValueError(f"expected channels that two flows and {heads} heads can share, got {channels}")
        if merge is not None and merge not in get_args(MergeForm):
            raise ValueError(f"expected merge to be None or one of {get_args(MergeForm)}, got {merge!r}")
        self.split, self.with_prior = heads > 1, merge is not None
        each = channels // 2 if self.split else channels
        self.spatial = SpatialFlow(each)
        self.spectral = CrossSpectralFlow(each, heads)
        self.exchange = Exchange(each, channels)
        if merge is not None:
            self.prior = CrossPriorFlow(each, heads)
            self.merge = Merge(each, channels, merge)
        self.feed_forward = FeedForward(channels)

    @fused
    def forward(self, x: Tensor, tokens: Tensor | None = None) -> Tensor:
        if self.with_prior and tokens is None:
            raise ValueError("expected the prior's tokens for a block with a merge, got None")
        padded = reflect_to_multiple(x, 2)
        xa, xb = halves(padded) if self.split else (padded, padded)
        m, sigma = self.spatial(xa)
        e, v = self.spectral(xb, sigma)
        a, b = xa + self.exchange(m, e), xb + e
        t = self.merge(a, b, self.prior(v, tokens)) if self.with_prior else _joined(a, b, x.shape[1])
        return cropped(self.feed_forward(t), x)
