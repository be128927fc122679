"""The choices that make one LRDUN differ from another."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from cassi_fast.models.config import ModelConfig, Scaling


@dataclass(frozen=True, kw_only=True)
class LRDUNConfig(ModelConfig):
    """At 256 × 256, the defaults are the published three-stage network for simulated data.

    Attributes:
        stages: how many times the spectra and then their images take a data step and pass through a prior.
        rank: how many spectra the cube is made of. By default 11, or the bands if those are fewer.
        width: the rows that the priors see: those of the rank, and extra ones. By default 16, or a higher rank.
        spectral_step: how the spectra's data step joins the pixels. "mean" serves every size alike. The authors' "sum"
            grows with the scene; here it stops at their largest, 660 × 660, since it would overshoot beyond that.
    """

    PEAK: ClassVar[float] = 0.8

    scaling: Scaling = "none"
    stages: int = 3
    rank: int = 11
    width: int = 16
    spectral_step: Literal["mean", "sum"] = "mean"

    @classmethod
    def create(cls, *, rank: int | None = None, width: int | None = None, **settings: Any) -> Self:
        config = super().create(rank=1, width=cls.width if width is None else width, **settings)
        rank = min(cls.rank, config.bands, config.width) if rank is None else rank
        return replace(config, rank=rank, width=max(cls.width, rank) if width is None else width)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("stages", "rank", "width")
        if self.rank > min(self.bands, self.width):
            raise ValueError(
                f"expected a rank of at most the bands ({self.bands}) and the width ({self.width}), got {self.rank}"
            )

    def pixel_weight(self, pixels: int) -> float:
        """What each pixel counts for in the spectra's data step."""
        return 256**2 / pixels if self.spectral_step == "mean" else min(1.0, 660**2 / pixels)
