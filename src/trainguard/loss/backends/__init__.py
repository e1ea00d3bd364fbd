"""One file for each loss library."""
