"""What the guard knows of lhotse's cuts. Nothing here imports lhotse."""
