"""Cameras, the GAP projection, masks and noise."""
