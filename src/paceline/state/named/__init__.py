"""The drop-in's checkpoints, under Accelerate's file names."""
