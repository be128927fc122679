"""Layers and losses for your own networks."""

from cassi_fast.models.ldm_dun.trident import FeedForward, TridentBlock

__all__ = ["FeedForward", "TridentBlock"]
