"""Checkpoints on disk: their format, and writing and reading them safely. Nothing here knows about training."""
