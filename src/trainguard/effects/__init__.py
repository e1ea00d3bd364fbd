"""What a loss function changes beside its result, and how to take that back."""
