"""`trainguard report` and `trainguard inspect`."""
