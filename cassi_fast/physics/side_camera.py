"""An ordinary camera beside the coded one: no mask and no dispersion, but only a few channels."""

import numpy as np
import torch
from torch import Tensor, nn

from cassi_fast.physics.checks import batched, beside


class SideCamera(nn.Module):
    """The linear map from a cube (B, L, H, W) to a grey or colour image (B, C, H, W) on the same pixels.

    Args:
        response: (C, L), how strongly each channel responds to each band, or (L,) for a grey camera. A ``Parameter``
            is learned. Without one, `cassi_fast.reconstruct` estimates it from the frames.

    Results have the dtype of the cube or image that was passed in.

    >>> side = SideCamera(torch.rand(3, 8))
    >>> side(torch.rand(4, 8, 32, 32)).shape
    torch.Size([4, 3, 32, 32])
    """

    response: Tensor | None

    def __init__(self, response: Tensor | np.ndarray | None = None) -> None:
        super().__init__()
        if isinstance(response, np.ndarray):
            response = torch.from_numpy(response.astype(np.float32, order="C", casting="same_kind"))
        if response is None:
            self.register_buffer("response", None)
            return
        if not isinstance(response, Tensor) or response.is_complex():
            raise TypeError(
                f"expected the response to be a real torch.Tensor, got {getattr(response, 'dtype', type(response))}"
            )
        if response.ndim not in (1, 2) or not response.numel():
            raise ValueError(f"expected a response of shape (C, L) or (L,), got {tuple(response.shape)}")
        if isinstance(response, nn.Parameter):
            self.response = response
        else:
            self.register_buffer("response", torch.atleast_2d(response.to(torch.result_type(response, 1.0))))

    @property
    def bands(self) -> int:
        """L."""
        return self._matrix().shape[1]

    @property
    def channels(self) -> int:
        """C."""
        return self._matrix().shape[0]

    def forward(self, x: Tensor) -> Tensor:
        """(B, L, H, W) becomes (B, C, H, W). The batch may be left out."""
        return _mixed(self._matrix(), x, "a cube", "bands")

    def adjoint(self, image: Tensor) -> Tensor:
        """(B, C, H, W) becomes (B, L, H, W). The batch may be left out."""
        return _mixed(self._matrix().T, image, "an image", "channels")

    def extra_repr(self) -> str:
        return "unknown response" if self.response is None else f"channels={self.channels}, bands={self.bands}"

    def _matrix(self) -> Tensor:
        if self.response is None:
            raise ValueError("expected a side camera with a response, got one without: only `reconstruct` estimates it")
        return torch.atleast_2d(self.response)


def _mixed(matrix: Tensor, data: Tensor, name: str, planes: str) -> Tensor:
    stack = batched(data, name, 4)
    if stack.shape[1] != matrix.shape[1]:
        raise ValueError(f"expected {name} with {matrix.shape[1]} {planes} before its rows, got {tuple(data.shape)}")
    matrix = beside(stack, matrix, name, "the response")
    with torch.autocast(data.device.type, enabled=False):
        mixed = matrix @ stack.to(matrix.dtype).flatten(2)
    result = mixed.unflatten(2, stack.shape[2:]).to(data.dtype)
    return result if data.ndim == 4 else result[0]
