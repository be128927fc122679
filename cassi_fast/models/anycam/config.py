"""The choices that make one AnyCam differ from another."""

from dataclasses import dataclass
from typing import ClassVar

from cassi_fast.models.config import ModelConfig, Scaling


@dataclass(frozen=True, kw_only=True)
class AnyCamConfig(ModelConfig):
    """The geometry binds nothing. It is only the camera to train and to measure with where none is given.

    Attributes:
        stages: how many times the denoiser and the data step follow each other.
        denoisers: how many sets of weights those stages share out among them.
        components: the cosines that a spectrum is made of.
        iterations: of conjugate gradients in a data step, for each of up to three shots.
        thin, width, coarse_width: the denoiser's channels at full size, at half size, and below.
    """

    ANY_CAMERA: ClassVar[bool] = True

    scaling: Scaling = "none"
    stages: int = 6
    denoisers: int = 2
    components: int = 12
    iterations: int = 3
    thin: int = 16
    width: int = 48
    coarse_width: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("stages", "denoisers", "components", "iterations", "thin", "width", "coarse_width")
        if self.denoisers > self.stages:
            raise ValueError(f"expected at most one denoiser for each of {self.stages} stages, got {self.denoisers}")
        if self.scaling != "none":
            raise ValueError(f"expected the scaling 'none' for a network that takes any units, got {self.scaling!r}")
