"""A camera for the deepinv library. Needs ``pip install "cassi-fast[deepinv]"``."""

from typing import Any

from deepinv.physics import LinearPhysics, NoiseModel
from torch import Tensor

from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.gap import GAPStep


class CASSIPhysics(LinearPhysics):
    """``camera`` as a ``deepinv.physics.LinearPhysics``, whose ``prox_l2`` and ``A_dagger`` take one GAP step.

    Where that cannot be exact, as with blur, they are deepinv's own iterations.

    Measurements have a channel axis, as everywhere in deepinv: (B, 1, H, W'). A ``mask=`` given to any method replaces
    the camera's from then on, which is how deepinv's generators vary an operator.
    """

    def __init__(self, camera: CASSI, noise_model: NoiseModel | None = None) -> None:
        if not isinstance(camera, CASSI):
            raise TypeError(f"expected a cassi_fast.CASSI, got {type(camera).__name__}")
        super().__init__(noise_model=noise_model, device=camera.mask.device)
        self.camera = camera
        self.gap = GAPStep()

    def update_parameters(self, mask: Tensor | None = None, **others: Any) -> None:
        if mask is not None:
            self.camera = self.camera.with_mask(mask.to(self.camera.mask.device))
        super().update_parameters(**others)

    def A(self, x: Tensor, **parameters: Any) -> Tensor:
        self.update_parameters(**parameters)
        return self.camera(x).unsqueeze(-3)

    def A_adjoint(self, y: Tensor, **parameters: Any) -> Tensor:
        self.update_parameters(**parameters)
        return self.camera.adjoint(y.squeeze(-3))

    def prox_l2(
        self, z: Tensor | float | None, y: Tensor, gamma: Tensor | float, mask: Tensor | None = None, **solver: Any
    ) -> Tensor:
        """argmin γ/2 ‖Φx − y‖² + ½ ‖x − z‖², with one γ or one for each sample."""
        self.update_parameters(mask)
        if not isinstance(z, Tensor):
            z = y.new_full((), z or 0).expand(*y.shape[:-3], self.camera.bands, *self.camera.scene_shape)
        if not self.camera.has_exact_step:
            return super().prox_l2(z, y, gamma, **solver)
        return self.gap(z, y.squeeze(-3), self.camera, 1 / gamma)

    def A_dagger(
        self, y: Tensor, mask: Tensor | None = None, gamma: Tensor | float | None = None, **solver: Any
    ) -> Tensor:
        """Φ⁺y, the smallest cube that explains ``y``, or with ``gamma`` its Tikhonov-regularised form."""
        self.update_parameters(mask)
        if gamma is None and not self.camera.has_exact_step:
            return super().A_dagger(y, **solver)
        return self.prox_l2(None, y, float("inf") if gamma is None else gamma, **solver)
