"""The learned reconstruction networks, and their checkpoints."""
