"""The data step of a stage: the released network's learned one, and those of the paper's ablations."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cassi_fast.models.parameters import bias_for, depthwise, kernel
from cassi_fast.ops.network.projection import learned_projection, refine_mask, separable_convolution
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.gap import GAPStep

from .config import LDMDUNConfig

REFINEMENT_WIDTH = 64
SMALLEST_DIVISOR = 1e-5


class LearnedProjection(nn.Module):
    """Works on the sheared grid, with a mask that it first corrects from the measurement."""

    def __init__(self, bands: int) -> None:
        super().__init__()
        self.mask_expand_1 = kernel(bands + 1, REFINEMENT_WIDTH)
        self.mask_depthwise_1 = depthwise(REFINEMENT_WIDTH)
        self.mask_project_1 = kernel(REFINEMENT_WIDTH, bands)
        self.mask_expand_2 = kernel(bands, REFINEMENT_WIDTH)
        self.mask_depthwise_2 = depthwise(REFINEMENT_WIDTH)
        self.mask_project_2 = kernel(REFINEMENT_WIDTH, bands)
        self.residual = kernel(3, 1)
        self.residual_bias = bias_for(self.residual)
        self.depthwise_1 = depthwise(2 * bands)
        self.project_1 = kernel(2 * bands, bands)
        self.depthwise_2 = depthwise(bands)
        self.project_2 = kernel(bands, bands)

    def refine(self, mask: Tensor, y: Tensor) -> Tensor:
        first = self.mask_expand_1, self.mask_depthwise_1, self.mask_project_1
        return refine_mask(mask, y, *first, self.mask_expand_2, self.mask_depthwise_2, self.mask_project_2)

    def forward(self, s: Tensor, refined_mask: Tensor, y: Tensor) -> Tensor:
        layers = self.depthwise_1, self.project_1, self.depthwise_2, self.project_2
        return learned_projection(s, refined_mask, y, self.residual, self.residual_bias, *layers)


class GAPProjection(nn.Module):
    """`GAPStep`; with a learned penalty it is half-quadratic splitting."""

    def __init__(self, penalised: bool) -> None:
        super().__init__()
        self.step = GAPStep()
        self.penalty = nn.Parameter(torch.full((1,), -2.0)) if penalised else None

    def forward(self, v: Tensor, y: Tensor, camera: CASSI) -> Tensor:
        return self.step(v, y, camera, 0.0 if self.penalty is None else F.softplus(self.penalty))


class GradientProjection(nn.Module):
    """v + ρ Φᵀ(y − Φv), with ρ learned relative to 2 / L, which is about 1 / ΦΦᵀ."""

    def __init__(self) -> None:
        super().__init__()
        self.length = nn.Parameter(torch.ones(1))

    def forward(self, v: Tensor, y: Tensor, camera: CASSI) -> Tensor:
        return v + camera.adjoint((y - camera(v)) * (self.length * (2 / camera.bands)))


class Separable(nn.Module):
    """A depthwise-separable 3 × 3 convolution that starts as the identity."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.depthwise = nn.Parameter(F.pad(torch.ones(channels, 1, 1, 1), (1, 1, 1, 1)))
        self.project = nn.Parameter(torch.eye(channels)[..., None, None])

    def forward(self, x: Tensor) -> Tensor:
        return separable_convolution(x, self.depthwise, self.project)


class CorrectedGAPProjection(nn.Module):
    """v + f(Φᵀ(y − Φv)) / g(ΦΦᵀ), as the paper's figure draws it. Each voxel takes its detector pixel's ΦΦᵀ."""

    def __init__(self, bands: int) -> None:
        super().__init__()
        self.of_gradient = Separable(bands)
        self.of_gram = Separable(bands)

    def forward(self, v: Tensor, y: Tensor, camera: CASSI) -> Tensor:
        gram = camera.gram().to(v.dtype).reshape(-1, *y.shape[1:])
        divisor = self.of_gram(camera.with_mask(torch.ones_like(camera.mask)).adjoint(gram))
        return v + self.of_gradient(camera.adjoint(y - camera(v))) / divisor.abs().clamp_min(SMALLEST_DIVISOR)


def make_projection(config: LDMDUNConfig) -> nn.Module:
    match config.projection:
        case "learned":
            return LearnedProjection(config.bands)
        case "corrected-gap":
            return CorrectedGAPProjection(config.bands)
        case "pgd":
            return GradientProjection()
        case "gap" | "hqs":
            return GAPProjection(penalised=config.projection == "hqs")
