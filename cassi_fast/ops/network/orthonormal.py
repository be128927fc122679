"""The QR decomposition of a few rows, with LAPACK's signs on every device."""

import torch
from torch import Tensor

from .dispatch import triton_kernels


@triton_kernels("orthonormal")
def orthonormal_rows(rows: Tensor) -> Tensor:
    """Qᵀ from the Householder QR of each ``rows``ᵀ, for (B, k, n) with k ≤ n. It computes in at least float32."""
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    # A GPU's solver library may wait for the host, which a CUDA graph forbids, and ONNX has no QR.
    has_lapack = rows.is_cpu and not (torch.compiler.is_exporting() or torch.jit.is_tracing())
    return (torch.linalg.qr(wide.mT).Q.mT if has_lapack else by_reflections(wide)).to(rows.dtype)


def by_reflections(rows: Tensor) -> Tensor:
    """The same in elementwise operations and sums. As in LAPACK, a row with nothing to clear is not reflected."""
    count, length = rows.shape[1:]
    identity, normals = torch.eye(length, dtype=rows.dtype, device=rows.device), []

    def reflected(vectors: Tensor, normal: Tensor) -> Tensor:
        return vectors - (vectors * normal).sum(2, keepdim=True) * normal

    for j in range(count):
        head, tail = rows[:, j, None, j, None], rows[:, j, None] * identity[j + 1 :].sum(0)
        squares = (tail * tail).sum(2, keepdim=True)
        is_clear = squares == 0
        norm = (head * head + squares).masked_fill(is_clear, 1).sqrt()
        normal = tail + identity[j] * torch.where(head < 0, head - norm, head + norm)
        normals.append(normal.masked_fill(is_clear, 0) * (norm * (norm + head.abs())).rsqrt())
        rows = reflected(rows, normals[-1])
    result = identity[:count]
    for normal in reversed(normals):
        result = reflected(result, normal)
    return result
