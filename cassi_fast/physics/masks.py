"""Random coded apertures."""

from collections.abc import Sequence

import torch
from torch import Tensor


def random_mask(
    shape: Sequence[int],
    *,
    transmittance: float = 0.5,
    binary: bool = True,
    generator: torch.Generator | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """A float32 mask of independent values in [0, 1] with the mean ``transmittance``.

    ``shape`` is that of any mask form, such as (H, W) or (B, 1, H, W). A binary mask holds 0 and 1. A grey one is
    uniform at the default transmittance, and a power of a uniform variable otherwise.
    """
    if not isinstance(shape, Sequence) or not 2 <= len(shape) <= 4 or min(shape) < 1:
        raise ValueError(f"expected a shape of 2 to 4 positive sizes, such as (H, W), got {shape!r}")
    if not 0 < transmittance <= 1:
        raise ValueError(f"expected a transmittance above 0 and up to 1, got {transmittance}")
    uniform = torch.rand(tuple(shape), generator=generator, dtype=torch.float32, device=device)
    return (uniform < transmittance).float() if binary else uniform ** (1 / transmittance - 1)
