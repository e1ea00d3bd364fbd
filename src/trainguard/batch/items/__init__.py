"""Names the items of any dataset, and finds the row of the batch that each became."""
