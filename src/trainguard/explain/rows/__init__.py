"""Takes rows out of a batch in any layout, and finds the rows that cause a fault."""
