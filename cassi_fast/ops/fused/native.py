"""Runs programs on the C++ row kernels."""
