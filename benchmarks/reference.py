"""The reference: LDM-DUN layer by layer in ordinary PyTorch.

It is the benchmarks' baseline, and the tests' oracle at sizes that have no golden values, so it shares no code with
the package. Attributes carry the published tensor names; tensors that the published files never use are left out.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.shifts import LOOPS

TOKENS, TOKEN_WIDTH, DIFFUSION_STEPS, WIDTH = 16, 256, 16, 28


def charbonnier(a: Tensor, b: Tensor) -> Tensor:
    return torch.sqrt((a - b) ** 2 + 1e-6).mean()


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    rows, columns = -x.shape[-2] % multiple, -x.shape[-1] % multiple
    return F.pad(x, (0, columns, 0, rows), mode="reflect") if rows or columns else x


def resize(x: Tensor, factor: float) -> Tensor:
    return F.interpolate(x, scale_factor=factor, mode="bilinear", align_corners=False)


def pw(inputs: int, outputs: int, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 1, bias=bias)


def conv3(inputs: int, outputs: int, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)


def dw3(width: int) -> nn.Conv2d:
    return nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)


def halve(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, inputs, 2, stride=2, groups=inputs, bias=False), pw(inputs, outputs))


def double(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.ConvTranspose2d(inputs, inputs, 4, 2, 1, groups=inputs, bias=False), pw(inputs, outputs))


class Named(nn.Sequential):
    """A chain whose layers have the given names."""

    def __init__(self, **layers: nn.Module) -> None:
        super().__init__()
        for name, layer in layers.items():
            self.add_module(name, layer)


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.ParameterDict({"weight": torch.ones(width)})

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1)
        x = x / torch.sqrt(x.var(-1, keepdim=True, unbiased=False) + 1e-5) * self.body["weight"]
        return x.permute(0, 3, 1, 2)


class Mobile(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        squeezed = max(hidden // 4, 8)
        self.conv1, self.conv2 = pw(inputs, hidden), dw3(hidden)
        gate = nn.AdaptiveAvgPool2d(1), pw(hidden, squeezed), nn.GELU(), pw(squeezed, hidden), nn.Hardsigmoid()
        self.se = Named(se=nn.Sequential(*gate))
        self.conv3 = pw(hidden, outputs)
        self.skip = nn.Sequential(pw(inputs, outputs)) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        h = F.gelu(self.conv2(F.gelu(self.conv1(x))))
        return F.gelu(self.conv3(self.se(h) * h) + self.skip(x))


class CrossSpectral(nn.Module):
    def __init__(self, c: int, heads: int) -> None:
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.norm = Norm(c)
        self.qk = halve(c, 4 * c)
        self.spatial_int_down = nn.Conv2d(1, 1, 2, stride=2)
        self.qkv_dwconv = nn.Conv2d(4 * c, 4 * c, 3, padding=1, groups=2 * c, bias=False)
        self.qkv_v = nn.Sequential(
            nn.Conv2d(c, 2 * c, 1, groups=c), nn.Conv2d(2 * c, 2 * c, (3, 5), padding=(1, 2), groups=c, bias=False)
        )
        self.qkv_v_down = halve(2 * c, 2 * c)
        self.project_out = double(2 * c, c)

    def forward(self, x: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        u = self.norm(x)
        q, k = (self.qkv_dwconv(self.qk(u)) * self.spatial_int_down(sigma)).chunk(2, dim=1)
        v = sigma * self.qkv_v(u)
        small = self.qkv_v_down(v)
        q, k, values = (t.flatten(2).unflatten(1, (len(self.temperature), -1)) for t in (q, k, small))
        attention = (F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * self.temperature).softmax(-1)
        return self.project_out((attention @ values).reshape(small.shape)), v


class CrossPrior(nn.Module):
    def __init__(self, c: int, heads: int) -> None:
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.qkv_zl = nn.Linear(TOKEN_WIDTH, 4 * c)
        self.project_out = double(2 * c, c)

    def forward(self, query: Tensor, tokens: Tensor) -> Tensor:
        heads = len(self.temperature)
        k, v = (t.unflatten(2, (heads, -1)).transpose(1, 2) for t in self.qkv_zl(tokens).chunk(2, dim=-1))
        q = query.flatten(2).unflatten(1, (heads, -1)).mT
        attention = (q @ F.normalize(k, dim=-1).mT * self.temperature).softmax(-1)
        return self.project_out((attention @ v).mT.reshape(query.shape))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = int(2.66 * width)
        self.norm = Norm(width)
        self.project_in, self.dwconv, self.project_out = pw(width, 2 * hidden), dw3(2 * hidden), pw(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.dwconv(self.project_in(self.norm(x))).chunk(2, dim=1)
        return x + self.project_out(F.gelu(gate) * value)


class Block(nn.Module):
    """The Trident block; ``merge`` is "one-step", "two-step", "two-step-gelu", or None without a prior."""

    def __init__(self, width: int, heads: int, merge: str | None) -> None:
        super().__init__()
        self.split, self.merge = heads > 1, merge
        c = width // 2 if self.split else width
        self.spatial_branch = Named(norm=Norm(c), inception=Named(mb=Mobile(c, 2 * c, c)))
        self.spatial_conv, self.spatial_interaction = pw(c, c), pw(c, 1)
        self.spectral_branch = CrossSpectral(c, heads)
        self.spectral_interaction = nn.Sequential(pw(c, width // 8), Norm(width // 8), nn.GELU(), pw(width // 8, c))
        if merge:
            self.HIM, self.spec_to_prior_inter = CrossPrior(c, heads), halve(2 * c, 2 * c)
        if merge == "one-step":
            self.add = nn.Sequential(pw(3 * c, width, bias=True))
        elif merge:
            activation = nn.GELU if merge == "two-step-gelu" else nn.Identity
            self.add_ss = nn.Sequential(pw(width, width, bias=True), activation())
            self.add_ssp = nn.Sequential(pw(width + c, width, bias=True), activation())
        self.ffn = Named(module=FeedForward(width))

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        xa, xb = x.chunk(2, dim=1) if self.split else (x, x)
        m = self.spatial_branch(xa)
        e, v = self.spectral_branch(xb, self.spatial_interaction(m))
        gamma = torch.sigmoid(self.spectral_interaction(F.adaptive_avg_pool2d(e, 1)))
        a, b = xa + self.spatial_conv(gamma * F.gelu(m)), xb + e
        if self.merge == "one-step":
            return self.ffn(self.add(torch.cat([a, b, self.HIM(self.spec_to_prior_inter(v), tokens)], 1)))
        t = torch.cat([a, b], 1) if self.split else a + b
        if self.merge:
            t = self.add_ssp(torch.cat([self.add_ss(t), self.HIM(self.spec_to_prior_inter(v), tokens)], 1))
        return self.ffn(t)


class StageInteraction(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.st_inter_enc, self.st_inter_dec = pw(width, width), pw(width, width)
        self.phi, self.gamma = dw3(width), dw3(width)

    def forward(self, t: Tensor, a: Tensor, b: Tensor) -> Tensor:
        h = F.gelu(self.st_inter_enc(a) + self.st_inter_dec(b))
        return torch.sigmoid(self.phi(h)) * t + self.gamma(h)


class Denoiser(nn.Module):
    def __init__(self, bands: int, merge: str | None, first: bool) -> None:
        super().__init__()
        d1, d2, d3 = WIDTH, 2 * WIDTH, 4 * WIDTH
        self.embedding = pw(bands, d1)
        self.Encoder = nn.ModuleList([Block(d1, 1, merge), Block(d2, 2, merge)])
        self.BottleNeck = Block(d3, 4, merge)
        self.Decoder = nn.ModuleList([Block(d2, 2, merge), Block(d1, 1, merge)])
        self.BlockInteractions = nn.ModuleList(
            Named(conv=nn.Sequential(pw(d1 + d2 + d3, d), nn.GELU(), conv3(d, d))) for d in (d1, d2)
        )
        self.Downs = nn.ModuleList(
            Named(down=nn.Sequential(nn.PixelUnshuffle(2), nn.Sequential(dw3(4 * d), pw(4 * d, 2 * d))))
            for d in (d1, d2)
        )
        self.Ups = nn.ModuleList(
            Named(up=nn.Sequential(nn.PixelShuffle(2), nn.Sequential(dw3(d // 4), pw(d // 4, d // 2))))
            for d in (d3, d2)
        )
        self.fusions = nn.ModuleList([conv3(2 * d2, d2), conv3(2 * d1, d1)])
        if not first:
            self.stage_interactions = nn.ModuleList(StageInteraction(d) for d in (d1, d2, d3, d2, d1))
        self.mapping = pw(d1, bands)

    def forward(
        self, x: Tensor, z: list[Tensor], previous: list[tuple[Tensor, Tensor]] | None
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        def interact(index: int, t: Tensor, level: int) -> Tensor:
            return t if previous is None else self.stage_interactions[index](t, *previous[level])

        height, width = x.shape[-2:]
        x = pad_to_multiple(x, 8)
        e1 = interact(0, self.Encoder[0](self.embedding(x), z[0]), 0)
        e2 = interact(1, self.Encoder[1](self.Downs[0](e1), z[1]), 1)
        e3 = interact(2, self.BottleNeck(self.Downs[1](e2), z[2]), 2)
        e3_up = resize(e3, 2)
        k1 = self.BlockInteractions[0](torch.cat([e1, resize(e2, 2), resize(e3_up, 2)], 1))
        k2 = self.BlockInteractions[1](torch.cat([resize(e1, 0.5), e2, e3_up], 1))
        d2 = interact(3, self.Decoder[0](self.fusions[0](torch.cat([self.Ups[0](e3), k2], 1)), z[1]), 1)
        d1 = interact(4, self.Decoder[1](self.fusions[1](torch.cat([self.Ups[1](d2), k1], 1)), z[0]), 0)
        return (x + self.mapping(d1))[..., :height, :width], [(k1, d1), (k2, d2), (e3, e3)]


class Projection(nn.Module):
    def __init__(self, bands: int) -> None:
        super().__init__()
        self.DL = nn.Sequential(
            *(nn.Sequential(pw(a, 64), nn.GELU(), dw3(64), nn.GELU(), pw(64, bands)) for a in (bands + 1, bands))
        )
        self.minus = nn.Sequential(pw(3, 1, bias=True))
        self.DL_grad = nn.Sequential(
            nn.Sequential(dw3(2 * bands), pw(2 * bands, bands)), nn.Sequential(dw3(bands), nn.GELU(), pw(bands, bands))
        )

    def forward(self, s: Tensor, y: Tensor, phi: Tensor) -> Tensor:
        phi = phi + self.DL(torch.cat([y, phi], 1))
        p = (s * phi).sum(1, keepdim=True) * (2 / phi.shape[1])
        return self.DL_grad(torch.cat([s, self.minus(torch.cat([p - y, p, y], 1)) * phi], 1))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Mixer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patch_mixer = nn.Sequential(nn.Linear(TOKENS, 8), nn.GELU(), nn.Linear(8, TOKENS))
        self.channel_mixer = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
        self.norm1, self.norm2 = nn.LayerNorm(64), nn.LayerNorm(64)

    def forward(self, t: Tensor) -> Tensor:
        t = t + self.patch_mixer(self.norm1(t).mT).mT
        return t + self.channel_mixer(self.norm2(t))


class LatentEncoder(nn.Module):
    def __init__(self, channels: int, plain: bool) -> None:
        super().__init__()
        self.conv1: nn.Module
        self.conv2: nn.Module
        if plain:
            self.conv1 = nn.Sequential(conv3(16 * channels, 64, True), nn.GELU())
            self.blocks = nn.Sequential(
                *(Residual(conv3(64, 64, True), nn.GELU(), conv3(64, 64, True)) for _ in range(4))
            )
            self.conv2 = conv3(64, 64, True)
        else:
            self.conv1 = Mobile(16 * channels, 4 * channels, 64)
            self.blocks = nn.Sequential(*(Residual(Mobile(64, 256, 64)) for _ in range(2)))
            self.conv2 = Mobile(64, 256, 64)
        self.mlp = Mixer()
        self.end = nn.Sequential(nn.Linear(64, TOKEN_WIDTH), nn.GELU())

    def forward(self, x: Tensor) -> Tensor:
        t = self.conv2(self.blocks(self.conv1(F.pixel_unshuffle(pad_to_multiple(x, 4), 4))))
        return self.end(self.mlp(F.adaptive_avg_pool2d(t, 4).flatten(2).mT))


class AcrossTokens(nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        return z.mT


class Reference(nn.Module):
    """One published ``variant`` ("sim3", "simN" or "real3") in training ``phase`` 1 or 2.

    ``y`` is the plain band sum (B, H, W'), ``phi`` the sheared mask (B or 1, L, H, W'), ``noise`` the diffusion's ε.
    """

    shifts = LOOPS

    def __init__(self, variant: str = "sim3", stages: int = 3, phase: int = 2, bands: int = 28, step: int = 2) -> None:
        super().__init__()
        self.variant, self.stages, self.phase, self.step = variant, stages, phase, step
        merge = {"sim3": "two-step", "simN": "two-step-gelu" if phase == 2 else "two-step", "real3": "one-step"}[
            variant
        ]
        early_merge = None if variant == "simN" else merge

        self.gt_le = LatentEncoder(2 * bands, plain=variant == "real3").requires_grad_(phase == 1)
        if phase == 2:
            self.net_le_dm = LatentEncoder(bands, plain=variant == "real3")
            layers = (nn.Sequential(nn.Linear(TOKEN_WIDTH, TOKEN_WIDTH), nn.LeakyReLU(0.1)) for _ in range(4))
            first = nn.Linear(2 * TOKEN_WIDTH + 1, TOKEN_WIDTH), nn.LeakyReLU(0.1)
            self.net_d = Named(resmlp=nn.Sequential(*first, *(Named(resmlp=layer) for layer in layers)))
        self.head_GD, self.head_PM = Projection(bands), Denoiser(bands, early_merge, first=True)
        self.body_GD: Any
        self.body_PM: Any
        if variant == "sim3":
            self.body_GD = nn.ModuleList(Projection(bands) for _ in range(stages - 2))
            self.body_PM = nn.ModuleList(Denoiser(bands, early_merge, first=False) for _ in range(stages - 2))
        else:
            self.body_GD, self.body_PM = Projection(bands), Denoiser(bands, early_merge, first=False)
        self.tail_GD, self.tail_PM = Projection(bands), Denoiser(bands, merge, first=False)
        self.down_1, self.down_2 = (
            nn.Sequential(AcrossTokens(), nn.Linear(n, n // 4), AcrossTokens(), nn.Linear(TOKEN_WIDTH, TOKEN_WIDTH))
            for n in (TOKENS, TOKENS // 4)
        )

        betas = torch.linspace(0.1**0.5, 0.99**0.5, DIFFUSION_STEPS, dtype=torch.float64) ** 2
        self.betas: list[float] = betas.tolist()
        self.alpha_bars: list[float] = [1.0, *torch.cumprod(1 - betas, 0).tolist()]

    def inputs(self, y: Tensor, phi: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scaled measurement, one mask per sample, and the first estimate x̄."""
        y, phi = y.unsqueeze(1), phi.expand(len(y), -1, -1, -1)
        y = 0.9 * y / (y.amax((2, 3), keepdim=True) + 1e-7) if self.variant == "real3" else y * (2 / phi.shape[1])
        total = phi.sum(1, keepdim=True)
        return y, phi, self.shifts.unshear(phi * (y / torch.where(total == 0, 1, total)), self.step)

    def diffuse(self, estimate: Tensor, z: Tensor) -> Tensor:
        condition = self.net_le_dm(estimate)
        for t in reversed(range(DIFFUSION_STEPS)):
            beta, before, now = self.betas[t], self.alpha_bars[t], self.alpha_bars[t + 1]
            clean = self.net_d(torch.cat([condition, torch.full_like(z[..., :1], t / 160), z], -1))
            z = beta * math.sqrt(before) / (1 - now) * clean + (1 - before) * math.sqrt(1 - beta) / (1 - now) * z
        return z

    def unfold(self, y: Tensor, phi: Tensor, z: Tensor) -> Tensor:
        levels = [z, self.down_1(z)]
        levels.append(self.down_2(levels[1]))
        if self.variant == "sim3":
            body = list(zip(self.body_GD, self.body_PM, strict=True))
        else:
            body = [(self.body_GD, self.body_PM)] * (self.stages - 2)
        s, features = y.repeat(1, phi.shape[1], 1, 1), None
        for project, denoise in [(self.head_GD, self.head_PM), *body]:
            x, features = denoise(self.shifts.unshear(project(s, y, phi), self.step), levels, features)
            s = self.shifts.shear(x, self.step)
        return self.tail_PM(self.shifts.unshear(self.tail_GD(s, y, phi), self.step), levels, features)[0]

    def forward(self, y: Tensor, phi: Tensor, noise: Tensor, truth: Tensor | None = None) -> Tensor:
        """The cube. Phase 1 needs ``truth`` and ignores ``noise``."""
        y, phi, estimate = self.inputs(y, phi)
        if self.phase == 2:
            return self.unfold(y, phi, self.diffuse(estimate, noise))
        assert truth is not None
        return self.unfold(y, phi, self.gt_le(torch.cat([truth, estimate], 1)))

    def loss(self, y: Tensor, phi: Tensor, truth: Tensor, noise: Tensor) -> Tensor:
        y, phi, estimate = self.inputs(y, phi)
        ideal = self.gt_le(torch.cat([truth, estimate], 1))
        if self.phase == 1:
            return charbonnier(self.unfold(y, phi, ideal), truth)
        z = self.diffuse(estimate, math.sqrt(self.alpha_bars[-1]) * ideal + math.sqrt(1 - self.alpha_bars[-1]) * noise)
        return charbonnier(self.unfold(y, phi, z), truth) + charbonnier(z, ideal)

    def checkpoint(self) -> dict[str, Any]:
        """These weights in the layout of the published files."""
        tensors = {name: tensor.clone() for name, tensor in self.state_dict().items()}
        averaged = [tensor for name, tensor in tensors.items() if self.phase == 1 or not name.startswith("gt_le.")]
        return {"model": tensors, "ema": {"shadow_params": averaged}, "optimizer": {}, "scheduler": {}, "epoch": 0}
