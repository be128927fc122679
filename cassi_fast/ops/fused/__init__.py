"""A compiler for chains of convolutions and activations.

A `fused` function records its `steps` on a `tape`. Each new tape gets a `plan`: `algebra` folds weights together,
`cuts` divides the steps into programs, and `launch` runs those on a back end.
"""

from . import recognized as recognized
from . import steps
from .operation import Image, Weight, eagerly, fused

__all__ = ["Image", "Weight", "eagerly", "fused", "steps"]
