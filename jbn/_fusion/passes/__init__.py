"""Holds the passes of `fuse`, one in each file. `pipeline.py` gives their order."""
