"""The operations of the unfolding networks. Those marked `@fused` run as one kernel."""
