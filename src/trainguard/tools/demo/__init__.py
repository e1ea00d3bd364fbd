"""`trainguard demo`: one small training run without the guard, and one with it."""
