"""Makes a kernel's key in Triton's cache the same in every process."""

from typing import Any

import triton


def fix_keys(names: dict[str, Any]) -> None:
    """Ends each module of kernels that call device functions.

    Before Triton 3.9, a key holds a callee's constants only if that was hashed earlier. A program would then miss what
    a worker has compiled for it, depending on the kernels that it ran before.
    """
    for value in names.values():
        if isinstance(value, triton.JITFunction):
            _ = value.cache_key
