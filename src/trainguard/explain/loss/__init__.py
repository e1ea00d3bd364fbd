"""Finds the batch of a call and the utterance of a row, and what is wrong with a loss."""
