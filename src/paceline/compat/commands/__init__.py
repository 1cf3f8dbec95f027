"""The `accelerate` command, and the parts of it that TRL and transformers call."""
