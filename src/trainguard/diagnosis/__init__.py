"""Explains a fault. Nothing here runs on a clean step."""
