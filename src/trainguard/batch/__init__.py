"""The first checkpoint: batches, on the host."""
