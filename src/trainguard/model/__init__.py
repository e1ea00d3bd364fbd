"""The second checkpoint: the model's shapes and statistics."""
