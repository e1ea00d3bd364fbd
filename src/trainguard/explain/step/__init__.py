"""Finds what is wrong with the gradients, the weights or the loss scale."""
