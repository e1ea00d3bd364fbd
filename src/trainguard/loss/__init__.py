"""The loss guard: leaves bad rows out of a loss, and keeps a bad loss from training."""
