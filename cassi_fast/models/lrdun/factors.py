"""The products that the data steps take of a cube's factors: spectra E (B, k, L) and images A (B, k, H, W)."""

from torch import Tensor, nn

from cassi_fast.ops.fused import fused
from cassi_fast.ops.fused.steps import concat, convolve, gram
from cassi_fast.physics.camera import CASSI


def back_projected(frames: Tensor, camera: CASSI) -> tuple[Tensor, ...]:
    """Φᵀframes as a cube or, to spare its trip through memory, as the bands' windows on the frames and the mask.

    Evenly spaced windows are a view, but one whose gradient is slow.
    """
    step, (height, width) = int(camera.offsets[-1]) // max(camera.bands - 1, 1), camera.scene_shape
    is_even = step > 0 and camera.offsets == tuple(range(0, step * camera.bands, step))
    if not is_even or camera.axis != "width" or camera.optics or camera.sheared or frames.requires_grad:
        return (camera.adjoint(frames),)
    mask = camera.window_mask().to(frames.dtype).expand(len(frames), -1, height, width)
    return frames.unfold(2, width, step).movedim(2, 1), mask


class Factors(nn.Module):
    """Of the images that it is given, the first ``rank`` are A. A ``cube`` counts times its ``mask``, if it has one."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank

    @fused
    def forward(self, images: Tensor, transposed_spectra: Tensor) -> Tensor:
        """EᵀA."""
        return convolve(images[:, : self.rank], transposed_spectra)

    @fused
    def correlated(self, images: Tensor, cube: Tensor, mask: Tensor | None = None) -> Tensor:
        """Σ over pixels of A cubeᵀ."""
        return gram(images[:, : self.rank], cube if mask is None else cube * mask)

    @fused
    def moved(self, images: Tensor, spectra: Tensor, cube: Tensor, mask: Tensor | None = None) -> Tensor:
        """A + E cube, and the other images."""
        moved = images[:, : self.rank] + convolve(cube if mask is None else cube * mask, spectra)
        return moved if images.shape[1] == self.rank else concat(moved, images[:, self.rank :])
