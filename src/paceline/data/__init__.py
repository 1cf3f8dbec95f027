"""Dealing batches to processes, and putting their results back in order."""
