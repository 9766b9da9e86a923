"""Checkpoint files: one reader for each format, and their table."""
