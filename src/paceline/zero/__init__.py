"""Training on DeepSpeed's engine."""
