"""What is known about each cube besides its values."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cassi_fast.calibration import Correction, Finding

from .alignment import Alignment


@dataclass(frozen=True, eq=False)
class Report:
    """How one frame was reconstructed, and how well its cube predicts it.

    Attributes:
        method: the method behind the cube.
        finding: the result of checking the camera; None if it was not checked, or there was too little to go by.
        residual: the frame less its prediction through the corrected camera, and 0 at the pixels left out.
        misfit: the norm of the residual over that of the frame.
        followed: whether the cube was built on that of the frame before.
        others: a report on each further view. Its residual is on the scene's pixels, and in the first view's units.
        alignment: in those, how the view relates to the cube.
    """

    method: str
    finding: Finding | None
    residual: Tensor = field(repr=False)
    misfit: float
    followed: bool = False
    others: tuple["Report", ...] = ()
    alignment: Alignment | None = None

    @classmethod
    def of(cls, method: str, finding: Finding | None, y: Tensor, residual: Tensor, **more: Any) -> "Report":
        missed, whole = (float(torch.linalg.vector_norm(image, dtype=torch.float64)) for image in (residual, y))
        return cls(method, finding, residual, missed / whole if whole else 0.0, **more)

    @property
    def correction(self) -> Correction:
        """What was done to the camera and the frame. It is false if that is nothing."""
        return self.finding.correction if self.finding else Correction()
