"""The Trident Transformer block: a spatial, a cross-spectral and a cross-prior flow, then a feed-forward."""

from torch import Tensor, nn

from cassi_fast.models.parameters import bias_for, depthwise, kernel, ones
from cassi_fast.ops.fused import computed
from cassi_fast.ops.network import folds, trident

from .config import LDMDUNConfig
from .mobile import Mobile
from .prior import TOKEN_WIDTH


class SpatialFlow(nn.Module):
    def __init__(self, channels: int, split: bool) -> None:
        super().__init__()
        self.split = split
        self.norm = ones(channels)
        self.mobile = Mobile(channels, 2 * channels, channels)
        self.to_map = kernel(channels, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """``x``, computed along the way; G(m); and the map σ that modulates the cross-spectral flow."""
        mobile, split = self.mobile, self.split
        hidden, mean = trident.spatial_hidden(x, self.norm, mobile.expand, mobile.depthwise, split=split)
        x, hidden, mean = computed(x, hidden, mean)
        gate = mobile.gate(mean)
        return x, *trident.spatial_flow(x, hidden, self.norm, gate, mobile.project, self.to_map, split=split)


class CrossSpectralFlow(nn.Module):
    def __init__(self, channels: int, heads: int, split: bool) -> None:
        super().__init__()
        self.heads, self.split = heads, split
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

    def inputs(self, x: Tensor, spatial_map: Tensor, *to_tokens: Tensor) -> tuple[Tensor, ...]:
        """What `forward` takes; then, given the cross-prior flow's weights for it, v's attention to the tokens."""
        return trident.attention_inputs(
            x,
            spatial_map,
            self.norm,
            self.map_down,
            self.map_down_bias,
            self.qk_down,
            self.qk_expand,
            self.qk_local,
            self.v_expand,
            self.v_expand_bias,
            self.v_local,
            self.v_down,
            *to_tokens,
            split=self.split,
            heads=self.heads,
        )

    def forward(self, products: Tensor, squared_norms: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """e and its mean."""
        attention = folds.channel_attention(products, squared_norms, self.temperature, self.v_mix)
        return computed(*trident.cross_spectral_flow(values, attention, self.up, self.project))


class Exchange(nn.Module):
    """The cross-spectral flow's gate γ on the spatial flow, and the pointwise step after it."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.squeeze = kernel(channels, width // 8)
        self.norm = ones(width // 8)
        self.excite = kernel(width // 8, channels)
        self.mix = kernel(channels, channels)

    def forward(self, mean: Tensor) -> Tensor:
        return computed(trident.exchange_gate(mean[..., None, None], self.squeeze, self.norm, self.excite)).flatten(1)


class CrossPriorFlow(nn.Module):
    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.query_down = depthwise(2 * channels, 2)
        self.query_mix = kernel(2 * channels, 2 * channels)
        self.tokens = nn.Linear(TOKEN_WIDTH, 4 * channels)
        self.temperature = ones(heads, 1, 1)
        self.up = depthwise(2 * channels, 4)
        self.project = kernel(2 * channels, channels)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return folds.token_keys_values(tokens, self.tokens.weight, self.tokens.bias, self.temperature, self.query_mix)


class Merge(nn.Module):
    def __init__(self, channels: int, width: int, config: LDMDUNConfig) -> None:
        super().__init__()
        two_steps = config.merge != "one-step"
        self.summed = two_steps and channels == width
        self.activated = config.merge == "two-step-gelu" and config.phase == 2
        self.first = kernel(width, width) if two_steps else None
        self.first_bias = None if self.first is None else bias_for(self.first)
        self.last = kernel((width if two_steps else 2 * channels) + channels, width)
        self.last_bias = bias_for(self.last)

    def forward(self, prior_project: Tensor) -> tuple[Tensor, ...]:
        """The weights for `cross_prior_merge`, with all that no GELU separates folded into one step."""
        return folds.merge_weights(
            self.last, self.last_bias, prior_project, self.first, self.first_bias, activated=self.activated
        )


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = int(2.66 * width)
        self.norm = ones(width)
        self.expand = kernel(width, 2 * hidden)
        self.depthwise = depthwise(2 * hidden)
        self.project = kernel(hidden, width)

    def forward(self, t: Tensor) -> Tensor:
        return trident.feed_forward(t, self.norm, self.expand, self.depthwise, self.project)


class TridentBlock(nn.Module):
    """A block at ``level`` 0, 1 or 2 of the denoiser. Below the top level each flow takes half of the channels."""

    def __init__(self, config: LDMDUNConfig, level: int, with_prior: bool) -> None:
        super().__init__()
        width, heads, split = config.width * 2**level, 2**level, level > 0
        channels = width // 2 if split else width
        self.spatial = SpatialFlow(channels, split)
        self.spectral = CrossSpectralFlow(channels, heads, split)
        self.exchange = Exchange(channels, width)
        self.with_prior = with_prior
        if with_prior:
            self.prior = CrossPriorFlow(channels, heads)
            self.merge = Merge(channels, width, config)
        self.feed_forward = FeedForward(width)

    def forward(self, x: Tensor, tokens: Tensor | None) -> Tensor:
        x, spatial, spatial_map = self.spatial(x)
        if not self.with_prior:
            spatial, *inputs = computed(spatial, *self.spectral.inputs(x, spatial_map))
            e, mean = self.spectral(*inputs)
            return self.feed_forward(trident.exchange(x, spatial, e, self.exchange(mean), self.exchange.mix))

        prior, merge = self.prior, self.merge
        keys, values = prior(tokens)
        spatial, *inputs, attention = computed(spatial, *self.spectral.inputs(x, spatial_map, prior.query_down, keys))
        e, mean = self.spectral(*inputs)
        weights = self.exchange(mean), self.exchange.mix, values, prior.up, *merge(prior.project)
        return self.feed_forward(trident.cross_prior_merge(x, spatial, e, attention, *weights, summed=merge.summed))
