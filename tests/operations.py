"""The table of the networks' fused layers, with example arguments. It drives their tests and benchmarks."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from cassi_fast.models import projections
from cassi_fast.models.ldm_dun import denoiser, mobile, prior, trident
from cassi_fast.models.lrdun import priors
from cassi_fast.models.tep_net.blocks import AttentionBlock
from cassi_fast.ops.fused import fused
from cassi_fast.ops.fused.steps import convolve, gelu, unshuffle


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


@fused
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    unshuffle_by: int = 1,
    activate: bool = False,
) -> Tensor:
    """[unshuffle] → convolution → [GELU] → [+ residual]."""
    x = convolve(x if unshuffle_by == 1 else unshuffle(x, unshuffle_by), weight, bias)
    x = gelu(x) if activate else x
    return x if residual is None else x + residual


@fused
def exchange(x: Tensor, spatial: Tensor, spectral: Tensor, gate: Tensor, mix: Tensor) -> Tensor:
    """The pass of a Trident block that follows its gate."""
    return (x + convolve(convolve(spatial, gate), mix)) + (x + spectral)


@fused
def prior_output(t: Tensor, features: Tensor, gate: Tensor, x: Tensor, mapping: Tensor) -> Tensor:
    """The last pass of TEP-net's prior."""
    return x + convolve(t + convolve(features, gate), mapping)


class _Caller(nn.Module):
    def __init__(self, layer: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(self.layer, *inputs)


def of_layer(
    layer: nn.Module, *inputs: Tensor, call: Callable[..., Any] = nn.Module.__call__, using: str = ""
) -> Example:
    """The layer as a function of its inputs, and then of those weights whose names match ``using``."""
    caller, count = _Caller(layer, call), len(inputs)
    weights = {f"layer.{name}": weight for name, weight in layer.named_parameters() if re.match(using, name)}

    def function(*tensors: Tensor) -> Any:
        return torch.func.functional_call(caller, dict(zip(weights, tensors[count:], strict=True)), tensors[:count])

    def drawn(weight: Tensor) -> Tensor:
        is_kernel = weight.shape[1:].numel() > 1
        return torch.randn_like(weight) * weight[0].numel() ** -0.5 if is_kernel else torch.rand_like(weight) + 0.5

    return Example(function, [*inputs, *(drawn(weight).requires_grad_() for weight in weights.values())])


def examples(
    batch: int = 1, height: int = 256, width: int = 256, channels: int = 28, level: int = 0
) -> dict[str, Callable[[], Example]]:
    """Makers of each layer's arguments at a ``level`` (0 to 2) of a denoiser that is ``channels`` wide at the top.

    ``height`` and ``width`` are that level's, and multiples of 4. A slash sets off a layer's other forms.
    """
    wide, heads = channels * 2**level, 2**level
    c = wide // 2 if level else wide

    def image(count: int, halvings: int = 0) -> Tensor:
        return torch.randn(batch, count, height >> halvings, width >> halvings, requires_grad=True)

    def conv(inputs: int, outputs: int, size: int = 1) -> Tensor:
        return (torch.randn(outputs, inputs, size, size) * inputs**-0.5 / size).requires_grad_()

    def vector(*shape: int) -> Tensor:
        return (torch.rand(shape) + 0.5).requires_grad_()

    def tokens() -> Tensor:
        return torch.randn(batch, 16 // 4**level, prior.TOKEN_WIDTH, requires_grad=True)

    def of(function: Callable[..., Any], *tensors: Tensor | None, **options: int) -> Example:
        return Example(function, list(tensors), options)

    def merge(form: trident.MergeForm) -> Example:
        return of_layer(trident.Merge(c, wide, form), image(c), image(c), image(c))

    def cross_spectral_flow() -> Example:
        example = of_layer(trident.CrossSpectralFlow(c, heads), image(c), image(1))
        # The temperature's gradient nearly cancels, so it is left to the tests of the folds and of whole models.
        example.tensors = [t.detach() if t is not None and t.ndim == 3 else t for t in example.tensors]
        return example

    def mix(level: int) -> Example:
        return of_layer(denoiser.BlockInteraction(wide, level), *(image(wide << i, i) for i in range(3)))

    def projection(method: Callable[..., Any], using: str, *inputs: Tensor) -> Example:
        return of_layer(projections.LearnedProjection(c), *inputs, call=method, using=using)

    def attention_block() -> Example:
        basis = (torch.randn(c, *line).div(8).expand(batch, c, height, width) for line in ((1, width), (height, 1)))
        return of_layer(AttentionBlock(c, 2), image(c), *basis, call=lambda block, x, *basis: block(x, basis))

    return {
        "convolution": lambda: of(convolution, image(wide), conv(wide, c), None, image(c)),
        "convolution/dense": lambda: of(
            convolution, image(c), conv(16 * c, wide, 3), vector(wide), None, unshuffle_by=4, activate=True
        ),
        "exchange": lambda: of(exchange, image(c), image(c), image(c), vector(batch, c), conv(c, c)),
        "prior_output": lambda: of(prior_output, image(c), image(c), vector(batch, c), image(wide), conv(c, wide)),
        "mobile": lambda: of_layer(mobile.Mobile(c, 4 * c, 2 * c), image(c)),
        "spatial_flow": lambda: of_layer(trident.SpatialFlow(c), image(c)),
        "cross_spectral_flow": cross_spectral_flow,
        "cross_prior_flow": lambda: of_layer(trident.CrossPriorFlow(c, heads), image(2 * c), tokens()),
        "merge": lambda: merge("two-step"),
        "merge/gelu": lambda: merge("two-step-gelu"),
        "feed_forward": lambda: of_layer(trident.FeedForward(wide), image(wide)),
        "exchange/gated": lambda: of_layer(trident.Exchange(c, 24), image(c), image(c)),
        "downsample": lambda: of_layer(denoiser.Down(wide), image(wide)),
        "upsample_and_fuse": lambda: of_layer(denoiser.UpAndFuse(wide), image(2 * wide, 1), image(wide)),
        "mix_to_level_1": lambda: mix(0),
        "mix_to_level_2": lambda: mix(1),
        "stage_interaction": lambda: of_layer(denoiser.StageInteraction(wide), image(wide), image(wide), image(wide)),
        "refine_mask": lambda: projection(projections.LearnedProjection.refine_mask, "mask", image(c), image(1)),
        "learned_projection": lambda: projection(
            projections.LearnedProjection.correct, "(?!mask)", image(c), image(c), image(1)
        ),
        "attention_block": attention_block,
        "separable_convolution": lambda: of_layer(projections.Separable(c), image(c)),
        "wide_attention": lambda: of_layer(priors.Attention(c), image(c)),
        "normalised_feed_forward": lambda: of_layer(priors.FeedForward(c), image(c)),
    }
