"""Batches for a network that serves any camera: each has its own bands, dispersion, masks, views and noise."""
