"""Loading as Accelerate defines it: each process takes whole batches in turn, and tails are padded."""
