"""The choices that make one TEP-net differ from another."""

from dataclasses import dataclass

from cassi_fast.models.config import ModelConfig

GRID = 7
# FcaNet's sixteen best frequencies (row, column) on that grid (Qin, Zhang, Wu and Li, ICCV 2021).
FREQUENCIES = (
    (0, 0), (0, 1), (6, 0), (0, 5), (0, 2), (1, 0), (1, 2), (4, 0),
    (5, 0), (1, 6), (3, 0), (0, 4), (0, 6), (0, 3), (3, 5), (2, 2),
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class TEPNetConfig(ModelConfig):
    """Only the sixteen frequency groups and g = 16 are the paper's. The other defaults are our own.

    Attributes:
        stages: how many times a data step and a prior follow each other.
        blocks: the residual attention blocks in each stage's prior.
        width: their channels, a multiple of 16.
        shuffle_groups: g of the channel shuffle, which divides ``width``. 1 leaves the order as it is.
    """

    stages: int = 6
    blocks: int = 2
    width: int = 32
    shuffle_groups: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("stages", "blocks", "width", "shuffle_groups")
        if self.width % len(FREQUENCIES) or self.width % self.shuffle_groups:
            raise ValueError(f"expected a width divisible by 16 and by g = {self.shuffle_groups}, got {self.width}")
