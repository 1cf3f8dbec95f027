"""Pipelines: each process has some of a model's blocks, and micro-batches pass from one to the next."""
