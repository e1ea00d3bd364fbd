"""What runs when a screen is not clear: the full checks, names, reruns and repairs."""
