"""What names the rows of a batch: lhotse's cuts, and the items of any other dataset."""
