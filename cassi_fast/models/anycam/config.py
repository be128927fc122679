"""The choices that make one AnyCam differ from another."""

from dataclasses import dataclass
from typing import ClassVar

from cassi_fast.models.config import ModelConfig, Scaling


@dataclass(frozen=True, kw_only=True)
class AnyCamConfig(ModelConfig):
    """The geometry binds nothing. It is only the camera to train and to measure with where none is given.

    Files that lack a setting were made with its default. The better values of the built-in weights are in their recipe.

    Attributes:
        stages: how many times the denoiser and the data step follow each other.
        denoisers: how many sets of weights those stages share out among them.
        components: the cosines that a spectrum is made of.
        iterations: of conjugate gradients in a data step, for each of up to three shots.
        thin, width, coarse_width: the denoiser's channels at full size, at half size, and below.
        depth: its blocks at each of those lower sizes, on the way down and on the way up.
        normalised: whether those blocks normalise their input, and all activations leak. Otherwise one large step
            of training can switch most of them off for good.
        colours: whether it has gates that even out a surface's hue.
        side_pull: whether it sees what the side images leave unexplained, as it does for the shots.
        followed: how many of the last stages run from a ``start``, each changing it no more than the frame does.
            By default half of them run, without that limit.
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
    depth: int = 1
    normalised: bool = False
    colours: bool = False
    side_pull: bool = False
    followed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("stages", "denoisers", "components", "iterations", "thin", "width", "coarse_width")
        self._require_counts("depth", *["followed"] * (self.followed is not None))
        if (self.followed or 0) > self.stages:
            raise ValueError(f"expected followed to be at most the {self.stages} stages, got {self.followed}")
        if self.denoisers > self.stages:
            raise ValueError(f"expected at most one denoiser for each of {self.stages} stages, got {self.denoisers}")
        if self.scaling != "none":
            raise ValueError(f"expected the scaling 'none' for a network that takes any units, got {self.scaling!r}")
