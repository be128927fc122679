"""``python -m benchmarks.gpu``: from a source folder on a bare machine to figures for its card."""
