"""The data step of an unfolding stage: LDM-DUN's learned one, and the classical forms."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cassi_fast.models.parameters import bias_for, depthwise, kernel
from cassi_fast.ops.fused import fused
from cassi_fast.ops.fused.steps import channel_dot, concat, convolve, gelu
from cassi_fast.physics.camera import CASSI, as_seen
from cassi_fast.physics.gap import GAPStep

Kind = Literal["learned", "corrected-gap", "gap", "hqs", "pgd"]

REFINEMENT_WIDTH = 64
SMALLEST_DIVISOR = 1e-5


class Projection(nn.Module):
    """``projection(v, y, projection.refine(y, camera))`` moves the cubes ``v`` towards the measurements ``y``."""

    def refine(self, y: Tensor, camera: CASSI) -> CASSI:
        """The camera as this step sees it. Stages that share the step can share the result."""
        return camera

    def forward(self, v: Tensor, y: Tensor, camera: CASSI) -> Tensor:
        raise NotImplementedError


class LearnedProjection(Projection):
    """Works on the sheared grid, with a mask that it corrects from the measurement.

    As the ``first`` of a network it starts from the measurement in every band, not from ``v``.
    """

    def __init__(self, bands: int, *, first: bool = False) -> None:
        super().__init__()
        self.first = first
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

    def refine(self, y: Tensor, camera: CASSI) -> CASSI:
        if camera.optics:
            raise ValueError(
                f"expected a camera of a mask and offsets alone, got one with {camera.optics}, which LDM-DUN's learned "
                "projection would ignore; its other projections take any camera"
            )
        mask = camera.sheared_mask().to(y.dtype).expand(len(y), -1, -1, -1)
        refined = self.refine_mask(mask, y[:, None])
        return CASSI(refined, offsets=camera.offsets, axis=camera.axis, sheared=True)

    def forward(self, v: Tensor, y: Tensor, camera: CASSI) -> Tensor:
        mask, frame = camera.sheared_mask(), y[:, None]
        s = frame.expand_as(mask) if self.first else camera.shear(v)
        return camera.unshear(self.correct(s, mask, frame))

    @fused
    def refine_mask(self, mask: Tensor, y: Tensor) -> Tensor:
        """Φ̂: the sheared mask, corrected from the measurement (B, 1, H, W')."""
        h = gelu(convolve(gelu(convolve(concat(y, mask), self.mask_expand_1)), self.mask_depthwise_1))
        h = convolve(h, self.mask_project_1)
        h = gelu(convolve(gelu(convolve(h, self.mask_expand_2)), self.mask_depthwise_2))
        return mask + convolve(h, self.mask_project_2)

    @fused
    def correct(self, s: Tensor, mask: Tensor, y: Tensor) -> Tensor:
        """The sheared cube ``s`` after the step."""
        predicted = channel_dot(s, mask) * (2 / s.shape[1])
        r = convolve(concat(predicted - y, predicted, y), self.residual, self.residual_bias)
        h = convolve(convolve(concat(s, mask * r), self.depthwise_1), self.project_1)
        return convolve(gelu(convolve(h, self.depthwise_2)), self.project_2)


class GAPProjection(Projection):
    """`GAPStep`; with a learned penalty it is half-quadratic splitting. Where it cannot be exact, it is shorter."""

    def __init__(self, penalised: bool) -> None:
        super().__init__()
        self.step = GAPStep()
        self.penalty = nn.Parameter(torch.full((1,), -2.0)) if penalised else None

    def forward(self, v: Tensor, y: Tensor, camera: CASSI) -> Tensor:
        penalty = 0.0 if self.penalty is None else F.softplus(self.penalty)
        return self.step(v, y, camera, penalty, gram=None if camera.has_exact_step else camera.gram_bound())


class GradientProjection(Projection):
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

    @fused
    def forward(self, x: Tensor) -> Tensor:
        return convolve(convolve(x, self.depthwise), self.project)


class CorrectedGAPProjection(Projection):
    """v + f(Φᵀ(y − Φv)) / g(ΦΦᵀ), as the paper's figure draws it. Each voxel takes its detector pixel's ΦΦᵀ."""

    def __init__(self, bands: int) -> None:
        super().__init__()
        self.of_gradient = Separable(bands)
        self.of_gram = Separable(bands)

    def forward(self, v: Tensor, y: Tensor, camera: CASSI) -> Tensor:
        gram = camera.gram().to(v.dtype).reshape(-1, *y.shape[1:])
        divisor = self.of_gram(as_seen(camera, gram))
        return v + self.of_gradient(camera.adjoint(y - camera(v))) / divisor.abs().clamp_min(SMALLEST_DIVISOR)


def make_projection(kind: Kind, bands: int, *, first: bool) -> Projection:
    match kind:
        case "learned":
            return LearnedProjection(bands, first=first)
        case "corrected-gap":
            return CorrectedGAPProjection(bands)
        case "pgd":
            return GradientProjection()
        case "gap" | "hqs":
            return GAPProjection(penalised=kind == "hqs")
