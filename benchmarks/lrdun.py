"""LRDUN layer by layer in ordinary PyTorch, with the published names: the baseline, and the tests' oracle."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.shifts import LOOPS

STEP = 2


def conv(inputs: int, outputs: int, size: int = 1, groups: int = 1, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=bias)


def orthonormal(rows: Tensor) -> Tensor:
    return torch.linalg.qr(rows.mT.to(torch.promote_types(rows.dtype, torch.float32))).Q.mT


def named(**parts: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(parts)


class Attention(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(c)
        self.fn = named(
            to_a=nn.Sequential(conv(c, c), conv(c, c, 11, c)), to_v=conv(c, c), to_out=conv(c, c, bias=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        u = self.norm(x.movedim(1, -1)).movedim(-1, 1)
        return x + self.fn["to_out"](self.fn["to_a"](u) * self.fn["to_v"](u))


class FeedForward(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        hidden = int(2.66 * c)
        self.norm = nn.GroupNorm(c, c)  # unlike InstanceNorm2d, it keeps channels-last tensors so
        local = conv(hidden, hidden, 3, hidden)
        self.fn = named(net=nn.Sequential(conv(c, hidden), nn.GELU(), local, nn.GELU(), conv(hidden, c)))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.fn["net"](self.norm(x))


class Block(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.WSA, self.FFN_1, self.SWSA, self.FFN_2 = Attention(c), FeedForward(c), Attention(c), FeedForward(c)

    def forward(self, x: Tensor) -> Tensor:
        return self.FFN_2(self.SWSA(self.FFN_1(self.WSA(x))))


class UNet(nn.Module):
    def __init__(self, d: int) -> None:
        super().__init__()
        self.embedding, self.out = conv(d, d, 3), conv(d, d, 3)
        self.down1, self.down2, self.bottleneck, self.up2, self.up1 = (Block(d * n) for n in (1, 2, 4, 2, 1))
        self.downsample1, self.downsample2 = (nn.Conv2d(c, 2 * c, 4, 2, 1, bias=False) for c in (d, 2 * d))
        self.upsample1, self.upsample2 = (nn.ConvTranspose2d(2 * c, c, 2, 2) for c in (d, 2 * d))
        self.fusion1, self.fusion2 = conv(2 * d, d), conv(4 * d, 2 * d)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        x = F.pad(x, (0, -width % 4, 0, -height % 4), mode="reflect") if height % 4 or width % 4 else x
        one = self.down1(self.embedding(x))
        two = self.down2(self.downsample1(one))
        three = self.bottleneck(self.downsample2(two))
        two = self.up2(self.fusion2(torch.cat([self.upsample2(three), two], 1)))
        one = self.up1(self.fusion1(torch.cat([self.upsample1(two), one], 1)))
        return self.out(one)[..., :height, :width]


def spectral_net(d: int, bands: int) -> nn.Sequential:
    expand, project = nn.Conv1d(d, 2 * d, 3, padding=1, bias=False), nn.Conv1d(2 * d, d, 3, padding=1, bias=False)
    local = nn.Conv1d(2 * d, 2 * d, 5, padding=2, groups=2 * d, bias=False)
    return nn.Sequential(nn.LayerNorm(bands), expand, nn.GELU(), local, nn.GELU(), project)


class Reference(nn.Module):
    """For a mask (H, W) and a step of 2."""

    def __init__(self, stages: int = 3, bands: int = 28, rank: int = 11, width: int = 16) -> None:
        super().__init__()
        self.bands, self.rank, self.shifts = bands, rank, LOOPS
        self.eta_Es, self.eta_As = (nn.Parameter(torch.full((stages,), rate)) for rate in (1e-5, 0.05))
        self.init_x = conv(bands + 1, bands, bias=True)
        to_spectra, to_images = conv(bands, width * bands, bias=True), conv(bands, width, bias=True)
        self.init_E = named(conv=nn.Sequential(conv(bands, bands, bias=True), nn.GELU(), to_spectra))
        self.init_A = named(net=nn.Sequential(conv(bands, bands, 3, bands, bias=True), nn.GELU(), to_images))
        self.proxy_net_Es = nn.ModuleList(named(net=spectral_net(width, bands)) for _ in range(stages))
        self.proxy_net_As = nn.ModuleList(UNet(width) for _ in range(stages))

    def forward(self, y: Tensor, mask: Tensor) -> Tensor:
        (shear, unshear), k = self.shifts, self.rank

        def windows(frame: Tensor) -> Tensor:
            return unshear(frame[:, None].expand(-1, self.bands, -1, -1), STEP)

        def cube(e: Tensor, a: Tensor) -> Tensor:
            return torch.einsum("bkl,bkhw->blhw", e[:, :k], a[:, :k])

        def residual(e: Tensor, a: Tensor) -> Tensor:
            return mask * windows(shear(mask * cube(e, a), STEP).sum(1) - y)

        x = self.init_x(torch.cat([windows(y) * (2 / self.bands), mask.expand(len(y), 1, -1, -1)], 1))
        e = orthonormal(self.init_E["conv"](x.mean((2, 3), keepdim=True)).view(len(y), -1, self.bands))
        a = self.init_A["net"](x)
        for i, (spectral, spatial) in enumerate(zip(self.proxy_net_Es, self.proxy_net_As, strict=True)):
            change = self.eta_Es[i] * torch.einsum("bkhw,blhw->bkl", a[:, :k], residual(e, a))
            e = torch.cat([e[:, :k] - change, e[:, k:]], 1)
            e = e + spectral.get_submodule("net")(e)
            e = torch.cat([orthonormal(e[:, :k]), e[:, k:]], 1)
            change = self.eta_As[i] * torch.einsum("bkl,blhw->bkhw", e[:, :k], residual(e, a))
            a = torch.cat([a[:, :k] - change, a[:, k:]], 1)
            a = a + spatial(a)
        return cube(e, a)

    def loss(self, y: Tensor, mask: Tensor, truth: Tensor) -> Tensor:
        return F.mse_loss(self(y, mask), truth).sqrt()
