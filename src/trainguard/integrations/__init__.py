"""Use from other people's trainers and scripts, with one line or with none."""
