"""Runs a fused operation's program, forward or backward, as a few generated Triton kernels.

A kernel's program holds a tile of (pixels, channels) in registers and takes it through all pointwise steps, with dense
convolutions on the tensor cores. A register tile cannot be shifted, so a window reads its input from memory, where an
earlier launch left it. `lowering` turns the graph into a few kinds of `values`, `plan` decides which are handed over in
that way, `tasks` and `expressions` write each launch's source, and `launch` runs it.
"""

from .launch import run
from .tiling import TILINGS, Tiling, precision_of

__all__ = ["TILINGS", "Tiling", "precision_of", "run"]
