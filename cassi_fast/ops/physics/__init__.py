"""The camera's operations on batched tensors whose shapes the caller has checked."""

from cassi_fast.ops.physics.definitions import adjoint, measure, project, shear, unshear

__all__ = ["adjoint", "measure", "project", "shear", "unshear"]
