"""The whole network: a prior, then stages of a projection and a denoiser."""

import itertools
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from cassi_fast.models.inputs import charbonnier, checked_measurement, checked_truth, first_estimate, scaled_band_sum
from cassi_fast.models.interface import Network
from cassi_fast.models.projections import make_projection
from cassi_fast.physics.camera import CASSI

from .config import LDMDUNConfig
from .denoiser import Denoiser
from .prior import TOKEN_WIDTH, TOKENS, Diffusion, LatentEncoder, TokenReduction


class LDMDUN(Network):
    """LDM-DUN (Wu, Lu, Fu and Yuan, ECCV 2024), for scenes of any size.

    Takes the geometry as `CASSI` does (``bands``, ``step`` or ``offsets``, ``axis``, ``wavelengths``), and the fields
    of `LDMDUNConfig`. As published, more than three stages by default share their middle weights and use the prior in
    the last stage only.

    With the learned projection, the result is in the units that the model was trained to give. With any other it is in
    the measurement's units.

    >>> camera = CASSI(torch.rand(16, 16), bands=8)
    >>> model = LDMDUN(stages=2, bands=8, projection="gap")
    >>> model(camera(torch.rand(1, 8, 16, 16)), camera).shape
    torch.Size([1, 8, 16, 16])
    """

    Config = LDMDUNConfig
    config: LDMDUNConfig
    fixed_noise: Tensor

    def __init__(self, stages: int = 3, **settings: Any) -> None:
        super().__init__()
        published: dict[str, Any] = {"shared": True, "prior": "last"} if stages > 3 else {}
        self.config = config = LDMDUNConfig.create(stages=stages, **published | settings)
        sets = range(config.stage_weights[-1] + 1)
        with_prior = {"all": sets, "last": sets[-1:], "none": ()}[config.prior]
        self.projections = nn.ModuleList(make_projection(config.projection, config.bands, first=i == 0) for i in sets)
        self.denoisers = nn.ModuleList(Denoiser(config, first=i == 0, with_prior=i in with_prior) for i in sets)
        if config.prior == "none":
            return
        self.token_reductions = nn.ModuleList([TokenReduction(TOKENS), TokenReduction(TOKENS // 4)])
        self.truth_encoder = LatentEncoder(2 * config.bands, config.encoder).requires_grad_(config.phase == 1)
        if config.phase == 2:
            self.condition_encoder = LatentEncoder(config.bands, config.encoder)
            self.diffusion = Diffusion(predicts_noise=config.diffusion_training == "separate")
            # NumPy promises never to change this generator's stream.
            noise = np.random.RandomState(0).standard_normal((TOKENS, TOKEN_WIDTH))
            self.register_buffer("fixed_noise", torch.from_numpy(noise).float(), persistent=False)

    def forward(
        self,
        y: Tensor,
        camera: CASSI,
        *,
        noise: Tensor | None = None,
        truth: Tensor | None = None,
        start: Tensor | None = None,
    ) -> Tensor:
        """The cube (B, L, H, W) for the plain band sum ``y`` (B, H, W'). The batch may be left out.

        ``noise`` (16, 256), or one for each sample, starts the diffusion; by default it is always the same.
        ``truth`` is for a phase-1 model, which takes its prior from the true cube.
        ``start`` are cubes in the measurement's units for the first stage to start from.
        """
        scaled, unit = self._scaled(y, camera)
        if len(scaled) == 0:  # PyTorch's pixel shuffles get the shapes of an empty batch wrong
            return camera.adjoint(scaled)
        estimate, z = self._first_estimate(scaled, camera), None
        if self.config.prior != "none" and self.config.phase == 2:
            noise = self._noise(self.fixed_noise if noise is None else noise, estimate)
            z = self.diffusion(self.condition_encoder(estimate), noise)
        elif self.config.prior != "none":
            if truth is None:
                raise ValueError(
                    "a phase-1 model takes its prior from the true cube, so it cannot reconstruct an unknown scene: "
                    "use the phase-2 weights, or pass truth="
                )
            z = self.truth_encoder(torch.cat([checked_truth(truth, estimate, unit), estimate], 1))
        x = self._unfold(scaled, camera, self._start(start, estimate, unit), z)
        x = x if unit is None else x / unit
        return x if y.ndim == 3 else x[0]

    def loss(
        self, y: Tensor, camera: CASSI, truth: Tensor, *, noise: Tensor | None = None, start: Tensor | None = None
    ) -> Tensor:
        """The training loss: Charbonnier on the cube and, in phase 2, on the prior. By default ``noise`` is fresh."""
        scaled, unit = self._scaled(y, camera)
        estimate = self._first_estimate(scaled, camera)
        truth = checked_truth(truth, estimate, unit)
        z = None if self.config.prior == "none" else self.truth_encoder(torch.cat([truth, estimate], 1))
        prior_loss: Tensor | float = 0.0
        if z is not None and self.config.phase == 2:
            noise = torch.randn_like(z) if noise is None else self._noise(noise, estimate)
            condition, target = self.condition_encoder(estimate), z
            if self.diffusion.predicts_noise:
                prior_loss = (self.diffusion.predicted_noise(condition, noise, target) - noise).square().mean()
            else:
                z = self.diffusion(condition, noise, target)
                prior_loss = charbonnier(z - target)
        x = self._unfold(scaled, camera, self._start(start, estimate, unit), z)
        return charbonnier(x - truth) + prior_loss

    @classmethod
    def from_published(cls, contents: Any, **settings: Any) -> "LDMDUN | None":
        from .published import from_published  # it imports this module

        tensors = contents.get("model") if isinstance(contents, Mapping) else None
        is_published = isinstance(tensors, Mapping) and "head_PM.embedding.weight" in tensors
        return from_published(contents, settings.get("stages")) if is_published else None

    def training_phase(self) -> Literal[1, 2] | None:
        return None if self.config.prior == "none" else self.config.phase

    @torch.no_grad()
    def begin_nearly_linear(self) -> Self:
        """Rescales fresh weights for learning small corrections to a good ``start``.

        A block's branches see normalised input, so at their usual size they drown the cube, and training then shuts the
        coarse levels off. Here they start small, and the path between the blocks keeps the cube's size.
        """
        for name, weight in (entry for denoiser in self.denoisers for entry in denoiser.named_parameters()):
            if name.endswith(("feed_forward.project", "exchange.mix", "spectral.project", ".gain", ".offset")):
                weight.mul_(0.02)
            elif name.startswith(("downs", "ups")) and name.endswith("depthwise"):
                weight.mul_(0.3)[..., 1, 1] += 1
            elif name.startswith(("embedding", "downs", "ups", "block_interactions")):
                weight.mul_(3**0.5)
        return self

    def _scaled(self, y: Tensor, camera: CASSI) -> tuple[Tensor, Tensor | None]:
        """The batch that the stages see, and the factor (B, 1, 1, 1) from the caller's cubes to theirs, if any."""
        y = checked_measurement(y, camera, self.config, self.denoisers[0].get_parameter("embedding"))
        if self.config.projection == "learned":
            return y * self.config.gain(y), None
        return scaled_band_sum(y, self.config)

    def _first_estimate(self, y: Tensor, camera: CASSI) -> Tensor:
        return first_estimate(y, camera, margins=self.config.projection == "learned")

    def _start(self, start: Tensor | None, estimate: Tensor, unit: Tensor | None) -> Tensor:
        if start is not None and self.config.projection == "learned":
            raise ValueError('the learned projection starts from the measurement; a warm start needs projection="gap"')
        return estimate if start is None else checked_truth(start, estimate, unit, "start")

    def _noise(self, noise: Tensor, estimate: Tensor) -> Tensor:
        shape = (len(estimate), TOKENS, TOKEN_WIDTH)
        if noise.shape not in (shape, shape[1:], (1, *shape[1:])):
            raise ValueError(f"expected noise of shape {shape[1:]} or {shape}, got {tuple(noise.shape)}")
        return noise.to(estimate.dtype).expand(shape)

    def _unfold(self, y: Tensor, camera: CASSI, x: Tensor, z: Tensor | None) -> Tensor:
        priors = [z] * 3
        if z is not None:
            for level, reduce in enumerate(self.token_reductions):
                priors[level + 1] = reduce(priors[level])

        features = None
        for index, stages in itertools.groupby(self.config.stage_weights):
            project: Any = self.projections[index]
            refined = project.refine(y, camera)  # stages that share weights share Φ̂ too
            for _ in stages:
                x, features = self.denoisers[index](project(x, y, refined), priors, features)
        return x.contiguous()
