"""The physics kernels in Triton, for GPUs without the CUDA module.

The functions are those of the compiled modules, which csrc/physics/jobs.h describes. They launch on the current
stream, and so ignore their last argument.
"""

from .products import measure, project, roll, spread
from .tridiagonal import solve

__all__ = ["measure", "project", "roll", "solve", "spread"]
