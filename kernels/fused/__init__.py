"""Runs a fused operation's program, forward or backward, as a few generated Triton kernels.

A kernel's program holds a tile of (pixels, channels) in registers and takes it through all pointwise steps, with dense
convolutions on the tensor cores. A register tile cannot be shifted, so a stencil reads its input from memory, where an
earlier launch left it. `plan` decides what is handed over in that way, `tasks` and `values` write each launch's source,
and `launch` runs it.
"""

from .launch import run

__all__ = ["run"]
