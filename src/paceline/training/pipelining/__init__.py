"""`pipeline_step`: a share of the batch, cut into micro-batches that add up to what it gives in one piece."""
