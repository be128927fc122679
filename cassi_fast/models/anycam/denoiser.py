"""The learned prior. It knows no camera and no units: all that it sees is relative to a pixel's own light and doubt."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cassi_fast.ops.fused import fused, steps

from .belief import LEVELS, SPREADS, Doubts
from .config import AnyCamConfig

MAPS, GATES = 4, 4
DARK = 0.03  # of the scene's mean light; a pixel's hue fades below it
LEAST_VARIANCE = 1e-8
MOST_DOUBT = 10  # times the light that the frame reports; unlimited, doubt and change would feed each other


@fused
def smoothed(image: Tensor) -> Tensor:
    """One channel under a binomial window of 5 × 5."""
    line = 1 - torch.arange(-1, 2, dtype=image.dtype, device=image.device).abs() / 2
    window = torch.outer(line, line)[None, None] / 4
    return steps.convolve(steps.convolve(image, window), window)


class Features(NamedTuple):
    fine: Tensor  # the hidden channels at full size
    hue: Tensor  # the components, with a length of about 1
    detail: Tensor  # the components less their neighbourhood's
    edge: Tensor  # the detail in units of the doubt, and limited


class Head(nn.Module):
    window: Tensor

    def __init__(self, config: AnyCamConfig) -> None:
        super().__init__()
        self.mix = nn.Conv2d(3 * config.components + MAPS, config.thin, 1)
        self.local = nn.Conv2d(config.thin, config.thin, 3, padding=1)
        self.down = nn.Conv2d(4 * config.thin, config.width, 1)
        self.recall = nn.Conv2d(config.width, config.width, 1, bias=False)
        self.register_buffer("window", torch.full((config.components, 1, 3, 3), 1 / 9), persistent=False)

    @fused
    def forward(
        self, a: Tensor, pull: Tensor, trace: Tensor, scale: Tensor, maps: Tensor, gains: Tensor, memory: Tensor | None
    ) -> tuple[Tensor, Features]:
        hue = a * steps.rsqrt(steps.channel_dot(a, a) + DARK**2)
        detail = a - steps.convolve(a, self.window)
        edge = detail * steps.rsqrt(scale * scale + 0.1 * steps.channel_dot(detail, detail))
        pull = pull * steps.rsqrt(1 / trace + 0.02 * steps.channel_dot(pull, pull))
        fine = self.mix(steps.concat(steps.convolve(hue, gains), steps.convolve(edge, gains), pull, maps))
        fine = fine + steps.relu(self.local(fine))
        x = self.down(steps.unshuffle(fine, 2))
        return x if memory is None else x + self.recall(memory), Features(fine, hue, detail, edge)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    @fused
    def forward(self, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return x + self.second(steps.relu(steps.convolve(self.first(x), gain, bias)))


class Down(nn.Module):
    def __init__(self, fine: int, coarse: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(4 * fine, coarse, 1)

    @fused
    def forward(self, x: Tensor) -> Tensor:
        return self.mix(steps.unshuffle(x, 2))


class Up(nn.Module):
    def __init__(self, fine: int, coarse: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(coarse, 4 * fine, 1)

    @fused
    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return skip + steps.shuffle(self.mix(x), 2)


class UNet(nn.Module):
    """From half size down to an eighth. The context gives each block a gain and a bias."""

    def __init__(self, config: AnyCamConfig, context: int) -> None:
        super().__init__()
        widths = config.width, *[config.coarse_width] * (LEVELS - 1)
        self.down = nn.ModuleList(Down(*pair) for pair in pairwise(widths))
        self.up = nn.ModuleList(Up(*pair) for pair in reversed(list(pairwise(widths))))
        self._widths = [*widths, *widths[-2::-1]]
        self.blocks = nn.ModuleList(map(Block, self._widths))
        self.modulation = nn.Linear(context, 2 * sum(self._widths))
        with torch.no_grad():
            self.modulation.weight.mul_(0.3)
            self.modulation.bias.zero_()

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        gains, biases = self.modulation(context).chunk(2, 1)
        blocks = zip(self.blocks, (1 + gains).split(self._widths, 1), biases.split(self._widths, 1), strict=True)

        def next_block(x: Tensor) -> Tensor:
            block, gain, bias = next(blocks)
            return block(x, gain, bias)

        skips = [next_block(x)]
        for down in self.down:
            skips.append(next_block(down(skips[-1])))
        x = skips.pop()
        for up in self.up:
            x = next_block(up(x, skips.pop()))
        return x


class Tail(nn.Module):
    def __init__(self, config: AnyCamConfig) -> None:
        super().__init__()
        self.up = nn.Conv2d(config.width, 4 * config.thin, 1)
        self.local = nn.Conv2d(config.thin, 2 * config.components + GATES + SPREADS + 1, 3, padding=1)
        with torch.no_grad():
            for weight in self.local.parameters():
                weight.mul_(0.1)

    @fused
    def forward(
        self, x: Tensor, a: Tensor, features: Features, scale: Tensor, gains: Tensor
    ) -> tuple[Tensor, Doubts, Tensor]:
        """The sizes of the doubts are yet to be made positive."""
        fine, hue, detail, edge = features
        outputs = self.local(steps.relu(steps.shuffle(self.up(x), 2) + fine))
        change, doubt, *gates, sizes = outputs.split([a.shape[1], a.shape[1], *[1] * GATES, SPREADS + 1], 1)
        brighten, smooth, along_hue, along_edge = gates
        mean = a + scale * (steps.convolve(change, gains) + brighten * hue) - steps.sigmoid(smooth + 1) * detail
        u = hue * (scale * (0.5 + along_hue))
        v = scale * (steps.convolve(doubt, gains) + (0.1 + along_edge) * edge)
        memory = x * steps.rsqrt(1 + steps.channel_dot(x, x) / x.shape[1])
        return mean, Doubts(sizes, (u, v), steps.channel_dot(u, u) + steps.channel_dot(v, v)), memory


class Denoiser(nn.Module):
    """Improves the components, and says how they may still be wrong."""

    gains: Tensor

    def __init__(self, config: AnyCamConfig, context: int) -> None:
        super().__init__()
        self.head, self.unet, self.tail = Head(config), UNet(config, context), Tail(config)
        # Faster components are fainter by about this much.
        self.register_buffer("gains", torch.arange(1.0, config.components + 1) ** 0.75, persistent=False)

    def forward(
        self,
        a: Tensor,
        pull: Tensor,
        moved: Tensor,
        trace: Tensor,
        coverage: Tensor,
        grey: Tensor,
        memory: Tensor | None,
        present: Tensor,
        context: Tensor,
        precision: torch.autocast,
    ) -> tuple[Tensor, Doubts, Tensor]:
        """``trace`` is the last belief's, ``memory`` the last stage's third result, and ``precision`` the U-Net's."""
        trace = trace + LEAST_VARIANCE
        variance = 1 / (1 / (0.25 * trace + smoothed(moved)) + (MOST_DOUBT * (grey + DARK)) ** -2)
        scale, log_variance, log_light = variance.sqrt(), variance.log(), (a[:, :1].square() + DARK**2).log()
        doubt, news = (log_variance - log_light) / 4 + 1, (trace.log() - log_variance) / 2
        maps = [doubt, news, (log_light / 4).clamp_max(1), 4 * coverage - 2]
        x, features = self.head(a, pull, trace, scale, torch.cat(maps, 1).clamp(-5, 5), present * self.gains, memory)
        with precision:
            x = self.unet(x, context)
        mean, doubts, memory = self.tail(x.to(a.dtype), a, features, scale, present / self.gains)
        return mean, doubts._replace(sizes=scale * (2.5 * (0.4 * doubts.sizes).tanh()).exp()), memory
