"""Finds the norms that a model spells out in JAX's operations, and runs their arithmetic."""
