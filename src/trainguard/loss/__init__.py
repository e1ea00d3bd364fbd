"""The third checkpoint: the loss function."""
