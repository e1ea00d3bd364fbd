"""`trainguard run`. Nothing here imports torch before the script does."""
