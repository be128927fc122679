"""Fused operations: their plain-PyTorch definitions, registration, autograd and choice of backend."""
