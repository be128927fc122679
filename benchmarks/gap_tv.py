"""GAP-TV as the field runs it, for a 2-D mask and a step of 2, and scenes to run it on."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

STEP = 2
WEIGHT = 0.3
INNER_STEPS = 5  # scikit-image's count; its last update of the dual never reaches the result


def with_scikit_image(y: np.ndarray, mask: np.ndarray, bands: int, iterations: int, **options: float) -> np.ndarray:
    """Accelerated GAP in NumPy, with ``denoise_tv_chambolle`` and its ``options`` on each band."""
    from skimage.restoration import denoise_tv_chambolle

    windows = [np.s_[:, STEP * band : STEP * band + mask.shape[1]] for band in range(bands)]

    def measure(x: np.ndarray) -> np.ndarray:
        image = np.zeros_like(y)
        for window, band in zip(windows, x, strict=True):
            image[window] += mask * band
        return image

    def adjoint(image: np.ndarray) -> np.ndarray:
        return np.stack([mask * image[window] for window in windows])

    gram = measure(np.broadcast_to(mask, (bands, *mask.shape)))
    gram[gram == 0] = 1
    x, target = adjoint(y / gram), y.copy()
    for _ in range(iterations):
        explained = measure(x)
        target += y - explained
        x = x + adjoint((target - explained) / gram)
        x = denoise_tv_chambolle(x, WEIGHT, max_num_iter=INNER_STEPS, channel_axis=0, **options)
    return x


def _measure(x: Tensor, mask: Tensor) -> Tensor:
    """Rows padded by one step more than the detector's width, and read back at that width, are sheared."""
    bands, height, width = x.shape
    detector = width + STEP * (bands - 1)
    rows = pad((x * mask).transpose(0, 1), (0, STEP * bands)).flatten(1)
    return rows[:, : bands * detector].view(height, bands, detector).sum(1)


def _adjoint(image: Tensor, mask: Tensor) -> Tensor:
    return mask * image.unfold(1, mask.shape[1], STEP).transpose(0, 1)


def iteration(x: Tensor, target: Tensor, y: Tensor, mask: Tensor, gram: Tensor) -> tuple[Tensor, Tensor]:
    explained = _measure(x, mask)
    target = target + y - explained
    x = given = x + _adjoint((target - explained) / gram, mask)
    across = down = torch.zeros_like(x)
    for _ in range(INNER_STEPS - 1):
        right, below = pad(x.diff(dim=2), (0, 1)), pad(x.diff(dim=1), (0, 0, 0, 1))
        damping = 1 + 0.25 / WEIGHT * (right * right + below * below).sqrt()
        across, down = (across + 0.25 * right) / damping, (down + 0.25 * below) / damping
        x = given + across - pad(across[:, :, :-1], (1, 0)) + down - pad(down[:, :-1], (0, 0, 1, 0))
    return x, target


def with_torch(
    y: Tensor, mask: Tensor, bands: int, iterations: int, step: Callable[..., tuple[Tensor, Tensor]] = iteration
) -> Tensor:
    """The same in plain PyTorch, on all bands at once. ``step`` may be a compiled `iteration`."""
    gram = _measure(mask.expand(bands, -1, -1), mask)
    gram = gram.masked_fill(gram == 0, 1)
    x, target = _adjoint(y / gram, mask).contiguous(), y.clone()
    for _ in range(iterations):
        x, target = step(x, target, y, mask, gram)
    return x
