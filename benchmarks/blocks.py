"""The blocks of `reference_blocks` with ``@fused``. They take their layers from there, and write each forward anew."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import reference_blocks as reference
from cassi_fast.ops.fused import fused, steps
from cassi_fast.ops.window_attention import window_attention


def norm(layer: nn.LayerNorm, x: Tensor) -> Tensor:
    return steps.layer_norm(x, layer.weight, layer.bias)


def channel_attention(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor) -> Tensor:
    heads = len(temperature)
    products, of_q, of_k = steps.gram(q, k, heads), steps.gram(q, q, q.shape[1]), steps.gram(k, k, k.shape[1])
    products, of_q, of_k = (sums.unflatten(1, (heads, -1)) for sums in (products, of_q, of_k))
    return steps.convolve(v, (products * (of_q * of_k.mT).rsqrt() * temperature).softmax(-1).flatten(1, 2))


def feed_forward(layers: reference.FeedForward, x: Tensor) -> Tensor:
    return x + layers.project(F.gelu(layers.local(F.gelu(layers.expand(norm(layers.norm, x))))))


class MST(reference.MST):
    @fused
    def forward(self, x: Tensor) -> Tensor:
        v = self.v(x)
        attended = self.project(channel_attention(self.q(x), self.k(x), v, self.temperature))
        return feed_forward(self.feed_forward, x + attended + self.position_out(F.gelu(self.position_in(v))))


class DAUHST(reference.DAUHST):
    @fused
    def forward(self, x: Tensor) -> Tensor:
        u = norm(self.norm, x)
        local = window_attention(self.local_qkv(u), self.local_position)
        shuffled = window_attention(self.shuffled_qkv(u), self.shuffled_position, shuffled=True)
        return feed_forward(self.feed_forward, x + self.project(torch.cat([local, shuffled], 1)))


class Restormer(reference.Restormer):
    @fused
    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv_local(self.qkv(norm(self.attention_norm, x))).chunk(3, 1)
        x = x + self.merge(channel_attention(q, k, v, self.temperature))
        return x + self.project(steps.gated_gelu(self.local(self.expand(norm(self.norm, x)))))


class NAFNet(reference.NAFNet):
    @fused
    def forward(self, x: Tensor) -> Tensor:
        gated = torch.mul(*self.local(self.first_expand(norm(self.first_norm, x))).chunk(2, 1))
        attended = gated * self.attention(gated.mean((2, 3)))[..., None, None]
        x = x + self.first_project(attended) * self.first_gain[:, None, None]
        gated = torch.mul(*self.second_expand(norm(self.second_norm, x)).chunk(2, 1))
        return x + self.second_project(gated) * self.second_gain[:, None, None]


BLOCKS = {block.__name__: block for block in (MST, DAUHST, Restormer, NAFNet)}


def pair(name: str, channels: int, height: int, width: int, **options: int) -> tuple[nn.Module, nn.Module]:
    """A fused block for such images, and the ordinary one with the same weights."""
    sizes = (channels, height, width) if name == "DAUHST" else (channels,)
    ours, ordinary = BLOCKS[name](*sizes, **options), getattr(reference, name)(*sizes, **options)
    ours.load_state_dict(ordinary.state_dict())
    return ours, ordinary
