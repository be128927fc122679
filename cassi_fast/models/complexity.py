"""A model's parameters and arithmetic, as the tables of papers give them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from cassi_fast.models.interface import check_model, config_of, cubes_from, evaluating, phase_of, uncompiled
from cassi_fast.ops.backends import backend
from cassi_fast.ops.replay import tensors_of
from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.checks import four_axes
from cassi_fast.physics.dispersion import DEFAULT_BANDS

BENCHMARK_SIZE = (256, 256)


@dataclass(frozen=True)
class Complexity:
    """What reconstructing one frame takes.

    Attributes:
        parameters: all of them, a tied one once.
        used_parameters: without those that only training reads, such as LDM-DUN's encoder of the true cube.
        multiply_adds: in convolutions, matrix products and attention. This field's papers list them as "FLOPs".
        parts: the same for each submodule that is called, by its name.
    """

    parameters: int
    used_parameters: int
    multiply_adds: int
    parts: dict[str, "Complexity"] = field(default_factory=dict, repr=False)

    @property
    def flops(self) -> int:
        """Multiplications and additions counted apart, as ``FlopCounterMode`` does."""
        return 2 * self.multiply_adds

    def __str__(self) -> str:
        unused = "" if self.used_parameters == self.parameters else f" (of {self.parameters / 1e6:.2f} M)"
        return f"{self.used_parameters / 1e6:.2f} M parameters{unused}, {self.multiply_adds / 1e9:.2f} G multiply-adds"


def complexity(model: nn.Module, camera: CASSI | None = None) -> Complexity:
    """The parameters and multiply-adds of any module with ``forward(y, camera)``, from running it on one frame.

    By default the scene is 256 × 256, with the model's geometry, or with 28 bands at a step of 2 if it has none.

    >>> from cassi_fast import TEPNet
    >>> print(complexity(TEPNet(stages=2), CASSI(torch.rand(32, 32))))
    0.08 M parameters, 0.08 G multiply-adds
    """
    check_model(model)
    model = uncompiled(model)
    camera = _benchmark_camera(model) if camera is None else camera
    like = next((tensor for tensor in tensors_of(model) if tensor.is_floating_point()), torch.empty(0))
    camera = camera.with_mask(four_axes(camera.mask)[:1].detach().to(like))
    truth = like.new_full((1, camera.bands, *camera.scene_shape), 0.5)
    counter, reads, work = FlopCounterMode(display=False), _Reads(), dict.fromkeys(model.modules(), 0)
    called: set[nn.Module] = set()

    def tally(sign: int) -> Callable[..., None]:
        def hook(part: nn.Module, *_: Any) -> None:
            work[part] += sign * counter.get_total_flops()
            called.add(part)

        return hook

    hooks = [part.register_forward_pre_hook(tally(-1)) for part in work]
    hooks += [part.register_forward_hook(tally(1)) for part in work]
    try:
        # The counter has no formulas for some of PyTorch's fused attention kernels.
        with torch.no_grad(), evaluating(model), backend("torch"), sdpa_kernel(SDPBackend.MATH):
            y = camera(truth)
            with counter, reads:
                cubes_from(model, y, camera, **({"truth": truth} if phase_of(model) == 1 else {}))
    finally:
        for hook in hooks:
            hook.remove()

    def of(part: nn.Module, parts: dict[str, Complexity]) -> Complexity:
        sizes = {id(weight): weight.numel() for weight in part.parameters()}
        return Complexity(
            sum(sizes.values()), sum(sizes[key] for key in sizes.keys() & reads.ids), work[part] // 2, parts
        )

    return of(model, {name: of(part, {}) for name, part in model.named_modules() if name and part in called})


class _Reads(TorchFunctionMode):
    """Notes the parameters that some tensor is computed from."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            self.ids.update(id(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, nn.Parameter))
        return result


def _benchmark_camera(model: nn.Module) -> CASSI:
    mask = torch.full(BENCHMARK_SIZE, 0.5)
    config = config_of(model)
    return CASSI(mask, offsets=config.offsets, axis=config.axis) if config else CASSI(mask, DEFAULT_BANDS)
