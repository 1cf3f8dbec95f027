"""The training step: prepare, backward, accumulation, clipping, optimizers and schedulers."""
