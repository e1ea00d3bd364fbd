"""The guarded loader: fetches a batch, screens it, and hands it to the loop."""
