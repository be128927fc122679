"""Functions of small tensors that run between the fused kernels, with hand-written kernels on a GPU."""
