"""The table of the network's fused operations, with example arguments. It drives their tests and benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cassi_fast.ops.network import channel_attention, convolution, interactions, mobile, projection, trident


@dataclass
class Example:
    function: Callable[..., Any]
    tensors: list[Tensor | None]
    options: dict[str, int] = field(default_factory=dict)

    def __call__(self, function: Callable[..., Any] | None = None) -> tuple[Tensor, ...]:
        results = (function or self.function)(*self.tensors, **self.options)
        return results if isinstance(results, tuple) else (results,)

    def leaves(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor is not None and tensor.requires_grad]

    def to(self, *target: Any) -> "Example":
        moved = [t if t is None else t.detach().to(*target).requires_grad_(t.requires_grad) for t in self.tensors]
        return Example(self.function, moved, self.options)


def examples(
    batch: int = 1, height: int = 256, width: int = 256, channels: int = 28, level: int = 0
) -> dict[str, Callable[[], Example]]:
    """Makers of each operation's arguments at a ``level`` (0 to 2) of a denoiser that is ``channels`` wide at the top.

    ``height`` and ``width`` are that level's, and multiples of 4. A slash sets off an operation's other forms.
    """
    wide, heads, tokens, split = channels * 2**level, 2**level, 16 // 4**level, level > 0
    c, hidden = wide // 2 if split else wide, int(2.66 * wide)

    def image(count: int, halvings: int = 0) -> Tensor:
        return torch.randn(batch, count, height >> halvings, width >> halvings, requires_grad=True)

    def pixel(count: int) -> Tensor:
        return torch.randn(batch, count, 1, 1, requires_grad=True)

    def conv(inputs: int, outputs: int, rows: int = 1, columns: int = 0) -> Tensor:
        weight = torch.randn(outputs, inputs, rows, columns or rows)
        return (weight * weight[0].numel() ** -0.5).requires_grad_()

    def dw(count: int, size: int = 3) -> Tensor:
        return conv(1, count, size)

    def vector(*shape: int) -> Tensor:
        return (torch.rand(shape) + 0.5).requires_grad_()

    def matrix(outputs: int, inputs: int) -> Tensor:
        return (torch.randn(batch, outputs, inputs) * inputs**-0.5).requires_grad_()

    def taps(size: int) -> Tensor:
        return dw(wide, size).detach()

    def of(function: Callable[..., Any], *tensors: Tensor | None, **options: int) -> Example:
        return Example(function, list(tensors), options)

    def attention_inputs(*prior: Tensor) -> Example:
        qk = dw(1, 2), vector(1), dw(c, 2), conv(c, 4 * c), conv(2, 4 * c, 3)
        v = conv(1, 2 * c), vector(2 * c), conv(2, 2 * c, 3, 5), dw(2 * c, 2)
        return of(trident.attention_inputs, image(wide), image(1), vector(c), *qk, *v, *prior, split=split, heads=heads)

    def merge(summed: bool, *first_step: Tensor) -> Example:
        images = image(wide), image(c), image(c), image(heads * tokens, 1)
        flows = vector(batch, c), conv(c, c), matrix(2 * c, tokens), dw(2 * c, 4)
        weights = conv(c if summed else 2 * c, wide), conv(2 * c, wide), vector(wide)
        return of(trident.cross_prior_merge, *images, *flows, *weights, *first_step, summed=summed)

    def levels() -> tuple[Tensor, ...]:
        return *(image(wide << i, i) for i in range(3)), *(conv(wide << i, wide) for i in range(3))

    def refinement(inputs: int) -> tuple[Tensor, ...]:
        return conv(inputs, 2 * c + 8), dw(2 * c + 8), conv(2 * c + 8, c)

    def correction() -> tuple[Tensor, ...]:
        return conv(3, 1), vector(1), dw(2 * c), conv(2 * c, c), dw(c), conv(c, c)

    def gated() -> tuple[Tensor, ...]:
        return image(c), image(c), vector(batch, c)

    def attention_block() -> tuple[Tensor, ...]:
        basis = (torch.randn(c, *line).expand(batch, c, height, width) for line in ((1, width), (height, 1)))
        return *basis, conv(c, c, 3), vector(c), conv(c, c, 3), vector(c)

    return {
        "convolution": lambda: of(convolution.convolution, image(wide), conv(wide, c), None, image(c)),
        "convolution/dense": lambda: of(
            convolution.convolution, image(c), conv(16 * c, wide, 3), vector(wide), None, unshuffle_by=4, activate=True
        ),
        "mobile_hidden": lambda: of(
            mobile.mobile_hidden, image(c), conv(16 * c, 4 * c), dw(4 * c), conv(16 * c, 2 * c), unshuffle_by=4
        ),
        "squeeze_gate": lambda: of(mobile.squeeze_gate, pixel(2 * c), conv(2 * c, 8), 5 * conv(8, 2 * c)),
        "mobile_output": lambda: of(
            mobile.mobile_output, image(2 * c), image(c), vector(batch, 2 * c), conv(2 * c, c), residual=True
        ),
        "spatial_hidden": lambda: of(
            trident.spatial_hidden, image(wide), vector(c), conv(c, 2 * c), dw(2 * c), split=split
        ),
        "spatial_flow": lambda: of(
            trident.spatial_flow,
            image(wide),
            image(2 * c),
            vector(c),
            vector(batch, 2 * c),
            conv(2 * c, c),
            conv(c, 1),
            split=split,
        ),
        "attention_inputs": lambda: attention_inputs(dw(2 * c, 2), matrix(heads * tokens, 2 * c)),
        "attention_inputs/no prior": lambda: attention_inputs(),
        "cross_spectral_flow": lambda: of(
            trident.cross_spectral_flow, image(2 * c, 1), matrix(2 * c, 2 * c), dw(2 * c, 4), conv(2 * c, c)
        ),
        "exchange_gate": lambda: of(trident.exchange_gate, pixel(c), conv(c, 3), vector(3), conv(3, c)),
        "exchange": lambda: of(trident.exchange, image(wide), image(c), image(c), vector(batch, c), conv(c, c)),
        "cross_prior_merge": lambda: merge(not split),
        "cross_prior_merge/gelu": lambda: merge(False, conv(2 * c, 2 * c), vector(2 * c)),
        "feed_forward": lambda: of(
            trident.feed_forward, image(wide), vector(wide), conv(wide, 2 * hidden), dw(2 * hidden), conv(hidden, wide)
        ),
        "downsample": lambda: of(interactions.downsample, image(wide), dw(4 * wide), conv(4 * wide, 2 * wide)),
        "upsample_and_fuse": lambda: of(
            interactions.upsample_and_fuse,
            image(wide),
            image(2 * wide, 1),
            dw(wide // 2),
            conv(wide // 2, wide, 3),
            conv(wide, wide, 3),
        ),
        "mix_to_level_1": lambda: of(interactions.mix_to_level_1, *levels(), taps(4), conv(wide, wide, 3)),
        "mix_to_level_2": lambda: of(interactions.mix_to_level_2, *levels(), taps(2), taps(4), conv(wide, wide, 3)),
        "stage_interaction": lambda: of(
            interactions.stage_interaction,
            image(wide),
            image(wide),
            image(wide),
            conv(wide, wide),
            conv(wide, wide),
            dw(wide),
            dw(wide),
        ),
        "refine_mask": lambda: of(projection.refine_mask, image(c), image(1), *refinement(c + 1), *refinement(c)),
        "learned_projection": lambda: of(projection.learned_projection, image(c), image(c), image(1), *correction()),
        "first_block": lambda: of(channel_attention.first_block, image(wide), conv(wide, c), *attention_block()),
        "next_block": lambda: of(channel_attention.next_block, *gated(), *attention_block()),
        "prior_output": lambda: of(channel_attention.prior_output, *gated(), image(wide), conv(c, wide)),
        "separable_convolution": lambda: of(projection.separable_convolution, image(c), dw(c), conv(c, c)),
    }
