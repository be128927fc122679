"""Layers and losses for your own networks."""

from cassi_fast.models.ldm_dun.trident import FeedForward, TridentBlock

from .losses import SAMLoss, SSIMLoss

__all__ = ["FeedForward", "SAMLoss", "SSIMLoss", "TridentBlock"]
