"""The step guard: keeps non-finite gradients from the optimizer."""
