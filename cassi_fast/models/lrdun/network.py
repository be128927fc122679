"""The whole network. A cube is EᵀA, for ``spectra`` E (B, k, L) and their ``images`` A (B, k, H, W).

Both factors carry extra rows up to the width, which pass through the priors but not through the data steps.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cassi_fast.models.inputs import checked_measurement, checked_truth
from cassi_fast.models.interface import Network
from cassi_fast.models.parameters import bias_for, depthwise, kernel
from cassi_fast.ops.fused import fused
from cassi_fast.ops.fused.steps import concat, convolve, gelu, pixel_mean
from cassi_fast.ops.network.orthonormal import orthonormal_rows
from cassi_fast.physics.camera import CASSI, as_seen

from .config import LRDUNConfig
from .factors import Factors
from .priors import SpatialPrior, SpectralPrior

# A larger first step would leave the spectra nearly parallel, and their QR sensitive to rounding.
FIRST_SPECTRAL_RATE, FIRST_SPATIAL_RATE = 1e-6, 0.01


def _unnarrowed(like: Tensor) -> torch.autocast:
    """For the spectra and the data steps. The residual is a small difference, which half precision would drown."""
    return torch.autocast(like.device.type, enabled=False)


class Start(nn.Module):
    """The first spectra and images, from a rough cube and the mask (B, 1, H, W)."""

    def __init__(self, config: LRDUNConfig) -> None:
        super().__init__()
        bands, width = config.bands, config.width
        self.mix, self.local, self.project = kernel(bands + 1, bands), depthwise(bands), kernel(bands, width)
        self.mix_bias, self.local_bias, self.project_bias = map(bias_for, (self.mix, self.local, self.project))
        self.hidden, self.to_spectra = nn.Linear(bands, bands), nn.Linear(bands, width * bands)

    def forward(self, cube: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        mean, images = self.of_pixels(cube, mask)
        spectra = self.to_spectra(F.gelu(self.hidden(mean.to(cube.dtype)))).unflatten(1, (-1, cube.shape[1]))
        bands = cube.shape[1]  # no more rows than that can be orthogonal
        return torch.cat([orthonormal_rows(spectra[:, :bands]), spectra[:, bands:]], 1), images

    @fused
    def of_pixels(self, cube: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        x = convolve(concat(cube, mask), self.mix, self.mix_bias)
        return pixel_mean(x), convolve(gelu(convolve(x, self.local, self.local_bias)), self.project, self.project_bias)


class Stage(nn.Module):
    def __init__(self, config: LRDUNConfig) -> None:
        super().__init__()
        self.factors = Factors(config.rank)
        self.spectral_rate = nn.Parameter(torch.tensor(FIRST_SPECTRAL_RATE))
        self.spatial_rate = nn.Parameter(torch.tensor(FIRST_SPATIAL_RATE))
        self.spectral_prior, self.spatial_prior = SpectralPrior(config.width, config.bands), SpatialPrior(config.width)

    def forward(
        self, spectra: Tensor, images: Tensor, y: Tensor, camera: CASSI, pixel_weight: float
    ) -> tuple[Tensor, Tensor]:
        rank, factors = self.factors.rank, self.factors

        def residual(e: Tensor) -> tuple[Tensor, ...]:
            return factors.residual(images, e, y, camera)

        with _unnarrowed(y):
            e, extra = spectra.split([rank, spectra.shape[1] - rank], 1)
            e = e - (pixel_weight * self.spectral_rate * factors.correlated(images, *residual(e))).to(e.dtype)
            e, extra = self.spectral_prior(torch.cat([e, extra], 1)).split([rank, extra.shape[1]], 1)
            e = orthonormal_rows(e)
            images = factors.moved(images, -self.spatial_rate * e, *residual(e))
        return torch.cat([e, extra], 1), self.spatial_prior(images).to(y.dtype)


class LRDUN(Network):
    """LRDUN, for scenes of any size and any camera. Its result is in the measurement's units.

    Takes the geometry as `CASSI` does (``bands``, ``step`` or ``offsets``, ``axis``, ``wavelengths``), and the fields
    of `LRDUNConfig`.

    >>> camera = CASSI(torch.rand(16, 16), bands=8)
    >>> LRDUN(stages=2, bands=8, rank=4)(camera(torch.rand(1, 8, 16, 16)), camera).shape
    torch.Size([1, 8, 16, 16])
    """

    Config = LRDUNConfig
    config: LRDUNConfig

    def __init__(self, stages: int = LRDUNConfig.stages, **settings: Any) -> None:
        super().__init__()
        self.config = LRDUNConfig.create(stages=stages, **settings)
        self.start = Start(self.config)
        self.stages = nn.ModuleList(Stage(self.config) for _ in range(stages))
        self.factors = Factors(self.config.rank)

    def forward(self, y: Tensor, camera: CASSI, *, start: Tensor | None = None) -> Tensor:
        """The cube (B, L, H, W) for the plain band sum ``y`` (B, H, W'). The batch may be left out."""
        x, unit = self._unfold(y, camera, start)
        x = x if unit is None else x / unit
        return x if y.ndim == 3 else x[0]

    def loss(self, y: Tensor, camera: CASSI, truth: Tensor, *, start: Tensor | None = None) -> Tensor:
        """The root of the mean squared error."""
        x, unit = self._unfold(y, camera, start)
        return F.mse_loss(x, checked_truth(truth, x, unit)).sqrt()

    @classmethod
    def from_published(cls, contents: Any, **settings: Any) -> "LRDUN | None":
        from .published import from_published  # it imports this module

        is_published = isinstance(contents, Mapping) and "proxy_net_As.0.embedding.weight" in contents
        return from_published(contents, **settings) if is_published else None

    def _unfold(self, y: Tensor, camera: CASSI, start: Tensor | None) -> tuple[Tensor, Tensor | None]:
        y = checked_measurement(y, camera, self.config, self.start.mix)
        gain = self.config.gain(y)
        y, unit = y * gain, (y.new_ones(len(y), 1, 1) * gain)[..., None] if self.config.scaling != "none" else None
        with _unnarrowed(y):
            cube = as_seen(camera, y * (2 / camera.bands))
            cube = cube if start is None else checked_truth(start, cube, unit, "start")
            mask = camera.window_mask().mean(1, keepdim=True).to(y.dtype).expand(len(y), -1, -1, -1)
            spectra, images = self.start(cube, mask)
        for stage in self.stages:
            spectra, images = stage(spectra, images, y, camera, self.config.pixel_weight(math.prod(camera.scene_shape)))
        with _unnarrowed(y):
            return self.factors(images, spectra[:, : self.config.rank].mT).contiguous(), unit
