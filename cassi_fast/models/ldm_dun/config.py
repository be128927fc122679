"""The choices that make one LDM-DUN differ from another."""

from dataclasses import dataclass
from typing import Literal

from cassi_fast.models.config import ModelConfig
from cassi_fast.models.projections import Kind


@dataclass(frozen=True, kw_only=True)
class LDMDUNConfig(ModelConfig):
    """The defaults are the published three-stage network for simulated data.

    Attributes:
        stages: how many times a projection and a denoiser follow each other.
        shared: whether all stages between the first and the last use one set of weights.
        projection: "learned" is the released one. "corrected-gap" is the form in the paper's figure, "gap" is
            `GAPStep`, "hqs" is `GAPStep` with a learned penalty, and "pgd" a gradient step of learned length.
        prior: the stages whose blocks attend to the latent prior.
        merge: how such a block joins its three flows. "two-step-gelu" has a GELU after each step, in phase 2 only.
        encoder: the form of the latent encoders.
        width: the denoiser's channels at full size, a multiple of 2 from 8 up.
        phase: 1 takes the prior from the true cube; 2 generates it by diffusion.
        diffusion_training: "joint" trains through all diffusion steps; "separate" trains them to predict the noise.
    """

    stages: int = 3
    shared: bool = False
    projection: Kind = "learned"
    prior: Literal["all", "last", "none"] = "all"
    merge: Literal["two-step", "two-step-gelu", "one-step"] = "two-step"
    encoder: Literal["mobile", "plain"] = "mobile"
    width: int = 28
    phase: Literal[1, 2] = 2
    diffusion_training: Literal["joint", "separate"] = "joint"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stages < 1:
            raise ValueError(f"expected at least one stage, got {self.stages}")
        if self.width < 8 or self.width % 2:
            raise ValueError(f"expected an even width of at least 8, got {self.width}")
        if self.projection == "learned" and any(offset % 1 for offset in self.offsets):
            raise ValueError('the learned projection expects whole offsets; use projection="gap" for fractional ones')

    @property
    def stage_weights(self) -> list[int]:
        """For each stage, the number of the set of weights that it uses."""
        if self.shared and self.stages > 3:
            return [0, *[1] * (self.stages - 2), 2]
        return list(range(self.stages))
