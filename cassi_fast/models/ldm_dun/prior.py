"""The latent prior: its encoders, the diffusion that generates it, and its coarser forms."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cassi_fast.models.padding import reflect_to_multiple
from cassi_fast.models.parameters import bias_for, kernel
from cassi_fast.ops.fused import fused
from cassi_fast.ops.fused.steps import convolve, gelu, unshuffle
from cassi_fast.ops.network import diffusion

from .mobile import Mobile

TOKEN_GRID = 4
TOKENS = TOKEN_GRID**2
TOKEN_WIDTH = 256
FEATURES = 64
UNSHUFFLE = 4
DIFFUSION_STEPS = 16


class MobileFeatures(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        unshuffled = UNSHUFFLE**2 * channels
        self.first = Mobile(unshuffled, 4 * channels, FEATURES)
        self.blocks = nn.ModuleList(Mobile(FEATURES, 4 * FEATURES, FEATURES) for _ in range(2))
        self.last = Mobile(FEATURES, 4 * FEATURES, FEATURES)

    @fused
    def forward(self, x: Tensor) -> Tensor:
        t = self.first(unshuffle(x, UNSHUFFLE))
        for block in self.blocks:
            t = t + block(t)
        return self.last(t)


class Dense(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.weight = kernel(inputs, FEATURES, 3)
        self.bias = bias_for(self.weight)

    @fused
    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias)


class PlainFeatures(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = Dense(UNSHUFFLE**2 * channels)
        self.inner = nn.ModuleList(Dense(FEATURES) for _ in range(4))
        self.outer = nn.ModuleList(Dense(FEATURES) for _ in range(4))
        self.last = Dense(FEATURES)

    @fused
    def forward(self, x: Tensor) -> Tensor:
        t = gelu(self.first(unshuffle(x, UNSHUFFLE)))
        for inner, outer in zip(self.inner, self.outer, strict=True):
            t = t + outer(gelu(inner(t)))
        return self.last(t)


def _perceptron(width: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class LatentEncoder(nn.Module):
    """An image of any size becomes (B, 16, 256)."""

    def __init__(self, channels: int, form: str) -> None:
        super().__init__()
        self.features = MobileFeatures(channels) if form == "mobile" else PlainFeatures(channels)
        self.token_norm = nn.LayerNorm(FEATURES)
        self.token_mixer = _perceptron(TOKENS, TOKENS // 2)
        self.channel_norm = nn.LayerNorm(FEATURES)
        self.channel_mixer = _perceptron(FEATURES, 4 * FEATURES)
        self.widen = nn.Linear(FEATURES, TOKEN_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        t = F.adaptive_avg_pool2d(self.features(reflect_to_multiple(x, UNSHUFFLE)), TOKEN_GRID).flatten(2).mT
        t = t + self.token_mixer(self.token_norm(t).mT).mT
        t = t + self.channel_mixer(self.channel_norm(t))
        return F.gelu(self.widen(t))


class Diffusion(nn.Module):
    """Turns noise into the prior in 16 deterministic steps. Its MLP predicts the prior or, if asked, the noise."""

    def __init__(self, predicts_noise: bool) -> None:
        super().__init__()
        self.predicts_noise = predicts_noise
        self.first = nn.Linear(2 * TOKEN_WIDTH + 1, TOKEN_WIDTH)
        self.layers = nn.ModuleList(nn.Linear(TOKEN_WIDTH, TOKEN_WIDTH) for _ in range(4))

        beta = torch.linspace(0.1**0.5, 0.99**0.5, DIFFUSION_STEPS, dtype=torch.float64, device="cpu") ** 2
        kept = torch.cumprod(1 - beta, 0)
        kept_before = F.pad(kept[:-1], (1, 0), value=1.0)
        signal, noise = kept.sqrt(), (1 - kept).sqrt()
        of_prediction = beta * kept_before.sqrt() / (1 - kept)
        of_z = (1 - kept_before) * (1 - beta).sqrt() / (1 - kept)
        if predicts_noise:
            of_prediction, of_z = -of_prediction * noise / signal, of_z + of_prediction / signal
        time = torch.arange(DIFFUSION_STEPS, device="cpu") / (10 * DIFFUSION_STEPS)
        # One row for each step, the noisiest first.
        schedule = torch.stack([of_prediction, of_z, signal, noise, time], 1).flip(0)
        self.schedule: Tensor
        self.register_buffer("schedule", schedule.float(), persistent=False)

    def _mlp(self, condition: Tensor, time: Tensor) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        of_condition, of_z = self.first.weight.split(TOKEN_WIDTH + 1, 1)
        weights, biases = ([layer.get_parameter(name) for layer in self.layers] for name in ("weight", "bias"))
        return diffusion.conditioning(condition, time, of_condition, self.first.bias), [of_z, *weights], biases

    def forward(self, condition: Tensor, noise: Tensor, target: Tensor | None = None) -> Tensor:
        """The prior, from pure ``noise`` or, in training, from ``target`` as noisy as the schedule makes it."""
        schedule = self.schedule
        z = noise if target is None else schedule[0, 2] * target + schedule[0, 3] * noise
        return diffusion.reverse_diffusion(z, *self._mlp(condition, schedule[:, 4:]), schedule[:, :2])

    def predicted_noise(self, condition: Tensor, noise: Tensor, target: Tensor) -> Tensor:
        """The MLP's guess at ``noise`` at every step, (16, B, 16, 256)."""
        signal, spread = self.schedule[:, 2:4, None, None, None].unbind(1)
        return diffusion.predict(signal * target + spread * noise, *self._mlp(condition, self.schedule[:, 4:]))


class TokenReduction(nn.Module):
    """The prior for the denoiser's next level: a quarter as many tokens."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.across_tokens = nn.Linear(tokens, tokens // 4)
        self.across_channels = nn.Linear(TOKEN_WIDTH, TOKEN_WIDTH)

    def forward(self, z: Tensor) -> Tensor:
        return self.across_channels(self.across_tokens(z.mT).mT)
