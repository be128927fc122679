"""The physics kernels in Triton, for GPUs without the CUDA module.

The functions are those of the compiled modules, which csrc/physics/jobs.h describes. They launch on the current
stream, and so ignore their last argument.
"""

from .products import measure, project, roll, spread
from .shots import project_shots
from .stencil import gather, scatter
from .tridiagonal import solve

__all__ = ["gather", "measure", "project", "project_shots", "roll", "scatter", "solve", "spread"]
