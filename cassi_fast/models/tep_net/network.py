"""The whole network: stages of a data step and a prior."""

from typing import Any

from torch import Tensor, nn

from cassi_fast.models.inputs import charbonnier, checked_measurement, checked_truth, first_estimate, scaled_band_sum
from cassi_fast.models.interface import Network
from cassi_fast.physics.camera import CASSI

from .blocks import DCTBasis, Stage
from .config import TEPNetConfig


class TEPNet(Network):
    """TEP-net, for scenes of any size and any camera. Its result is in the measurement's units.

    Takes the geometry as `CASSI` does (``bands``, ``step`` or ``offsets``, ``axis``, ``wavelengths``), and the fields
    of `TEPNetConfig`.

    >>> import torch
    >>> camera = CASSI(torch.rand(16, 16), bands=8)
    >>> TEPNet(stages=2, bands=8)(camera(torch.rand(1, 8, 16, 16)), camera).shape
    torch.Size([1, 8, 16, 16])
    """

    Config = TEPNetConfig
    config: TEPNetConfig

    def __init__(self, stages: int = TEPNetConfig.stages, **settings: Any) -> None:
        super().__init__()
        self.config = TEPNetConfig.create(stages=stages, **settings)
        self.stages = nn.ModuleList(Stage(self.config) for _ in range(stages))
        self.basis = DCTBasis(self.config.width)

    def forward(self, y: Tensor, camera: CASSI, *, start: Tensor | None = None) -> Tensor:
        """The cube (B, L, H, W) for the plain band sum ``y`` (B, H, W'). The batch may be left out."""
        x, unit = self._unfold(y, camera, start)
        x = x if unit is None else x / unit
        return x if y.ndim == 3 else x[0]

    def loss(self, y: Tensor, camera: CASSI, truth: Tensor, *, start: Tensor | None = None) -> Tensor:
        """The Charbonnier loss on the cube."""
        x, unit = self._unfold(y, camera, start)
        return charbonnier(x - checked_truth(truth, x, unit))

    def _unfold(self, y: Tensor, camera: CASSI, start: Tensor | None) -> tuple[Tensor, Tensor | None]:
        y, unit = scaled_band_sum(checked_measurement(y, camera, self.config, next(self.parameters())), self.config)
        x = first_estimate(y, camera)
        x = x if start is None else checked_truth(start, x, unit, "start")
        basis = self.basis(len(y), *camera.scene_shape)
        for stage in self.stages:
            x = stage(x, y, camera, basis)
        return x, unit
