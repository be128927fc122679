"""A quick cube from the first shot alone, for the other views to be compared with."""

from dataclasses import dataclass

from torch import Tensor

from cassi_fast.reconstruction.runners import TrainingFree
from cassi_fast.solvers import SpectralTV, View


@dataclass(frozen=True, kw_only=True)
class _Quick(SpectralTV):
    iterations: int = 25
    tolerance: float = 0.0
    weight: float = 0.06
    decay: float = 0.3
    momentum: float = 0.7

    def following(self) -> "_Quick":
        return self


def rough_cube(view: View, start: Tensor | None = None) -> Tensor:
    """(L, H, W), in the view's units."""
    return TrainingFree(_Quick())([view], None if start is None else start[None])[0][0]
