"""What the trainer, the checkpoints and `reconstruct` know of a model.

Any module with ``forward(y, camera)`` serves them. A `Network` also tells its geometry, its phases and its published
files.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, Self

from torch import Tensor, nn

from cassi_fast.models.config import ModelConfig
from cassi_fast.models.inputs import charbonnier
from cassi_fast.ops.replay import modules_of
from cassi_fast.physics.camera import CASSI

Loss = Callable[[Tensor, CASSI, Tensor], Tensor]

# Where a module that is no `Network` carries what its checkpoint says of it.
GEOMETRY, SETTINGS = "_cassi_fast_geometry", "_cassi_fast_settings"


class Network(nn.Module):
    """A model that ``type(model)(**asdict(model.config))`` builds again.

    ``forward(y, camera)`` gives the cubes, and ``loss(y, camera, truth)`` what training lowers. Both also take
    ``start=``, cubes for the first stage to start from.
    """

    Config: ClassVar[type[ModelConfig]]
    config: Any
    loss: Callable[..., Tensor]
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *arguments: Any, **settings: Any) -> Self:
        model = super().__new__(cls)
        vars(model)["_arguments"] = arguments, settings  # a subclass may take more than the configuration records
        return model

    @classmethod
    def from_published(cls, contents: Any, **settings: Any) -> "Network | None":
        """The model in a file that this network's authors released, or None if it is no such file."""
        return None

    def training_phase(self) -> Literal[1, 2] | None:
        """None unless it is trained twice, as the keyword ``phase`` says. In phase 1, ``forward`` needs ``truth=``."""
        return None

    def start_phase_two(self) -> Self:
        """A phase-2 model with this phase-1 model's weights. Those that only phase 2 has are fresh."""
        if self.training_phase() != 1:
            raise ValueError("expected a phase-1 model, got one in its last phase")
        arguments, settings = self._arguments
        model = type(self)(*arguments, **settings | {"phase": 2}).to(next(self.parameters()))
        parts = {name: type(part) for name, part in model.named_modules()}
        if changed := [name for name, part in self.named_modules() if parts.get(name) is not type(part)]:
            raise ValueError(f"expected a model as its constructor builds it, got one with another {changed[0]}")
        model.load_state_dict(self.state_dict(), strict=False)
        return model

    def begin_nearly_linear(self) -> Self:
        """Rescales fresh weights for learning small corrections to a good ``start``."""
        return self


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module) or not _takes(uncompiled(model).forward, 2):
        raise TypeError(f"expected a torch.nn.Module with forward(y, camera), got {type(model).__name__}")


def uncompiled(model: nn.Module) -> nn.Module:
    """The model inside ``torch.compile``'s and the data-parallel wrappers, which would prefix its weights' names."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return uncompiled(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else uncompiled(inner)


def config_of(model: nn.Module) -> ModelConfig | None:
    """The camera that ``model`` is made for, if that is known."""
    model = uncompiled(model)
    return model.config if isinstance(model, Network) else vars(model).get(GEOMETRY)


def serves_any_camera(model: nn.Module) -> bool:
    """Such a model takes lists of views in any units, with ``valid=`` and ``start=``."""
    return (config := config_of(model)) is not None and config.ANY_CAMERA


def settings_of(model: nn.Module) -> dict[str, Any]:
    """The keywords that ``model`` was built with, as far as they are known."""
    return model._arguments[1] if isinstance(model, Network) else vars(model).get(SETTINGS, {})


def phase_of(model: nn.Module) -> int | None:
    return model.training_phase() if isinstance(model, Network) else None


def cubes_from(model: nn.Module, y: Tensor, camera: CASSI, **more: Tensor) -> Tensor:
    """``model(y, camera)`` for a batch. A result of another shape would broadcast without a word."""
    cubes, shape = model(y, camera, **more), (len(y), camera.bands, *camera.scene_shape)
    if not isinstance(cubes, Tensor) or cubes.shape != shape:
        found = tuple(cubes.shape) if isinstance(cubes, Tensor) else f"a {type(cubes).__name__}"
        raise ValueError(f"expected {type(model).__name__} to return cubes of shape {shape}, got {found}")
    return cubes


def loss_of(model: nn.Module) -> Loss:
    """The model's own ``loss(y, camera, truth)`` or ``loss(estimate, truth)``, or else Charbonnier's."""
    own = getattr(model, "loss", None)
    loss: Any = own if callable(own) else lambda estimate, truth: charbonnier(estimate - truth)
    function = loss.forward if isinstance(loss, nn.Module) else loss
    if _takes(function, 2):
        return lambda y, camera, truth: loss(cubes_from(model, y, camera), truth)
    if _takes(function, 3):
        return loss
    raise TypeError(f"expected loss(y, camera, truth) or loss(estimate, truth), got loss{inspect.signature(function)}")


def is_replayable(model: nn.Module) -> bool:
    """Whether a CUDA graph may stand in for ``model``. Other people's Python, hooks included, would run only once."""
    if isinstance(promised := getattr(model, "replayable", None), bool):
        return promised
    return all(
        type(part).__module__.startswith(("cassi_fast.", "torch.nn.modules."))
        and not (part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or "forward" in vars(part))
        for part in modules_of(model)
    )


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turns dropout and batch statistics off, and gives each submodule its own mode back."""
    parts = modules_of(model)
    modes = [part.training for part in parts]
    if not any(modes):
        yield
        return
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0])
        for part, mode in zip(parts, modes, strict=True):
            vars(part)["training"] = mode


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True
