"""One-line use from other people's trainers."""
