"""Paths, checkpoints and statistics of whole models, in no particular framework."""
