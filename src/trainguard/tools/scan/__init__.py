"""`trainguard scan`."""
