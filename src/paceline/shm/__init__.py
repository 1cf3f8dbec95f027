"""A torch process group that moves data through shared memory."""
