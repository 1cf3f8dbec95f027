"""One adapter for each client. Their names and signatures are those of `accelerate.tracking`."""
