"""The model guard: checks shapes, and protects BatchNorm statistics."""
