"""The batch guard: reads, checks and repairs each batch on the host."""
