"""The MobileNet block of the spatial flow and the latent encoder."""

from torch import Tensor, nn

from cassi_fast.models.parameters import depthwise, kernel
from cassi_fast.ops.fused import computed
from cassi_fast.ops.network.mobile import mobile_hidden, mobile_output, squeeze_gate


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

    def gate(self, mean: Tensor) -> Tensor:
        return computed(squeeze_gate(mean[..., None, None], self.squeeze, self.excite)).flatten(1)

    def forward(self, x: Tensor, *, unshuffle_by: int = 1, residual: bool = False) -> Tensor:
        hidden, mean, *skip = mobile_hidden(x, self.expand, self.depthwise, self.skip, unshuffle_by=unshuffle_by)
        return mobile_output(hidden, skip[0] if skip else x, self.gate(mean), self.project, residual=residual)
