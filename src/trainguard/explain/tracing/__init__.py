"""Follows a rerun from module to module, to find where a NaN began."""
