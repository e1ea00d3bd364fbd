"""Finds what is wrong with a batch, and repairs it."""
