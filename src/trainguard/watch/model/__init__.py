"""The guarded models: their plans, their shape checks and their BatchNorm statistics."""
