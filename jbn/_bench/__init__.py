"""Timings on the device at hand, and byte counts for GPUs that are not."""
