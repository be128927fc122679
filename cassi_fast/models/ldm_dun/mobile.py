"""The MobileNet block of the spatial flow and the latent encoder."""

from torch import Tensor, nn

from cassi_fast.models.parameters import depthwise, kernel
from cassi_fast.ops.fused import fused
from cassi_fast.ops.fused.steps import convolve, gelu, hard_sigmoid, pixel_mean


class Mobile(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        squeezed = max(hidden // 4, 8)
        self.expand = kernel(inputs, hidden)
        self.depthwise = depthwise(hidden)
        self.squeeze = kernel(hidden, squeezed)
        self.excite = kernel(squeezed, hidden)
        self.project = kernel(hidden, outputs)
        self.skip = kernel(inputs, outputs) if inputs != outputs else None

    @fused
    def forward(self, x: Tensor) -> Tensor:
        h = gelu(convolve(gelu(convolve(x, self.expand)), self.depthwise))
        gate = hard_sigmoid(convolve(gelu(convolve(pixel_mean(h, keepdim=True), self.squeeze)), self.excite))
        skip = x if self.skip is None else convolve(x, self.skip)
        return gelu(convolve(convolve(h, gate.flatten(1)), self.project) + skip)
