"""Stands in for an NVIDIA GPU, so that the code around the kernels runs on a machine that has none."""
