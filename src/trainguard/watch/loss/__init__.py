"""The guarded loss function: one call, from its arguments to its backward pass."""
