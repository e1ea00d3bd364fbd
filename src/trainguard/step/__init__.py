"""The fourth checkpoint: the optimizer's step."""
