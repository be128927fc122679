"""Benchmarks against the fastest peers, and the reference network that they and the tests compare with."""
