"""What shows only over many steps. A new monitor is one file, and one line in `guard.py`."""
