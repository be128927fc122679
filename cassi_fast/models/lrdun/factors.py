"""The products that the data steps take of a cube's factors: spectra E (B, k, L) and images A (B, k, H, W)."""

from torch import Tensor, nn

from cassi_fast.ops import low_rank
from cassi_fast.ops.fused import fused
from cassi_fast.ops.fused.steps import concat, convolve, gram
from cassi_fast.physics.camera import CASSI


def _even_step(camera: CASSI) -> int:
    """For a camera that only moves its bands to the right by a whole step, that step; otherwise 0."""
    step = int(camera.offsets[-1]) // max(camera.bands - 1, 1)
    is_plain = camera.axis == "width" and not camera.optics and not camera.sheared
    return step if is_plain and step > 0 and camera.offsets == tuple(range(0, step * camera.bands, step)) else 0


class Factors(nn.Module):
    """Of the images that it is given, the first ``rank`` are A. A ``cube`` counts times its ``mask``, if it has one."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank

    @fused
    def forward(self, images: Tensor, transposed_spectra: Tensor) -> Tensor:
        """EᵀA."""
        return convolve(images[:, : self.rank], transposed_spectra)

    def residual(self, images: Tensor, spectra: Tensor, y: Tensor, camera: CASSI) -> tuple[Tensor, ...]:
        """Φᵀ(Φ EᵀA − y) as a cube or, to spare its trip through memory, as the bands' windows and the mask."""
        step = _even_step(camera)
        if not step:
            return (camera.adjoint(camera(self(images, spectra.mT)) - y),)
        mask = camera.window_mask().to(y.dtype).expand(len(y), -1, -1, -1)
        if mask.shape[1] == 1 and low_rank.can_measure(images, spectra, mask):
            frames = low_rank.measure_factors(spectra, images[:, : self.rank], mask[:, 0], step) - y
        else:
            frames = camera(self(images, spectra.mT)) - y
        if frames.requires_grad:  # the windows are a view, but one whose gradient is slow
            return (camera.adjoint(frames),)
        return frames.unfold(2, mask.shape[3], step).movedim(2, 1), mask

    @fused
    def correlated(self, images: Tensor, cube: Tensor, mask: Tensor | None = None) -> Tensor:
        """Σ over pixels of A cubeᵀ."""
        return gram(images[:, : self.rank], cube if mask is None else cube * mask)

    @fused
    def moved(self, images: Tensor, spectra: Tensor, cube: Tensor, mask: Tensor | None = None) -> Tensor:
        """A + E cube, and the other images."""
        moved = images[:, : self.rank] + convolve(cube if mask is None else cube * mask, spectra)
        return moved if images.shape[1] == self.rank else concat(moved, images[:, self.rank :])
