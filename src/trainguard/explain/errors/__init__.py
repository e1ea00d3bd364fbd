"""Explains an error of the loss function or of its backward pass, and retries on request."""
