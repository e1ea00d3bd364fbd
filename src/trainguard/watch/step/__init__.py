"""The guarded optimizers: what went into a step, and whether it may be taken."""
