"""Stands between an operation and its GPU kernels, so that none runs on a card before it has been shown right there.

An `operation` describes a call. The `guard` has its kernels compiled by `workers`, has them compared with the plain
definition in `check`, and keeps the verdict in `records`. `tuning` finds the fastest of those that are right.
"""

# The compiler's process starts here too, and has to take its jobs before torch is imported.


class KernelWarning(RuntimeWarning):
    """An operation runs on a GPU as plain PyTorch, because its kernels cannot be used."""
