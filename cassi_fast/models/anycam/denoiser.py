"""The learned prior. It knows no camera and no units: all that it sees is relative to a pixel's own light and doubt."""

from itertools import islice, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cassi_fast.ops.fused import fused, steps

from .belief import DARK, LEVELS, SPREADS, Doubts
from .colours import Colours, Surroundings, limited
from .config import AnyCamConfig

MAPS, GATES = 4, 4
STREAM, LEAK = 0.15, 0.1  # the usual size of the U-Net's features, and the slope of a unit that is off
LEAST_VARIANCE = 1e-8
MOST_DOUBT = 10  # times the light that the frame reports; unlimited, doubt and change would feed each other


@fused
def smoothed(image: Tensor) -> Tensor:
    """One channel under a binomial window of 5 × 5."""
    line = 1 - torch.arange(-1, 2, dtype=image.dtype, device=image.device).abs() / 2
    window = torch.outer(line, line)[None, None] / 4
    return steps.convolve(steps.convolve(image, window), window)


def _activated(x: Tensor, leaks: bool) -> Tensor:
    return steps.leaky_relu(x, LEAK) if leaks else steps.relu(x)


class Features(NamedTuple):
    fine: Tensor  # the hidden channels at full size
    hue: Tensor  # the components, with a length of about 1
    detail: Tensor  # the components less their neighbourhood's
    edge: Tensor  # the detail in units of the doubt, and limited
    around: Surroundings | tuple[()]


class Head(nn.Module):
    window: Tensor

    def __init__(self, config: AnyCamConfig) -> None:
        super().__init__()
        self.leaks = config.normalised
        self.mix = nn.Conv2d(3 * config.components + MAPS, config.thin, 1)
        self.local = nn.Conv2d(config.thin, config.thin, 3, padding=1)
        self.down = nn.Conv2d(4 * config.thin, config.width, 1)
        self.recall = nn.Conv2d(config.width, config.width, 1, bias=False)
        self.register_buffer("window", torch.full((config.components, 1, 3, 3), 1 / 9), persistent=False)

    @fused
    def forward(
        self,
        a: Tensor,
        pull: Tensor,
        trace: Tensor,
        scale: Tensor,
        maps: Tensor,
        gains: Tensor,
        memory: Tensor | None,
        colours: Colours | None,
    ) -> tuple[Tensor, Features]:
        hue = a * steps.rsqrt(steps.channel_dot(a, a) + DARK**2)
        detail = a - steps.convolve(a, self.window)
        edge = limited(detail, scale)
        pull = pull * steps.rsqrt(1 / trace + 0.02 * steps.channel_dot(pull, pull))
        fine = self.mix(steps.concat(steps.convolve(hue, gains), steps.convolve(edge, gains), pull, maps))
        fine = fine + _activated(self.local(fine), self.leaks)
        x = self.down(steps.unshuffle(fine, 2))
        x = x if memory is None else x + self.recall(memory)
        if colours is None:
            return x, Features(fine, hue, detail, edge, ())
        seen, around = colours.seen(a, pull, scale, gains)
        return x + seen, Features(fine, hue, detail, edge, around)


class Block(nn.Module):
    def __init__(self, width: int, normalised: bool) -> None:
        super().__init__()
        self.normalised = normalised
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    @fused
    def forward(self, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        seen = x * steps.rsqrt(STREAM**2 + steps.channel_dot(x, x) / x.shape[1]) if self.normalised else x
        change = self.second(_activated(steps.convolve(self.first(seen), gain, bias), self.normalised))
        return x + (STREAM * change if self.normalised else change)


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
        self._depths = [1, *[config.depth] * (2 * LEVELS - 3), 1]
        levels = zip([*widths, *widths[-2::-1]], self._depths, strict=True)
        self._widths = [width for width, depth in levels for _ in range(depth)]
        self.blocks = nn.ModuleList(Block(width, config.normalised) for width in self._widths)
        self.modulation = nn.Linear(context, 2 * sum(self._widths))
        with torch.no_grad():
            self.modulation.weight.mul_(0.3)
            self.modulation.bias.zero_()

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        gains, biases = self.modulation(context).chunk(2, 1)
        blocks = zip(self.blocks, (1 + gains).split(self._widths, 1), biases.split(self._widths, 1), strict=True)
        depths = iter(self._depths)

        def next_level(x: Tensor) -> Tensor:
            for block, gain, bias in islice(blocks, next(depths)):
                x = block(x, gain, bias)
            return x

        skips = [next_level(x)]
        for down in self.down:
            skips.append(next_level(down(skips[-1])))
        x = skips.pop()
        for up in self.up:
            x = next_level(up(x, skips.pop()))
        return x


class Tail(nn.Module):
    def __init__(self, config: AnyCamConfig) -> None:
        super().__init__()
        self.leaks = config.normalised
        self.up = nn.Conv2d(config.width, 4 * config.thin, 1)
        self.local = nn.Conv2d(config.thin, 2 * config.components + GATES + SPREADS + 1, 3, padding=1)
        with torch.no_grad():
            for weight in self.local.parameters():
                weight.mul_(0.1)

    @fused
    def forward(
        self, x: Tensor, a: Tensor, features: Features, scale: Tensor, gains: Tensor, colours: Colours | None
    ) -> tuple[Tensor, Doubts, Tensor]:
        """The sizes of the doubts are yet to be made positive."""
        fine, hue, detail, edge, around = features
        outputs = self.local(_activated(steps.shuffle(self.up(x), 2) + fine, self.leaks))
        change, doubt, *gates, sizes = outputs.split([a.shape[1], a.shape[1], *[1] * GATES, SPREADS + 1], 1)
        brighten, smooth, along_hue, along_edge = gates
        mean = a + scale * (steps.convolve(change, gains) + brighten * hue) - steps.sigmoid(smooth + 1) * detail
        u = hue * (scale * (0.5 + along_hue))
        v = scale * (steps.convolve(doubt, gains) + (0.1 + along_edge) * edge)
        memory = x * steps.rsqrt(1 + steps.channel_dot(x, x) / x.shape[1])
        if colours is not None and around:
            mean = mean + colours.change(memory, a, around, gains)
        return mean, Doubts(sizes, (u, v), steps.channel_dot(u, u) + steps.channel_dot(v, v)), memory


class Denoiser(nn.Module):
    """Improves the components, and says how they may still be wrong."""

    gains: Tensor

    def __init__(self, config: AnyCamConfig, context: int) -> None:
        super().__init__()
        self.head, self.unet, self.tail = Head(config), UNet(config, context), Tail(config)
        self.colours = Colours(config) if config.colours else None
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
        images = a, pull, trace, scale, torch.cat(maps, 1).clamp(-5, 5)
        x, features = self.head(*images, present * self.gains, memory, self.colours)
        with precision:
            x = self.unet(x, context)
        mean, doubts, memory = self.tail(x.to(a.dtype), a, features, scale, present / self.gains, self.colours)
        return mean, doubts._replace(sizes=scale * (2.5 * (0.4 * doubts.sizes).tanh()).exp()), memory
